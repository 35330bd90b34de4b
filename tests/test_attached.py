"""Attached runs fit the site, spare its other jobs, and leave nothing behind."""

import signal

import pytest

from atf import Attached, Cluster, NodeShape, Sandbox, Shape, Site
from atf.cluster.polling import happens, ticks
from atf.slurm import queries
from tests import harness
from tests.harness import ATF, ATTACH, PYTEST, ROOT

SMOKE = [ROOT / "testsuite/test_mps.py", "-m", "smoke"]
ONE_CHECK = [*SMOKE, "-k", "100_percent"]
STOPPED = "INCOMPLETE: 1 could not check, 6 not run"
HOLDS_JOBS = """
import pathlib, time, atf

def test_it(cluster, node):
    cluster.sbatch(gres="gpu:1", node=node).started()
    cluster.salloc(gres="gpu:1", node=node).step().started()
    cluster.sbatch(hold=True)
    atf.submit_job_sbatch("--hold --job-name=mine --chdir=/ --wrap=true", fatal=True)
    pathlib.Path(__file__).with_name("ready").touch()
    time.sleep(100)
"""


@pytest.fixture
def site():
    with Sandbox() as sandbox:
        yield sandbox


def run(site, folder, *arguments, env=None):
    return harness.run([*PYTEST, *ATTACH, *arguments], folder, env or site.environment)


def submit(site, *options):
    """A job that is not the run's, although it is the same user's."""
    result = site.slurm.run(["salloc", "--no-shell", "--immediate", "-J", "atf-mine", *options])
    assert result.ok, result


def queue(site):
    return sorted((row.name[:4], row.state) for row in queries.queue(site.slurm))


def hold_jobs(site, folder):
    folder.mkdir(exist_ok=True)
    (folder / "test_it.py").write_text(HOLDS_JOBS)
    owner = harness.start(
        [*PYTEST, *ATTACH],
        folder,
        site.environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    harness.wait_for((folder / "ready").exists, owner)
    return owner


def test_smoke_passes_on_a_site_unlike_the_default(tmp_path):
    nodes = NodeShape(3, "gpu:1g.10gb:3,mps:73", cpus=12, sockets=2, threads=2, prefix="gpu-r1-")
    shape = Shape(
        (NodeShape(1, ""), nodes),
        settings={"SelectTypeParameters": "CR_Core_Memory", "DefMemPerNode": "8000"},
        partitions=(
            "PartitionName=cpu Nodes=n1",
            "PartitionName=gpu Nodes=gpu-r1-[2-4] MaxTime=3",
        ),
    )
    workdir = tmp_path / "it's 100% $odd"
    workdir.mkdir()
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\natf_partition = gpu\natf_nodes = gpu-r1-[2-3]\n"
    )
    with Sandbox(shape) as site:
        before = (site.path / "slurm.conf").read_text()
        options = ["-c", "pytest.ini", f"--atf-workdir={workdir}", "--atf-account=lab"]
        status, output = run(site, tmp_path, *SMOKE, *options)
        jobs = site.slurm.query("squeue", "-h", "-t", "all", "-o", "%P %a %l %N %j").splitlines()

        assert (status, "7 passed" in output) == (0, True), output
        assert {tuple(job.split()[:3]) for job in jobs} == {("gpu", "lab", "3:00")}
        assert {job.split()[3] for job in jobs} <= {"gpu-r1-2", "gpu-r1-3", "gpu-r1-[2-3]"}
        assert len({job.split()[4] for job in jobs}) == len(jobs)
        assert (queue(site), list(workdir.iterdir())) == ([], [])
        assert (site.path / "slurm.conf").read_text() == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--atf-partition=too", "--atf-nodes=n2"], "--atf-nodes names n2, not in partition too"),
        (["--atf-partition=typo"], "no partition 'typo'"),
        (["--atf-partition=gpu", "--atf-nodes=n9"], "--atf-nodes names n9"),
        (["--atf-partition=gpu", "--atf-reservation=r"], "no reservation 'r'"),
        (["--atf-partition=gpu", "--atf-workdir=missing"], "missing is not a folder"),
    ],
)
def test_what_keeps_every_job_from_running_is_told_up_front(tmp_path, arguments, words):
    with Sandbox(
        Shape(partitions=("PartitionName=gpu Nodes=ALL", "PartitionName=too Nodes=n1"))
    ) as site:
        status, output = run(site, tmp_path, *SMOKE, *arguments)

    assert (status, words in output, STOPPED in output) == (1, True, True), output


def test_first_job_finds_the_option_that_is_missing(site, tmp_path):
    # The words are Slurm's for a missing account; tests/containers has the real database.
    srun, cure = "echo 'Unable to allocate resources: Invalid account' >&2; exit 1", "--atf-account"
    env = harness.write_wrappers(tmp_path / "bin", {"srun": srun}, site.environment)

    status, output = run(site, tmp_path, *SMOKE, env=env)

    assert (status, cure in output, STOPPED in output) == (1, True, True), output


def test_full_work_folder_is_named_and_left_empty(site, tmp_path):
    no_room = ["sh", "-c", 'ulimit -f 0; PYTHONDONTWRITEBYTECODE=1 exec "$@"', "sh"]
    argv = [*no_room, *PYTEST, "-s", *ATTACH, *ONE_CHECK]

    status, output = harness.run(argv, tmp_path, site.environment)

    assert (status, f"cannot write in {tmp_path}" in output) == (1, True), output
    assert list(tmp_path.iterdir()) == []


