"""What only an ordinary user meets: a sandbox's owner sees all partitions and all jobs."""

from tests.containers.engine import HOLD, eventually

SECRETIVE = """
sed -i 's/Default=YES/Hidden=YES/' /etc/slurm/slurm.conf
echo PrivateData=jobs >>/etc/slurm/slurm.conf
"""
THEIRS = "salloc --no-shell -p gpu -w gpu-node-2 --gres=gpu:1 && scontrol suspend 1"


def test_hidden_partition_with_a_gpu_that_an_unseen_job_holds(start_run):
    cluster = start_run(*HOLD).held()
    for host in ("controller", "gpu-node-1", "gpu-node-2", "submit"):
        cluster.on(host, "sh", "-c", SECRETIVE, user="root")
    cluster.on("controller", "scontrol", "reconfigure", user="root")
    states = ("sinfo", "--all", "-hNo", "%t")
    eventually(lambda: cluster.on("submit", *states).split() == ["idle"] * 2, "the nodes", pause=1)
    cluster.on("submit", "sh", "-c", THEIRS, user="root")
    assert cluster.on("submit", "sh", "-c", "squeue -h --all; sinfo -h") == ""

    checks = ("atf", "test", "test_site.py", "-k", "plain_job or two_node", "--atf-workdir=/work")
    output = cluster.on("submit", *checks)

    assert "PASSED: 4 right" in output
    assert "the jobs went to partition gpu" in output
