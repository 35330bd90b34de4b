"""A sandbox's life cycle: it keeps to itself, and nothing of it outlives its owner."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from atf import BadInput, Cluster, CouldNotCheck, NodeShape, Sandbox, Shape
from atf.cluster.polling import happens
from tests import harness
from tests.harness import ATF, PYTEST

HOLDS_THINGS = """
import pathlib, time, pytest

@pytest.mark.timeout(100)
def test_it(cluster, node, request):
    job = cluster.salloc(gres="mps:100", node=node, cpus=2)
    step = job.step(gres="mps:100", cpus=1).started()
    assert job.step(gres="mps:100", cpus=1).is_waiting()
    assert cluster.srun(gres="mps:1", node=node).is_waiting()
    # A task that leaves its process group and ignores polite requests.
    step.task.run(["sh", "-c", "trap '' TERM; setsid sleep 1000 >/dev/null 2>&1 &"])
    pathlib.Path("ready.tmp").write_text(str(cluster.provider.path))
    pathlib.Path("ready.tmp").rename("ready")
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
    assert pathlib.Path("go").read_text() != "fail"
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("fail", 1),
        (signal.SIGALRM, 1),  # how pytest-timeout ends a test
        (signal.SIGINT, 2),
        (signal.SIGTERM, -signal.SIGTERM),
        (signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_nothing_outlives_pytest(tmp_path, ending, status):
    (tmp_path / "test_it.py").write_text(HOLDS_THINGS)
    owner = harness.start(
        [*PYTEST, "--atf-cluster=sandbox"],
        tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    harness.wait_for((tmp_path / "ready").exists, owner)
    family = psutil.Process(owner.pid).children(recursive=True)
    names = {name for each in family for name in harness.names_of(each)}

    if isinstance(ending, str):
        (tmp_path / "next").write_text(ending)
        (tmp_path / "next").rename(tmp_path / "go")
    else:
        owner.send_signal(ending)

    assert harness.finish(owner)[0] == status
    assert {"munged", "slurmctld", "slurmd", "slurmstepd", "srun", "salloc", "sleep"} <= names
    assert happens(lambda: not any(map(harness.is_alive, family)), 5)
    assert not Path((tmp_path / "ready").read_text()).exists()


def test_two_sandboxes_keep_apart_and_accept_only_their_own_key(tmp_path):
    with Sandbox() as first, Sandbox() as second, Cluster(first) as cluster:
        cluster.srun(gres="gpu:1").started()
        assert second.slurm.query("squeue", "--noheader") == ""

        conf = (first.path / "slurm.conf").read_text()
        assert "AuthType=auth/munge" in conf
        foreign = conf.replace(f"{first.path}/munge.socket", f"{second.path}/munge.socket")
        (tmp_path / "slurm.conf").write_text(foreign)
        environment = {"SLURM_CONF": str(tmp_path / "slurm.conf")}
        assert first.slurm.run(["squeue"]).ok
        assert not first.slurm.run(["squeue"], environment=environment).ok


def test_the_machines_slurm_settings_do_not_reach_it(monkeypatch):
    for name in ("SLURM_CONF", "SLURM_CONF_SERVER", "SBATCH_PARTITION", "SLURM_ACCOUNT"):
        monkeypatch.setenv(name, "/not/this")
    monkeypatch.setenv("SLURM_JOB_ID", "999")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")

    with Sandbox() as sandbox, Cluster(sandbox) as cluster:
        assert cluster.srun().devices == ()


@pytest.mark.parametrize(
    ("shape", "daemon", "words"),
    [
        (Shape(settings={"NoSuchKey": "1"}), "slurmctld", "NoSuchKey"),
        (
            Shape((NodeShape(1, "gpu:1", gres_conf=["Name=gpu Count=x"]),)),
            "(n1|slurmctld)",
            "[Cc]ount",
        ),
    ],
)
def test_daemon_that_will_not_start_gives_its_log(shape, daemon, words):
    with pytest.raises(CouldNotCheck, match=rf"(?s)daemon {daemon} ended.*{words}"), Sandbox(shape):
        pass


@pytest.mark.parametrize(
    "settings", [{"AuthType": "auth/none"}, {"TaskPlugin": "task/cgroup"}, {"slurmuser": "nobody"}]
)
def test_no_shape_reaches_out_to_the_machine(settings):
    with pytest.raises(BadInput, match=r"sets .* itself"), Sandbox(Shape(settings=settings)):
        pass


def test_long_or_odd_temporary_folder_is_passed_over(tmp_path, monkeypatch):
    folder = tmp_path / ("a folder with 100% of a long name " * 3)
    folder.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))

    with Sandbox() as sandbox, Cluster(sandbox) as cluster:
        assert cluster.srun(gres="mps:25").percentage == 25


def test_command_runs_against_the_shape_asked_for_and_gives_its_status(tmp_path):
    script = "sinfo -hNo '%N %G'; srun --gres=shard:2 printenv SLURM_SHARDS_ON_NODE; exit 7"
    options = ["--nodes", "3", "--gres", "gpu:h100:4,shard:8"]

    status, output = harness.run([*ATF, "sandbox", *options, "--", "sh", "-c", script], tmp_path)

    nodes = [f"n{number} gpu:h100:4,shard:h100:8" for number in (1, 2, 3)]
    assert (status, output.splitlines()[-4:]) == (7, [*nodes, "2"])


def test_without_a_command_there_is_a_shell():
    result = subprocess.run(
        [*ATF, "sandbox"],
        env=harness.environment(SHELL="/bin/sh"),
        input="srun -N2 printenv SLURMD_NODENAME | sort",
        capture_output=True,
        text=True,
        timeout=100,
    )

    assert result.stdout.split() == ["n1", "n2"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--gres", "gpu:two:x"], 2, "cannot read the GRES"),
        (["--gres", "mps:100"], 2, "need GPUs"),
        (["--nodes", "0"], 2, "--nodes"),
        (["--set", "Oops"], 2, "KEY=VALUE"),
        (["--like", os.sep, "--nodes", "3"], 2, "drop --nodes"),
        (["--", "no-such-program"], 127, "cannot run no-such-program"),
    ],
)
def test_bad_input_is_named(tmp_path, arguments, status, words):
    seen, output = harness.run([*ATF, "sandbox", *arguments], tmp_path)

    assert (seen, words in output, "Traceback" in output) == (status, True, False), output
