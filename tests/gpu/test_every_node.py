"""--atf-every-node and --atf-free-gpus, attached to a real Slurm."""

import json
import os
import re
import time

import pytest

from atf import NodeShape, Sandbox, Shape
from atf.cluster.polling import happens
from tests import harness

MODULE = harness.ROOT / "testsuite/test_every_node.py"
# Writes down what each test observed, so that these tests do not depend on a report's format.
SPY = """
import dataclasses, json, pytest

@pytest.fixture(autouse=True)
def spy(request, cluster):
    if request.config.option.keyword not in request.node.name:  # -k does not reach these checks
        pytest.skip("not selected")
    yield
    seen = cluster.history.observed
    line = {
        "right": [f"{node}:{gpu}" for (node, gpu), right in seen.is_right.items() if right],
        "wrong": [f"{node}:{gpu}" for (node, gpu), right in seen.is_right.items() if not right],
        "busy": [f"{node}:{gpu}" for node, gpu in seen.passed_over],
        "cards": [f"{card.node}:{card.gpu} {card.uuid}" for card in seen.cards],
        "health": [f"{node} {it.exit_code} {it.output}" for node, it in seen.health.items()],
        "words": seen.warnings + seen.remarks,
    }
    with open("seen.jsonl", "a") as file:
        print(json.dumps(line), file=file)
"""


def start(site, folder, *options, **wrappers):
    (folder / "spy.py").write_text(SPY)
    (folder / "seen.jsonl").write_text("")
    argv = [*harness.PYTEST, *harness.ATTACH, "-p", "spy", MODULE, *options]
    return harness.start(
        argv, folder, harness.write_wrappers(folder / "bin", wrappers, site.environment)
    )


def finish(process, folder):
    status, output = harness.finish(process)
    lines = list(map(json.loads, (folder / "seen.jsonl").read_text().splitlines()))
    assert lines, output
    seen = {key: sorted({each for line in lines for each in line[key]}) for key in lines[0]}
    seen["busy"] = sorted({*seen["busy"]} - {*seen["right"]})
    return status, output, seen


def run(site, folder, *options, **wrappers):
    return finish(start(site, folder, *options, **wrappers), folder)


def submit(site, *options):
    result = site.slurm.run(["sbatch", "--parsable", "-o/dev/null", *options, "--wrap=sleep 300"])
    assert result.ok, result
    return result.stdout.strip()


def queue(site, *options):
    return site.slurm.run(["squeue", "-h", *options]).stdout.split()


def is_running(site, job):
    return happens(lambda: queue(site, "-j", job, "-o%T") == ["RUNNING"], 30)


def test_cards_are_recorded_and_only_the_sick_one_is_blamed(rig, tmp_path):
    rig.set(n2={"flips_a_bit": 1}, n3={"driver": "535.54.03", "mps_unreachable": True})
    status, output, seen = run(rig.site, tmp_path, "--atf-every-node")

    assert (status, seen["wrong"]) == (1, ["n2:1"]), output
    assert len({card.split()[1] for card in seen["cards"]}) == len(seen["cards"]) == 6
    assert "n2 GPU 1: Fake H100 (GPU-11abcdef-0000-0000-0000-000000000001) does not comp" in output
    assert re.search(r"n3: job \d+ is no MPS client", output)
    assert [words[:44] for words in seen["words"]] == [
        "a process that a job left behind still runs ",
        "jobs are not confined: by ignoring CUDA_VISI",
        "jobs cannot see in /proc whether the MPS dae",
        "odd one out: n3 has the driver 535.54.03, wh",
    ]


