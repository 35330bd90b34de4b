"""Each fault is named from the files, and real Slurm then does what the doctor said it would."""

import contextlib

import pytest

from atf.cluster.polling import happens
from atf.cluster.shape import NodeShape, Shape
from atf.doctor import diagnose
from atf.errors import CouldNotCheck
from atf.sandbox import files, network, programs
from atf.sandbox.provider import Sandbox
from atf.slurm import queries

TWO = "Name=gpu File={dev}/gpu[0-1]"
FIRST, SECOND = "Name=gpu File={dev}/gpu0", "Name=gpu File={dev}/gpu1"
NONE_OF_TWO = "count reported lower than configured (0 < 2)"
REFUSED = "Requested node configuration is not available"


def shape(gres, *lines, sockets=2, **settings):
    node = NodeShape(count=1, gres=gres, cpus=16, sockets=sockets, threads=2, gres_conf=lines)
    return Shape((node,), {"GresTypes": "gpu,mps", **settings})


def errors(diagnosis):
    return [finding.id for finding in diagnosis.findings if finding.severity == "error"]


def version():
    return programs.provide().version


def run_job(sandbox, gres="gpu:1"):
    job = ["srun", "--immediate=5", f"--gres={gres}", "sh", "-c", "echo [$CUDA_VISIBLE_DEVICES]"]
    result = sandbox.slurm.run(job)
    return result.stdout + result.stderr


@pytest.fixture
def files_of(tmp_path):
    def files_of(shape):
        with contextlib.ExitStack() as claims:
            files.write(tmp_path, shape, programs.provide(), network.claim(1, claims))
        return tmp_path

    return files_of


INVALID = [
    ("no-gpu-line", shape("gpu:2"), NONE_OF_TWO),
    ("no-file", shape("gpu:2", "Name=gpu Count=2"), NONE_OF_TWO),
    ("type-mismatch", shape("gpu:a100:2", f"{TWO} Type=v100"), NONE_OF_TWO),
    ("type-mismatch", shape("gpu:a100:2", TWO), NONE_OF_TWO),
    ("type-mismatch", shape("gpu:a100:2", f"{TWO} Type=A100"), "count too low"),
    ("too-few-files", shape("gpu:2", FIRST), "(1 < 2)"),
    (
        "share-file",
        shape("gpu:1,mps:200", FIRST, *(f"Name=mps Count=100 File={{dev}}/gpu{n}" for n in "05")),
        "(100 < 200)",
    ),
]


@pytest.mark.parametrize(("id", "broken", "words"), INVALID, ids=[case[0] for case in INVALID])
def test_causes_of_an_invalid_node_are_told_apart(id, broken, words):
    with Sandbox(broken) as sandbox:
        live = diagnose.of_cluster(sandbox.slurm)
        assert errors(diagnose.of_files(sandbox.path)) == errors(live) == [id]
    assert live.findings[0].nodes == ("n1",)
    assert words in live.findings[0].slurm_says


FATAL = [
    ("duplicate-line", shape("gpu:2", "Name=gpu", "Name=gpu"), "duplicate records"),
    ("duplicate-file", shape("gpu:2", FIRST, FIRST), "duplicate device file"),
    ("count-and-files", shape("gpu:2", f"{TWO} Count=3"), "count does not match"),
    ("mixed-files", shape("gpu:2", FIRST, "Name=gpu"), "some records have"),
    ("share-count", shape("gpu:2,mps:200", TWO, "Name=mps Count=100"), "multiple configurations"),
    ("shares-without-gpu", shape("mps:200", "Name=mps Count=200"), "SHAR"),
    ("syntax", shape("gpu:2", f"{TWO} Core=0-3"), "unrecognized key"),
    (
        "select-type",
        shape("gpu:2", TWO, SelectType="select/linear", SelectTypeParameters="CR_Memory"),
        "requires the use of select/cons_tres",
    ),
]


@pytest.mark.parametrize(("id", "broken", "words"), FATAL, ids=[case[0] for case in FATAL])
def test_faults_that_kill_a_daemon(id, broken, words, files_of):
    assert errors(diagnose.of_files(files_of(broken))) == [id]
    with pytest.raises(CouldNotCheck, match=words), Sandbox(broken):
        pass