def test_reservation_decides_the_nodes(site, tmp_path):
    user = site.inventory.config["slurmuser"].partition("(")[0]
    create = f"create reservation=r nodes=n1 users={user} starttime=now duration=60"
    assert site.slurm.run(["scontrol", *create.split()]).ok

    status, output = run(site, tmp_path, *ONE_CHECK, "--atf-reservation=r")

    assert status == 0, output
    assert set(site.slurm.query("squeue", "-h", "-t", "all", "-o", "%v:%N").split()) == {"r:n1"}


def test_other_jobs_are_worked_around_and_never_touched(site, tmp_path):
    submit(site, "-w", "n2", "--gres=gpu:2")
    submit(site, "-w", "n1", "--gres=gpu:1")

    status, output = run(site, tmp_path, *ONE_CHECK)

    assert status == 0, output
    assert queue(site) == [("atf-", "RUNNING")] * 2


def test_busy_nodes_give_could_not_check_with_progress(site, tmp_path):
    submit(site, "-N2", "--gres=gpu:2")
    checks = [*SMOKE, "-k", "100_percent or at_once"]

    status, output = run(site, tmp_path, *checks, "--atf-queue-wait=5")

    assert (status, " passed" in output) == (1, False), output
    assert "atf: job 3 is pending with reason Resources, on busy n2" in output
    assert output.count("Could not check: ") >= 2
    assert queue(site) == [("atf-", "RUNNING")]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_cancels_its_own_jobs_and_no_other(site, tmp_path, sent):
    submit(site, "-w", "n1")
    owner = hold_jobs(site, tmp_path)

    owner.send_signal(sent)

    assert harness.finish(owner)[0] == 2
    assert happens(lambda: queue(site) == [("atf-", "RUNNING")], 10), queue(site)
    assert not (tmp_path / ".atf-work").exists()


def test_after_kill_gated_jobs_end_and_clean_removes_only_the_dead_run(site, tmp_path, monkeypatch):
    submit(site, "-w", "n1")
    owner = hold_jobs(site, tmp_path)
    owner.kill()
    harness.finish(owner)
    monkeypatch.setattr("os.environ", site.environment)

    with Attached(Site(workdir=tmp_path)) as alive, Cluster(alive) as cluster:
        job = cluster.srun(node="n1").started()
        survivors = [("atf-", "RUNNING")] * 2
        held = sorted([("atf-", "PENDING"), ("mine", "PENDING"), *survivors])
        assert any(queue(site) == held for _ in ticks(100, first=1, longest=1)), queue(site)

        status, output = harness.run([*ATF, "clean"], tmp_path, site.environment)

        assert (status, queue(site), job.state) == (0, survivors, "RUNNING"), output
        assert list((tmp_path / ".atf-work").iterdir()) == [alive.workspace.path]


def test_clean_leaves_a_silent_run_of_another_host_alone_unless_told(site, tmp_path):
    """From here, a run that is paused there cannot be told from one that is dead."""
    (folder := tmp_path / ".atf-work/atf-0123456789").mkdir(parents=True)
    (folder / "owner").write_text("4242 login2 some-boot 77\n")
    (folder / "heartbeat").write_text("1\n")
    submit(site, f"--comment={folder.name}")

    _, output = harness.run([*ATF, "clean"], tmp_path, site.environment)
    assert ("may be paused on login2" in output, queue(site)) == (True, [("atf-", "RUNNING")])

    harness.run([*ATF, "clean", "--other-hosts"], tmp_path, site.environment)
    assert happens(lambda: queue(site) == [], 10)
    assert not folder.exists()


def test_status_queries_stay_within_five_a_second_and_are_about_our_jobs(site, tmp_path):
    log = tmp_path / "queries"
    note = f'echo "$(date +%s.%N) $*" >>{log}'
    wrappers = dict.fromkeys(("squeue", "scontrol", "sinfo"), note)
    env = harness.write_wrappers(tmp_path / "bin", wrappers, site.environment)
    argv = [*PYTEST, *SMOKE, "-k", "third_step", "--atf-cluster=attach"]

    assert harness.run(argv, tmp_path, env)[0] == 0

    lines = [line for line in log.read_text().splitlines() if "--version" not in line]
    times = [float(line.split()[0]) for line in lines]
    assert (len(times) - 1) / (times[-1] - times[0]) <= 5
    listings = [line for line in lines if "--format" in line]
    assert all(any(f in line for f in ("--jobs=", "--name=", "--user=")) for line in listings)


def test_every_node_names_the_bad_node_and_device(tmp_path):
    fault = (
        '[ "$SLURMD_NODENAME:$CUDA_VISIBLE_DEVICES" != n2:1 ] || echo export CUDA_VISIBLE_DEVICES=0'
    )
    with Sandbox(Shape((NodeShape(count=4),), scripts={"TaskProlog": fault})) as site:
        site.slurm.run(["scontrol", "update", "node=n4", "state=drain", "reason=xid 79"])
        status, output = run(site, tmp_path, *ONE_CHECK, "--atf-every-node")

    assert (status, "FAILED: 1 right, 3 wrong" in output) == (1, True), output
    assert "n4 is IDLE+DRAIN (xid 79" in output
    assert "n2 GPU 1: its task sees [0]" in output
    assert "n1 GPU" not in output