def test_health_command_runs_in_the_job_and_its_result_is_kept(rig, tmp_path):
    group = '[[nodes]]\nnames = "{}"\ngpus = 2\nmps = 200\nhealth = "{}"\nhealth_seconds = 1\n'
    commands = {"n1": "echo $SLURM_JOB_GPUS", "n2": "echo 'Xid 79' >&2; exit 3", "n3": "sleep 60"}
    text = "".join(group.format(*pair) for pair in commands.items())
    (tmp_path / "site.toml").write_text(f"version = 1\n{text}")
    options = ["--atf-every-node", "--atf-expect=site.toml", "-k", "every_device"]
    status, output, seen = run(rig.site, tmp_path, *options)

    assert (status, seen["wrong"]) == (1, ["n2:0", "n2:1"]), output
    assert seen["health"] == ["n1 0 0,1", "n2 3 Xid 79", "n3 None "]
    assert "could not check n3: the health command `sleep 60` did not end in 1 s" in output


def test_nightly_check_keeps_away_from_the_daemon_of_a_users_job(rig, tmp_path):
    """As its client, the whole GPU would be held to a quarter."""
    rig.set(mps_ceiling=25)
    job = submit(rig.site, "-wn1", "--gres=mps:50")
    assert is_running(rig.site, job)
    options = ["--atf-free-gpus", "--atf-nodes=n1", "-k", "every_device"]
    status, output, seen = run(rig.site, tmp_path, *options)
    rig.site.slurm.run(["scancel", job])

    assert (status, seen["right"]) == (0, ["n1:1"]), output


WAYS = """
[ -n "$CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" ] || exit 0
case $SLURMD_NODENAME in
n1) pipes=node ;;
n2) pipes=gpu$CUDA_VISIBLE_DEVICES ;;
n3) pipes=job$SLURM_JOB_ID ;;
esac
export CUDA_MPS_PIPE_DIRECTORY=${0%/*}/$pipes
"""
TO_THE_JOB = """
echo export CUDA_MPS_PIPE_DIRECTORY=$CUDA_MPS_PIPE_DIRECTORY
[ $pipes = node ] || echo export CUDA_VISIBLE_DEVICES=0
"""


def test_each_way_to_run_mps_passes_on_every_gpu_and_fails_on_another_card(machine, tmp_path):
    """n1 has a daemon for the node, n2 one for each GPU, and n3 one for each job."""
    driver = " ".join(f"{name}={os.environ[name]}" for name in ("FAKE_GPU", "PYTHONPATH", "PATH"))
    per_job = f"[ $SLURMD_NODENAME = n3 ] || exit 0\nexport {driver}"
    scripts = {
        "Prolog": f"{WAYS}{per_job}\nnvidia-cuda-mps-control -d -multiuser-server",
        "TaskProlog": WAYS + TO_THE_JOB,
        "Epilog": f"{WAYS}{per_job}\necho quit | nvidia-cuda-mps-control",
    }
    lines = ["Name=gpu File={dev}/nvidia[0-1]", "Name=mps Count=200"]
    nodes = NodeShape(count=3, gres="gpu:2,mps:200", gres_conf=lines)
    with Sandbox(Shape((nodes,), scripts=scripts)) as site:
        machine.start_daemon(site.path / "node", "-multiuser-server")
        for gpu in "01":
            machine.start_daemon(site.path / f"gpu{gpu}", CUDA_VISIBLE_DEVICES=gpu)
        status, output, seen = run(site, tmp_path, "--atf-free-gpus", "-k", "its_shares")
        assert (status, len(seen["right"])) == (0, 6), output
        assert [words[:24] for words in seen["words"]] == [
            "MPS serves one user at a",
            "MPS serves several users",
        ]

        machine.set(mps_misplaced=True, n1={"mps_ceiling": 25, "mps_misplaced": False})
        status, output, seen = run(site, tmp_path, "--atf-every-node", "-k", "its_shares")

    assert (status, seen["wrong"]) == (1, ["n2:0", "n2:1", "n3:0", "n3:1"]), output
    assert "has 50 percent of GPU 1, but it can use 32 of 132" in output
    assert "numbers its own GPUs from 0: it must serve the job's GPU" in output