SILENT = [
    ("not-declared", shape("", TWO), "gpu:1", REFUSED),
    ("not-declared", shape("gpu:2", TWO, "Name=mps Count=200"), "mps:1", REFUSED),
    ("not-in-grestypes", shape("gpu:2", TWO, GresTypes=""), "gpu:1", "Invalid generic resource"),
    ("file-not-device", shape("gpu:1", "Name=gpu File=/etc/passwd"), "gpu:1", "[]"),
    ("no-gpu-variables", shape("gpu:2", f"{TWO} Flags=CountOnly"), "gpu:1", "[]"),
    ("mps-and-shard", shape("gpu:2,mps:200", TWO, GresTypes="gpu,mps,shard"), "mps:1", "[]"),
]


@pytest.mark.parametrize(("id", "broken", "ask", "seen"), SILENT, ids=[case[0] for case in SILENT])
def test_faults_that_leave_the_node_idle(id, broken, ask, seen):
    with Sandbox(broken) as sandbox:
        assert queries.nodes(sandbox.slurm)["n1"].states == {"IDLE"}
        assert seen in run_job(sandbox, ask)
        assert errors(diagnose.of_cluster(sandbox.slurm)) == [id]


@pytest.mark.parametrize(
    ("id", "cores", "sockets", "since"),
    [("cores-part-socket", "0-1", 2, (24, 11)), ("cores-some-sockets", "0-3", 4, (26, 5))],
)
def test_cores_are_an_error_exactly_where_slurm_rejects_them(id, cores, sockets, since):
    with Sandbox(shape("gpu:2", f"{TWO} Cores={cores}", sockets=sockets)) as sandbox:
        trouble = queries.nodes(sandbox.slurm)["n1"].trouble
        live = diagnose.of_cluster(sandbox.slurm)
        upgraded = diagnose.of_cluster(sandbox.slurm, diagnose.NEWEST)
    assert ("socket boundaries" in (trouble or "")) == (version() >= since)
    assert {f.id: f.severity for f in live.findings}[id] == ("error" if trouble else "warning")
    assert errors(upgraded) == [id]


def test_thread_numbers_in_cores():
    with Sandbox(shape("gpu:2", f"{TWO} Cores=0-3,8-11")) as sandbox:
        node = queries.nodes(sandbox.slurm)["n1"]
        assert errors(diagnose.of_cluster(sandbox.slurm)) == ["cores-out-of-range"]
    assert node.gres[0].sockets == ()
    assert bool(node.trouble) == (version() >= (24, 11))


def test_flags_without_a_vendor_are_an_error_exactly_where_the_variable_is_lost():
    with Sandbox(shape("gpu:2", f"{TWO} Flags=explicit")) as sandbox:
        expected = {"[]\n": ["no-gpu-variables"], "[0]\n": []}[run_job(sandbox)]
        assert errors(diagnose.of_cluster(sandbox.slurm)) == expected


def test_gpus_numbered_against_their_files():
    lines = f"{FIRST} Type=b", f"{SECOND} Type=a"
    with Sandbox(shape("gpu:a:1,gpu:b:1", *lines)) as sandbox:
        assert run_job(sandbox, "gpu:a:1") == "[0]\n"
        assert "gpu-order" in [f.id for f in diagnose.of_cluster(sandbox.slurm).findings]


def test_shares_on_a_later_gpu_only():
    with Sandbox(shape("gpu:2,mps:100", TWO, "Name=mps Count=100 File={dev}/gpu1")) as sandbox:
        assert run_job(sandbox, "mps:50") == "[0]\n"
        assert "share-gap" in [f.id for f in diagnose.of_cluster(sandbox.slurm).findings]


def test_autodetect_without_its_plugin(files_of):
    broken = shape("gpu:2", "AutoDetect=nvml")
    if not errors(diagnose.of_files(files_of(broken))):
        pytest.skip("this Slurm has the nvml plugin")
    with Sandbox(broken) as sandbox:
        live = diagnose.of_cluster(sandbox.slurm)
    assert errors(live) == ["autodetect-unavailable"]
    assert NONE_OF_TWO in live.findings[0].slurm_says


def test_a_device_that_does_not_exist():
    with Sandbox(shape("gpu:1", FIRST)) as sandbox:
        (sandbox.path / "dev/gpu0").unlink()
        assert errors(diagnose.of_cluster(sandbox.slurm)) == ["file-missing"]
        slurmd = [programs.provide().by_usual_names(sandbox.path).paths["slurmd"], "-G", "-N", "n1"]
        sandbox.keeper.start("check", slurmd, sandbox.environment)
        assert happens(
            lambda: "Waiting for gres.conf file" in sandbox.keeper.last_words("check"), 15
        )
