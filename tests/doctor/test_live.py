"""The doctor on a running cluster, with and without its files at hand."""

import json
import shutil

import pytest

from atf.cluster.shape import NodeShape, Shape
from atf.conf.siteconf import SiteConf
from atf.doctor import detection, diagnose
from atf.doctor.finding import Diagnosis
from atf.doctor.live import Live
from atf.errors import ControllerDown
from atf.sandbox.provider import Sandbox
from atf.slurm.records import NodeRecord
from atf.slurm.version import Version

GPUS = "Name=gpu File=/dev/nvidia[0-1]"
INVALID = "IDLE+DRAIN+INVALID_REG"
TOO_FEW = "gres/gpu count reported lower than configured (0 < 2) [slurm@2025-01-01T00:00:00]"


@pytest.fixture
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


def errors(diagnosis):
    return [(f.id, f.nodes) for f in diagnosis.findings if f.severity == "error"]


def test_healthy_then_drained(sandbox, doctor):
    healthy = doctor("--json", environment=sandbox.environment)
    assert (healthy.exit_code, json.loads(healthy.stdout)["verdict"]) == (0, "healthy")

    drain = ["scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=fan \x1b[2J broken"]
    assert sandbox.slurm.run(drain).ok
    drained = doctor(environment=sandbox.environment)
    assert drained.exit_code == 1
    assert "error: node-out\n  nodes: n2\n" in drained.stdout
    assert "IDLE+DRAIN: fan \\x1b[2J broken\n" in drained.stdout


def test_gpus_beside_which_no_cpu_is_free_are_counted(sandbox):
    def stranded():
        return [f for f in diagnose.of_cluster(sandbox.slurm).findings if f.id == "stranded-gpus"]

    hold = ["salloc", "--no-shell", "--immediate"]
    assert sandbox.slurm.run([*hold, "--nodelist=n1", "--gres=gpu:1", "--ntasks=5"]).ok
    assert stranded() == []
    assert sandbox.slurm.run([*hold, "--nodelist=n1"]).ok
    assert sandbox.slurm.run([*hold, "--nodelist=n2", "--ntasks=6"]).ok
    (finding,) = stranded()
    assert finding.nodes == ("n1", "n2")
    assert "can have now: 3. For one, n1 has 1 idle GPU" in finding.cause


def test_what_slurm_accepts_in_silence_is_found_without_files():
    node = NodeShape(count=2, gres="gpu:2", cpus=4)
    partitions = ["PartitionName=p Nodes=n1 DefCpuPerGPU=6"]
    with Sandbox(Shape((node,), partitions=partitions)) as sandbox:
        cluster = Live.read(sandbox.slurm)
    found = diagnose.examine(Diagnosis("c", cluster.version), cluster, None).findings
    assert {f.id: f.nodes for f in found if not f.defect} == {
        "default-too-large": ("n1",),
        "no-partition": ("n2",),
        "orphans-keep-gpus": ("n1", "n2"),
        "unconfined": ("n1", "n2"),
    }


def test_an_edit_that_will_break_the_next_restart(sandbox):
    (sandbox.path / "gres.conf").write_text("NodeName=n[1-2] Name=gpu Count=2\n")
    diagnosis = diagnose.of_cluster(sandbox.slurm)
    assert errors(diagnosis) == [("no-file", ("n1", "n2"))]
    assert "when its slurmd next starts" in diagnosis.findings[0].slurm_says


def test_an_include_loop_is_refused_before_slurm_reads_it(sandbox):
    with (sandbox.path / "slurm.conf").open("a") as conf:
        conf.write("Include slurm.conf\n")
    before = sandbox.slurm.queries
    diagnosis = diagnose.of_cluster(sandbox.slurm)
    assert (diagnosis.exit_code, sandbox.slurm.queries) == (2, before)
    assert "form a loop" in diagnosis.unchecked[0]


def test_a_controller_that_does_not_answer_is_never_healthy(sandbox, monkeypatch):
    def query(*argv, **options):
        raise ControllerDown("the controller does not answer")

    monkeypatch.setattr(sandbox.slurm, "query", query)
    diagnosis = diagnose.of_cluster(sandbox.slurm)
    assert (diagnosis.exit_code, diagnosis.unchecked) == (2, ("the controller does not answer",))


def test_without_slurm_it_points_to_conf(doctor, tmp_path):
    result = doctor("--json", environment={"PATH": str(tmp_path)})
    assert result.exit_code == 2
    assert "--conf DIR" in json.loads(result.stdout)["unchecked"][0]


def test_without_files_slurms_words_are_still_read(tmp_path):
    with Sandbox(Shape((NodeShape(count=1, gres="gpu:2", gres_conf=[]),))) as sandbox:
        cluster = Live.read(sandbox.slurm)
        shutil.copy(sandbox.path / "slurm.conf", tmp_path)
    diagnosis = diagnose.examine(Diagnosis("c", cluster.version), cluster, None)
    assert errors(diagnosis) == [("gres-rejected", ("n1",))]