def test_mig_slices_of_mixed_profiles(machine, tmp_path):
    """Slurm numbers them card by card. Its type for the larger one is that of before 23.02.6."""
    machine.set(slices={card: ["3g.40gb", "1g.10gb"] for card in "01"})
    found = "".join(
        f"h100_{profile}|6|(null)|(null)|{{dev}}/nvidia{card},{{dev}}/cap{card}{index}"
        f"|MIG-{card}{index}abcdef-0000-0000-0000-000000000000|nvidia_gpu_env,env_uuid\n"
        for card in "01"
        for index, profile in enumerate(("3g.39gb", "1g.10gb"), 1)
    )
    nodes = NodeShape(count=1, gres="gpu:3g.39gb:2,gpu:1g.10gb:2", gres_conf=[])
    (tmp_path / "site.toml").write_text(
        'version = 1\n[[nodes]]\nnames = "n1"\ngpus = 4\nconfinement = true\n'
    )
    options = ["--atf-every-node", "--atf-expect=site.toml"]
    with Sandbox(Shape((nodes,), files={"fake_gpus.conf": found})) as site:
        (site.path / "gres.conf").write_text("AutoDetect=nvml\n")
        status, output, seen = run(site, tmp_path, *options)
        assert (seen["wrong"], len(seen["right"]), len(seen["cards"])) == ([], 4, 4), output
        assert (status, "it can open 3 cards that it was not granted" in output) == (1, True)

        machine.set(confined=True, slices={"0": ["3g.40gb", "1g.20gb"], "1": ["3g.40gb"]})
        status, output, seen = run(site, tmp_path, *options)

    assert seen["wrong"] == ["n1:1", "n1:3"], output
    assert "no longer partitioned as Slurm was told" in output
    assert "That slice is gone: restart slurmd" in output
    assert "should be confined" not in output


def test_amd_cards_are_identified_from_the_kernel(machine, tmp_path):
    """On n2 the kernel has them in another order than their files."""
    facts = "simd_count 1216", "drm_render_minor $minor", "unique_id $minor"
    listing = "".join(f"echo /sys/class/kfd/kfd/topology/nodes/$n/properties:{f}; " for f in facts)
    grep = (
        'case "$*" in *kfd*) n=0; order="128 136"; [ $SLURMD_NODENAME = n1 ] || order="136 128"; '
        f"for minor in $order; do n=$((n + 1)); {listing} done; exit ;; esac"
    )
    lines = ["Name=gpu File={dev}/renderD[128,136]"]
    with Sandbox(Shape((NodeShape(count=2, gres="gpu:2", gres_conf=lines),))) as site:
        status, output, seen = run(
            site, tmp_path, "--atf-every-node", "-k", "every_device", grep=grep
        )

    assert (status, seen["wrong"]) == (1, ["n2:0", "n2:1"]), output
    assert seen["cards"] == ["n1:0 GPU-0000000000000080", "n1:1 GPU-0000000000000088"]
    assert any("and CUDA_VISIBLE_DEVICES, and the two stack" in words for words in seen["words"])


@pytest.fixture(scope="module")
def site_in_use():
    """A job on a node waits in its TaskProlog for as long as there is a file slow.NODE."""
    prolog = 'while [ -e "${0%/*}/slow.$SLURMD_NODENAME" ]; do /bin/sleep 0.1; done'
    shape = Shape((NodeShape(count=4, gres="gpu:4"),), scripts={"TaskProlog": prolog})
    with Sandbox(shape) as site:
        jobs = [submit(site, "-wn1", "--gres=gpu:1"), submit(site, "-wn2", "--gres=gpu:4")]
        assert all(is_running(site, job) for job in jobs)
        yield site


def test_free_gpus_are_checked_and_nobody_is_held_up(site_in_use, tmp_path):
    site, slow = site_in_use, site_in_use.path / "slow.n4"
    slow.touch()
    process = start(site, tmp_path, "--atf-free-gpus")

    def ours(state):
        rows = queue(site, "-t", state, "-o%j:%N")
        return sorted(row.partition(":")[2] for row in rows if row.startswith("atf-"))

    # The other nodes are given back while n4 has not even begun. n1 also had the run's first job.
    harness.wait_for(lambda: time.sleep(0.2) or ours("COMPLETED") == ["n1", "n1", "n3"], process)
    later = submit(site, "-wn1", "--gres=gpu:3")
    assert is_running(site, later)
    assert (ours("RUNNING"), ours("PENDING")) == (["n4"], [])
    slow.unlink()
    status, output, seen = finish(process, tmp_path)
    site.slurm.run(["scancel", later])

    assert (status, seen["wrong"], len(seen["right"])) == (0, [], 11), output
    assert [place[:2] for place in seen["busy"]] == ["n1", "n2", "n2", "n2", "n2"]
    assert ours("RUNNING,PENDING") == []


