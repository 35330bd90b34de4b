"""On a cluster in use, a run harms nobody, takes what is free, and says what it left out."""

import re

import pytest

from atf import NodeShape, Sandbox, Shape
from atf.slurm.commands import user_name
from tests import harness
from tests.harness import ATF, ATTACH
from tests.sites.matrix import ACCOUNTING, SOUND, filtered

BY_PARTITION = {**SOUND, "PreemptType": "preempt/partition_prio", "PreemptMode": "CANCEL"}
TIERS = ("PartitionName=high Nodes=ALL Default=YES PriorityTier=9", "PartitionName=low Nodes=ALL")
GPUS = (NodeShape(2, "gpu:2"),)
ONE_CHECK = ("test_site.py", "-k", "plain_job_starts")
POLICY = 'version = 1\n[[policy]]\nrequest = "--gres=gpu:2"\ngpus = 2\nmemory = 500\n'


def check(site, folder, *arguments, env=None):
    return harness.run([*ATF, "test", *ATTACH, *arguments], folder, env or site.environment)


def occupy(site, *options):
    result = site.slurm.run(["salloc", "--no-shell", "--immediate", "-J", "user", *options])
    assert result.ok, result


def scontrol(site, words):
    assert site.slurm.run(["scontrol", *words.split()]).ok


def jobs(site, layout, name="atf-"):
    """Of all jobs so far that have been given a node."""
    rows = site.slurm.query("squeue", "-h", "-t", "all", "-o", f"%j|%N|{layout}").splitlines()
    fields = (row.split("|") for row in rows)
    return [told for job, node, told in fields if node and job.startswith(name)]


def test_jobs_keep_to_the_partition_that_preempts_nobody(tmp_path):
    (tmp_path / "site.toml").write_text(POLICY)
    with Sandbox(Shape(GPUS, BY_PARTITION, partitions=TIERS)) as site:
        occupy(site, "-plow", "-wn1", "--gres=gpu:2")
        occupy(site, "-plow", "-wn2", "--gres=gpu:1")

        dry = check(site, tmp_path, "--atf-free-gpus", "--atf-dry-run")
        assert jobs(site, "%P") == []
        smoke = check(site, tmp_path, "-m", "smoke", "--atf-expect=site.toml")
        named = check(site, tmp_path, *ONE_CHECK, "--atf-partition=high")
        assert (set(jobs(site, "%P")), jobs(site, "%T", "user")) == ({"low"}, ["RUNNING"] * 2)

        allowed = check(site, tmp_path, *ONE_CHECK, "--atf-may-preempt")
        assert "high" in jobs(site, "%P")

    assert (dry[0], smoke[0], named[0], allowed[0]) == (0, 0, 1, 0), (dry, smoke, named, allowed)
    assert re.search(r"on each of n2: sbatch --gres=gpu:1 .*--partition=low", dry[1]), dry[1]
    assert "at once: 1 GPU on 1 node" in dry[1]
    assert "n1 has other people's jobs" in dry[1] or "n[1-2] has other people's jobs" in dry[1]
    assert "judged by a held job's record" in smoke[1]
    assert all(words in named[1] for words in ("--atf-reservation", "--atf-may-preempt")), named[1]


def test_where_jobs_are_held_a_share_is_still_tried_on_each_free_gpu(tmp_path):
    fault = '[ "$SLURM_JOB_GPUS:$CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" != 2:50 ] || echo '
    scripts = {"TaskProlog": fault + "export CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=5"}
    shape = Shape((NodeShape(1, "gpu:3,mps:300"),), BY_PARTITION, scripts, partitions=TIERS)
    with Sandbox(shape) as site:
        status, output = check(site, tmp_path, "test_every_node.py", "--atf-free-gpus")

    assert (status, "n1 GPU 2: its job sees GPU 2 at 5 percent" in output) == (1, True), output


