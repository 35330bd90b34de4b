"""The generated requests, and the rules that judge them, without Slurm."""

import itertools

import pytest

from atf.cluster.node import Node
from atf.conf.gresconf import GresConf
from atf.defects import resembling
from atf.explore import combinations
from atf.explore.single import Run
from atf.judge import judge
from atf.rules import fits
from atf.rules.history import History
from atf.slurm.records import JobRecord, NodeRecord, parse_fields
from atf.slurm.releases import NEWEST

FIELDS = {"CPUTot": "8", "Sockets": "2", "CoresPerSocket": "4", "RealMemory": "8000"}
RECORDED = {"gpus": "TresPerJob=gres/gpu:", "gpus-per-task": "TresPerTask=gres/gpu:"}
RECORDED |= {"gres": "TresPerNode=gres/", "cpus-per-gpu": "CpusPerTres=gres/gpu:"}
RECORDED |= {"mem-per-gpu": "MemPerTres=gres/gpu:", "gres-flags": "GresEnforceBind=Yes Flags="}


@pytest.fixture
def judged(tmp_path):
    """What is wrong with a run on one node of two sockets, each with a GPU."""
    lines = "Name=gpu File=/dev/g0 Cores=0-3\nName=gpu File=/dev/g1 Cores=4-7"
    (tmp_path / "gres.conf").write_text(lines)
    record = NodeRecord({"NodeName": "n1", "Gres": "gpu:2", **FIELDS})
    config = {"selecttypeparameters": "CR_Core_Memory"}
    nodes = {"n1": Node(record, config, GresConf.read(tmp_path / "gres.conf"))}

    def judged(text, gpus=None, cpus="0", sees=(), memory=0, refusal="", recorded=RECORDED):
        operation, record = combinations.operation(text), None
        if gpus:
            options = operation.request.options
            fields = " ".join(
                recorded[name] + options[name] for name in options if name in recorded
            )
            given = (
                f"Nodes=n1 CPU_IDs={cpus} Mem={memory} GRES=gpu:{len(gpus.split(','))}(IDX:{gpus})"
            )
            record = JobRecord(f"{fields}\n  {given}", parse_fields(fields))
        names = (*nodes["n1"].device_variables, "SLURM_STEP_GPUS")
        told = [
            " ".join(["SLURMD_NODENAME=n1 SLURM_CPUS_ON_NODE=4", *(f"{n}={each}" for n in names)])
            for each in sees
        ]
        Run(operation, record, told, refusal).enter(history := History(), nodes, [nodes["n1"]])
        return judge(history, listed={}).violations

    return judged


ENFORCED = "gres-flags=enforce-binding"
RUNS = [
    ("gpus=2 cpus-per-gpu=2", "0,1", "0-3", ["0,1"], None),
    ("gpus=2 cpus-per-gpu=2", "0,1", "0-2", ["0,1"], "grant cpus"),
    ("gpus=1", "0", "0-7", ["0"], "grant cpus"),
    ("gpus=1 mem-per-gpu=100", "0", "0", ["0"], "grant memory"),
    ("gpus-per-task=1 ntasks=2", "0,1", "0-1", ["0", "1"], None),
    ("gpus-per-task=1 ntasks=2", "0,1", "0-1", ["0", "0"], "binding gpus"),
    ("gpus-per-task=1 ntasks=2", "0,1", "0-1", ["0"], "grant tasks"),
    ("gpus-per-task=2 ntasks=1", "0", "0", ["0"], "grant gpus"),
    ("gpus=2 ntasks-per-gpu=1", "0,1", "0-1", ["0,1", "1"], "binding gpus"),
    (f"gpus=1 {ENFORCED}", "1", "4", ["1"], None),
    (f"gpus=1 {ENFORCED}", "1", "0", ["1"], "binding sockets"),
    ("gpus=2 ntasks=4 > gpus=1 ntasks=1 cpus-per-gpu=2", "0,1", "0-3", ["0"], "grant cpus"),
]


@pytest.mark.parametrize(("text", "gpus", "cpus", "sees", "wrong"), RUNS)
def test_run_breaks_the_rule_that_it_should_and_is_no_known_defect(
    judged, text, gpus, cpus, sees, wrong
):
    violations = judged(text, gpus, cpus, sees)

    assert {f"{each.rule} {each.about.value}" for each in violations} == {wrong} - {None}
    assert not any(resembling(each, (), NEWEST) for each in violations)


def test_several_gres_on_several_sockets_need_no_cpu_on_each(judged):
    def rules(gres):
        return [each.rule for each in judged(f"gres={gres} {ENFORCED}", "0,1", "4", ["0,1"])]

    assert "binding" in rules("gpu:2")
    assert "binding" not in rules("gpu:a:1,gpu:b:1")


def test_record_must_repeat_the_request(judged):
    assert [each.rule for each in judged("gpus=1", "0", "0", ["0"], recorded={})] == ["record"]


@pytest.mark.parametrize(
    ("text", "is_due"),
    [
        ("gpus=2 ntasks-per-gpu=2 cpus-per-task=2", True),
        ("gpus=2 ntasks-per-gpu=2 cpus-per-task=3", False),
        ("gpus=2 mem-per-gpu=4000", True),
        ("gpus=2 mem-per-gpu=4001", False),
        (f"gpus=1 cpus-per-gpu=4 {ENFORCED}", True),
        (f"gpus=1 cpus-per-gpu=5 {ENFORCED}", False),
        ("gpus-per-task=1", False),
    ],
)
def test_refusal_is_wrong_only_if_the_request_is_legal_and_fits(judged, text, is_due):
    assert bool(judged(text, refusal="no")) == is_due


def test_step_of_a_granted_job_is_due(judged):
    assert [each.rule for each in judged("gpus=1 >", "0", refusal="no")] == ["refused"]


def test_fixed_set_has_every_legal_pair_of_options():
    def words(operation):
        return {*operation.request.argv, *(operation.step.argv if operation.step else ())}

    sites = combinations.SITES
    rows = [words(run) for name in sites for run in combinations.fixed_set(name, NEWEST)]
    names = [{word.partition("=")[0] for word in row} for row in rows]
    missing = set()
    for site in sites.values():
        for factors in itertools.combinations(site.factors, 2):
            for pair in map(" ".join, itertools.product(*factors)):
                both = combinations.operation(pair)
                wanted = {word.partition("=")[0] for word in words(both)}
                is_legal = fits.is_legal(both.step or both.request)
                if is_legal and not any(wanted <= row for row in names):
                    missing.add(pair)

    assert missing == set()