def examine(folder, *nodes, version=None, **config):
    """The doctor on a login node of a Slurm 22.05, whose nodes are other machines."""
    config = {"slurm_version": "22.05.8", "grestypes": "gpu", **config}
    config.setdefault("selecttype", "select/cons_tres")
    layout = {"Gres": "gpu:2", "Sockets": "2", "CoresPerSocket": "4", "State": "IDLE"}
    records = (NodeRecord({"NodeName": f"g{n}", **layout, **it}) for n, it in enumerate(nodes, 1))
    cluster = Live(config, {record.name: record for record in records})
    site = SiteConf.read(folder) if folder else None
    return diagnose.examine(Diagnosis("c", version or cluster.version), cluster, site)


def test_a_login_node_without_gres_conf_raises_no_alarm(write):
    diagnosis = examine(write("Gres=gpu:2", None), {}, {})
    assert diagnosis.verdict == "healthy"
    assert "no-gpu-line" not in [finding.id for finding in diagnosis.findings]


def test_and_does_not_guess_at_the_gres_conf_of_an_invalid_node(write):
    diagnosis = examine(write("Gres=gpu:2", None), {}, {"State": INVALID, "Reason": TOO_FEW})
    assert errors(diagnosis) == [("gres-rejected", ("g2",))]


@pytest.mark.parametrize("has_slurm_conf", [True, False])
def test_an_upgrade_cannot_be_checked_without_gres_conf(write, has_slurm_conf):
    folder = write("Gres=gpu:2", None) if has_slurm_conf else None
    assert examine(folder, {}, {}, version=Version(24, 11)).verdict == "could-not-check"


def test_a_file_that_the_nodes_refute_is_only_a_warning(write):
    diagnosis = examine(write("Gres=gpu:2", "Name=gpu File=/dev/nvidia0"), {}, {})
    assert diagnosis.verdict == "healthy"
    assert "gres.conf of its own" in diagnosis.findings[0].slurm_says


def test_but_nodes_that_are_up_say_nothing_about_an_upgrade(write):
    folder = write("Gres=gpu:2", f"{GPUS} Cores=0-1")
    diagnosis = examine(folder, {}, {}, version=Version(24, 11))
    assert errors(diagnosis) == [("cores-part-socket", ("g1", "g2"))]


def test_settings_are_checked_without_any_file():
    diagnosis = examine(None, {}, version=Version(24, 11), selecttype="select/cons_res")
    assert errors(diagnosis) == [("select-type", ())]
    assert diagnosis.findings[0].place is None


def test_dynamic_nodes_are_examined_too(write):
    folder = write("Gres=gpu:2", GPUS, more="MaxNodeCount=10")
    diagnosis = examine(folder, {}, {}, {"State": "DOWN+DYNAMIC_NORM+NOT_RESPONDING"})
    assert errors(diagnosis) == [("node-silent", ("g3",))]


def test_nodes_that_are_powered_down_are_neither_broken_nor_seen():
    asleep = {"State": "IDLE+CLOUD+POWERED_DOWN"}
    assert examine(None, {}, asleep).verdict == "healthy"
    assert examine(None, asleep, asleep).verdict == "could-not-check"


def test_a_cluster_without_gpus_is_not_called_healthy():
    assert examine(None, {"Gres": "(null)"}).verdict == "could-not-check"


@pytest.mark.parametrize(
    ("on_file", "running", "is_pending"),
    [
        ("gpu:2,mps:200", "gpu:2", True),
        ("gpu:2,mps:200", "gpu:2,mps:100", True),
        ("gpu:a100:2", "gpu:2", True),
        ("gpu:2,mps:200", "gpu:a100:2(S:0),mps:a100:200(S:0)", False),
    ],
)
def test_shares_and_types_that_the_controller_lacks(write, on_file, running, is_pending):
    diagnosis = examine(write(f"Gres={on_file}", f"{GPUS} Type=a100"), {"Gres": running})
    assert ("not-applied" in [finding.id for finding in diagnosis.findings]) == is_pending


def test_a_file_that_the_controller_has_not_read(write):
    diagnosis = examine(write("Gres=gpu:2", GPUS), {}, {"Gres": "gpu:1(S:0-1)"})
    assert [f.nodes for f in diagnosis.findings if f.id == "not-applied"] == [("g2",)]


@pytest.mark.parametrize(
    ("gres", "found", "words"),
    [
        ("gpu:3g.39gb:1,gpu:1g.10gb:1", 1, "A MIG slice counts only if"),
        ("gpu:a100:2", 0, "found no GPU"),
        ("gpu:a100:2", 1, "a card is gone"),
    ],
)
def test_why_autodetect_found_too_few(gres, found, words):
    reason = f"gres/gpu count reported lower than configured ({found} < 2)"
    record = NodeRecord({"NodeName": "n1", "Gres": gres, "Reason": reason})
    assert words in detection.shortfall(record, "nvml")[0]