def test_reservation_allows_a_preempting_partition_only_where_nobody_else_runs(tmp_path):
    options = (*ONE_CHECK, "--atf-partition=high", "--atf-reservation=r")
    with Sandbox(Shape(GPUS, BY_PARTITION, partitions=TIERS)) as site:
        occupy(site, "-plow", "-wn1", "--gres=gpu:2")
        create = "create reservation=r nodes=ALL start=now duration=60 flags=ignore_jobs"
        scontrol(site, f"{create} users={user_name()}")

        empty = check(site, tmp_path, *options, "--atf-nodes=n2")
        in_use = check(site, tmp_path, *options, "--atf-nodes=n1")
        assert jobs(site, "%T", "user") == ["RUNNING"]

    assert (empty[0], in_use[0]) == (0, 1), (empty, in_use)
    assert "job 1 runs on its reserved nodes" in in_use[1]


@pytest.mark.parametrize("hook", ["submit", "modify", "big jobs"])
def test_job_that_a_filter_moves_to_where_it_preempts_never_starts(tmp_path, hook):
    lua = filtered("")["files"]["job_submit.lua"]
    is_big = "(job.tres_per_node or ''):find(':2')"
    lua = {
        "submit": lua.replace("uid)\n", "uid)\nMOVE"),
        "modify": lua.replace("record, parts, uid)", "record, parts, uid) MOVE"),
        "big jobs": lua.replace("uid)\n", f"uid)\nif {is_big} then MOVE end"),
    }[hook].replace("MOVE", " if job.name ~= 'user' then job.partition = 'high' end ")
    settings = {**BY_PARTITION, "JobSubmitPlugins": "lua"}
    with Sandbox(Shape(GPUS, settings, partitions=TIERS, files={"job_submit.lua": lua})) as site:
        occupy(site, "-plow", "-N2", "--gres=gpu:1")

        status, output = check(site, tmp_path, "test_every_node.py", "--atf-every-node")
        if hook != "big jobs":
            assert check(site, tmp_path, "-m", "smoke", "--atf-dry-run")[0] == 1

        assert (jobs(site, "%T", "user"), "high" in jobs(site, "%P")) == (["RUNNING"], False)
    assert (status, "--atf-may-preempt" in output) == (1, True), output


def test_qos_that_preempts_is_avoided_and_the_limits_of_the_other_are_kept(tmp_path):
    settings = {**ACCOUNTING, "PreemptType": "preempt/qos", "PreemptMode": "CANCEL"}
    accounts = [
        "add qos spot",
        "add qos small MaxTRESPerUser=gres/gpu=3 MinTRESPerJob=gres/gpu=1,cpu=2,mem=600M",
        "add qos urgent Preempt=spot",
        "add account lab",
        "add user {user} account=lab qos=small,urgent defaultqos=urgent",
    ]
    policies = [("urgent", 3), ("small", 3), ("small", 4)]
    text = "".join(f'[[policy]]\nrequest = "-q {q} -G1"\nmax_gpus = {n}\n' for q, n in policies)
    (tmp_path / "site.toml").write_text(f"version = 1\n{text}")
    with Sandbox(Shape((NodeShape(2, "gpu:4", cpus=8),), settings, accounts=accounts)) as site:
        status, output = check(site, tmp_path, "-m", "smoke", "--atf-every-node")
        assert set(jobs(site, "%q")) == {"small"}
        stated = check(site, tmp_path, "test_expected.py", "--atf-expect=site.toml")

        conf = site.path / "slurm.conf"
        conf.write_text(conf.read_text().replace("AccountingStorageTRES=gres/gpu", ""))
        site.control.restart_controller()
        lost = check(site, tmp_path, "test_routing.py")

    assert status == 0, output
    assert "QOS urgent preempts jobs of spot" in output
    assert re.search(r"6 right.* 2 out of reach", output), output
    assert "Slurm gives the lowest free ones" in output
    assert "has no limit on GPUs, and should be held to 3" in stated[1]
    assert "may have only 3 GPUs, by MaxTRESPerUser" in stated[1]
    assert re.search(r"\b1 right, 2 wrong", stated[1]), stated[1]
    assert (lost[0], "AccountingStorageTRES lacks gres/gpu" in lost[1]) == (1, True), lost[1]


