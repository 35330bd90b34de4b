"""--atf-every-node and --atf-free-gpus, attached to a real Slurm."""

import json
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
def spy(cluster):
    yield
    seen = cluster.history.observed
    line = {
        "right": [f"{node}:{gpu}" for (node, gpu), right in seen.is_right.items() if right],
        "wrong": [f"{node}:{gpu}" for (node, gpu), right in seen.is_right.items() if not right],
        "busy": [f"{node}:{gpu}" for node, gpu in seen.passed_over.keys() - seen.is_right.keys()],
        "cards": [f"{card.node}:{card.gpu} {card.uuid}" for card in seen.cards],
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
        "jobs are not confined: by ignoring CUDA_VISI",
        "odd one out: n3 has the driver 535.54.03, wh",
    ]


def test_gpus_that_are_one_card_are_both_named(rig, tmp_path):
    rig.set(n3={"mask": "0"})
    status, output, seen = run(rig.site, tmp_path, "--atf-every-node")

    assert (status, seen["wrong"]) == (1, ["n3:0", "n3:1"]), output
    assert "n3 GPU 1: it is the same card as GPU 0" in output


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

    # The other nodes are given back while n4 has not even begun.
    harness.wait_for(lambda: time.sleep(0.2) or ours("COMPLETED") == ["n1", "n3"], process)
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