def test_job_that_would_delay_a_waiting_user_is_withdrawn(site_in_use, tmp_path):
    site = site_in_use
    first = submit(site, "-wn1", "--gres=gpu:1", "--time=1")
    assert is_running(site, first)
    # It needs what `first` has, and the two free GPUs sooner than our job would give them back.
    waiting = submit(site, "-wn1", "--gres=gpu:3", "--time=10")
    options = ["--atf-free-gpus", "--atf-nodes=n[1,3]", "--atf-queue-wait=3"]
    status, output, seen = run(site, tmp_path, *options)
    left = queue(site, "-tPENDING", "-o%i")
    site.slurm.run(["scancel", first, waiting])

    assert (status, left) == (0, [waiting]), output
    assert (len(seen["right"]), seen["busy"]) == (4, ["n1:0", "n1:1", "n1:2", "n1:3"])


def test_busy_node_and_a_limit_of_jobs_hide_nothing_about_the_others(site_in_use, tmp_path):
    one_at_a_time = (
        'exec 9>"$0.lock"; flock 9; '
        'if squeue -h -o%j | grep -q atf-; then echo "sbatch: error: AssocMaxSubmitJobLimit\n'
        "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy "
        "(job submit limit, user's size and/or time limits)\" >&2; exit 1; fi"
    )
    options = ["--atf-every-node", "--atf-nodes=n[2-4]", "--atf-queue-wait=4"]
    status, output, seen = run(site_in_use, tmp_path, *options, sbatch=one_at_a_time)

    assert (status, seen["wrong"], seen["busy"], len(seen["right"])) == (1, [], [], 8), output
    assert "n2: the job is pending with reason Resources" in output


def test_node_that_is_known_to_be_out_fails_nothing(site_in_use, tmp_path):
    (tmp_path / "site.toml").write_text(
        'version = 1\n[[nodes]]\nnames = "n[1-4]"\ngpus = 4\n[out]\nn4 = "new board"\n'
    )
    update = ["scontrol", "update", "NodeName=n4"]
    site_in_use.slurm.run([*update, "State=DRAIN", "Reason=xid 79"])
    try:
        options = ["--atf-every-node", "--atf-nodes=n[3-4]", "--atf-expect=site.toml"]
        status, output, seen = run(site_in_use, tmp_path, *options)
    finally:
        site_in_use.slurm.run([*update, "State=RESUME"])

    assert (status, len(seen["right"])) == (0, 4), output
    assert "n4 was not checked: it is known to be out (new board)" in seen["words"]


@pytest.mark.parametrize(
    ("flags", "slow"), [("Alloc", ["n1"]), ("", ["n1"]), ("Alloc,DeferBatch", [])]
)
def test_prolog_that_kills_jobs_of_several_nodes_is_named(tmp_path, flags, slow):
    settings = {"MessageTimeout": "2", "BatchStartTimeout": "1", "PrologFlags": flags}
    prolog = '[ "$SLURMD_NODENAME" != n1 ] || /bin/sleep 12'
    with Sandbox(Shape((NodeShape(3, "gpu:1"),), settings, {"Prolog": prolog})) as site:
        status, output, seen = run(site, tmp_path, "--atf-every-node", "-k", "every_device")

    assert sorted({*re.findall(r"(n\d): a job took over \d+ s to begin", output)}) == slow, output
    assert (status, "BatchStartTimeout=1" in output, seen["wrong"]) == (len(slow), bool(slow), [])