def test_claimed_and_sleeping_nodes_are_left_alone(tmp_path):
    nodes = (NodeShape(4, "gpu:2"), NodeShape(2, "gpu:3"))
    saving = {"SuspendTime": "9999", "SuspendTimeout": "1", "ResumeTimeout": "600"}
    scripts = {"SuspendProgram": "true", "ResumeProgram": 'echo "$1" >>"$0.woken"'}
    with Sandbox(Shape(nodes, {**SOUND, **saving}, scripts)) as site:
        occupy(site, "-wn1", "--gres=gpu:1")
        site.slurm.run(["sbatch", "-Juser", "-wn1", "--gres=gpu:2", "-o/dev/null", "--wrap=true"])
        site.slurm.run(["sbatch", "-Juser", "--hold", "--gres=gpu:2", "--wrap=true"], cwd=tmp_path)
        scontrol(site, "update node=n[3-6] state=power_down")

        status, output = check(site, tmp_path, "--atf-free-gpus", "--atf-nodes=n[1-2]")
        assert jobs(site, "%N") == ["n2"] * len(jobs(site, "%N")) != []
        whole = check(site, tmp_path, "--atf-free-gpus", "--atf-dry-run")[1]
        named = check(site, tmp_path, "--atf-free-gpus", "--atf-dry-run", "--atf-nodes=n[2-4]")[1]

    assert (status, "n1 is awaited by a job" in output) == (0, True), output
    assert re.findall(r"on each of (\S+):", whole) in (["n2", "n5"], ["n2", "n6"]), whole
    assert re.search(r"n\[3-(4,6|5)\] is powered down", whole), whole
    assert re.findall(r"on each of (\S+):", named) == ["n[2-4]"], named


@pytest.mark.parametrize("arguments", [ONE_CHECK, ("test_every_node.py", "--atf-free-gpus")])
def test_node_that_cannot_see_the_work_folder_is_wrong_and_ends_nothing(tmp_path, arguments):
    each = 'for a; do shift; set -- "$@" "$(echo "$a" | sed "$to")"; done'
    blind = f'case "$*" in *nodelist=n2*) {each}; esac'
    wrappers = {
        "srun": f"to=s,atf-work,unseen,; {blind}",
        "sbatch": f"to='s,^--output=.*,--output=/unseen/log,'; {blind}",
    }
    with Sandbox(Shape(GPUS, SOUND)) as site:
        env = harness.write_wrappers(tmp_path / "bin", wrappers, site.environment)
        status, output = check(site, tmp_path, *arguments, env=env)

    assert (status, "n2 cannot use the work folder" in output) == (1, True), output
    assert re.search(r"FAILED.* [1-9]\d* right", output), output
    assert "could not" not in output.splitlines()[-1]


def test_own_test_of_a_limit_does_not_pass_when_the_limit_is_wrong(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "def test_two_at_once(cluster, node):\n"
        "    jobs = [cluster.sbatch(gres='gpu:1', node=node).started() for _ in 'ab']\n"
        "def test_one(cluster, node):\n"
        "    cluster.sbatch(gres='gpu:1', node=node).started()\n"
    )
    accounts = [
        "modify qos normal set MaxTRESPerUser=gres/gpu=1",
        "add account lab",
        "add user {user} account=lab",
    ]
    with Sandbox(Shape(GPUS, ACCOUNTING, accounts=accounts)) as site:
        status, output = check(site, tmp_path, "test_it.py")

    assert (status, "MaxTRESPerUser=gres/gpu=1" in output) == (1, True), output
