"""One history in, one outcome out."""

import pytest

from atf import Allocation, CouldNotCheck, Node, NotApplicable
from atf.cluster.request import Request
from atf.conf.gresconf import GresConf
from atf.defects import KnownDefect, find
from atf.errors import Outcome
from atf.judge import judge
from atf.rules.history import History, Hold, Refusal
from atf.slurm.answers import NO_SUCH_NODE
from atf.slurm.records import JobRecord, NodeRecord
from atf.slurm.version import Version
from tests.test_rules import gpu

EXPOSED = Version(24, 11, 5)
TWICE = [gpu(0), gpu(0)]
SEVERAL_TYPES = KnownDefect(find("cpus-per-gpu-refuses-several-types"))


@pytest.mark.parametrize(
    ("holds", "error", "outcome"),
    [
        ([gpu(0)], None, Outcome.RIGHT),
        ([gpu(0)], AssertionError(), Outcome.WRONG),
        ([gpu(0)], KeyError(), Outcome.COULD_NOT_CHECK),
        ([gpu(0)], SEVERAL_TYPES, Outcome.KNOWN_DEFECT),
        ([gpu(0)], NotApplicable(), Outcome.NOT_APPLICABLE),
        (TWICE, None, Outcome.WRONG),
        (TWICE, SEVERAL_TYPES, Outcome.WRONG),
        (TWICE, NotApplicable(), Outcome.WRONG),
        (TWICE, CouldNotCheck(), Outcome.COULD_NOT_CHECK),
    ],
)
def test_outcome(holds, error, outcome):
    assert judge(History(holds=holds), error).outcome is outcome


@pytest.mark.parametrize(
    ("words", "outcome"),
    [(NO_SUCH_NODE, Outcome.KNOWN_DEFECT), ("Requested nodes are busy", Outcome.WRONG)],
)
def test_check_is_not_believed_if_slurm_said_something_else(words, outcome):
    history = History(refusals=[Refusal("job 1", Request({}), words)])
    assert judge(history, SEVERAL_TYPES).outcome is outcome


def job_of_one_gpu(cpus, conf, version=EXPOSED, asked="", **config):
    fields = {"NodeName": "n1", "Gres": "gpu:2", "CPUTot": "8", "Sockets": "2"}
    node = Node(NodeRecord({**fields, "CoresPerSocket": "4"}), config, conf)
    request, given = Request.parse(f"gres=gpu:1 {asked}"), Allocation.parse("gpu:1(IDX:0)", cpus)
    record = JobRecord("", {"TresPerNode": "gres/gpu:1"})
    return judge(History(version, [Hold("1", node, request, (), given, record=record)])).outcome


@pytest.fixture
def conf(tmp_path):
    lines = "Name=gpu File=/dev/g0 Cores=0-3\nName=gpu File=/dev/g1 Cores=4-7"
    (tmp_path / "gres.conf").write_text(lines)
    return GresConf.read(tmp_path / "gres.conf")


def test_cpus_are_judged_unless_something_unknown_may_have_changed_them(conf):
    assert job_of_one_gpu("0", conf) is Outcome.RIGHT
    assert job_of_one_gpu("0-3", conf) is Outcome.WRONG
    assert job_of_one_gpu("0-3", conf, jobsubmitplugins="lua") is Outcome.RIGHT
    assert job_of_one_gpu("0-3", conf, asked="cores-per-socket=4") is Outcome.RIGHT


def test_binding_that_the_site_enforces_is_judged_and_its_defect_known_by_its_amount(conf):
    site = {"selecttypeparameters": "CR_CORE,ENFORCE_BINDING_GRES"}

    assert job_of_one_gpu("4", conf) is Outcome.RIGHT
    assert job_of_one_gpu("4", conf, **site) is Outcome.WRONG
    assert job_of_one_gpu("0-3", conf, **site) is Outcome.KNOWN_DEFECT
    assert job_of_one_gpu("0-2", conf, **site) is Outcome.WRONG
    assert job_of_one_gpu("0-3", conf, Version(23, 11, 11), **site) is Outcome.WRONG
    assert job_of_one_gpu("0-3", conf, Version(27, 5, 0), **site) is Outcome.WRONG
