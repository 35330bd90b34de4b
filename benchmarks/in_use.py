"""What a run costs the users of a busy site: about five minutes.

The site has three partitions, preemption, a submit filter, limits and a sleeping node. One user's
jobs arrive all the time while another runs the nightly check again and again. Afterwards the MPS
checks and the nightly check must pass there. It needs root, to be those two users:

    docker/run --sandbox --root -- python benchmarks/in_use.py [JOBS]
"""

import itertools
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import ROOT, Targets

from atf import NodeShape, Sandbox, Shape

TESTER, USER = "tester", "nobody"
AWAKE = ["n2", "n3", "n4", "n5"]
FILTER = """
function slurm_job_submit(job, partitions, uid)
    local asked = (job.tres_per_node or "") .. (job.tres_per_job or "")
    if asked:find("gpu:%d") then
        slurm.log_user("name the type of GPU")
        return slurm.ERROR
    end
    if asked ~= "" and not job.partition then job.partition = "urgent" end
    return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end
"""
SITE = Shape(
    (NodeShape(1, ""), NodeShape(5, "gpu:a100:4,mps:400", cpus=8)),
    {
        "SelectTypeParameters": "CR_Core_Memory",
        "DefMemPerCPU": "500",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",
        "JobSubmitPlugins": "lua",
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "AccountingStorageEnforce": "limits,qos",
        "AccountingStorageTRES": "gres/gpu",
        "SuspendTime": "9999",
        "SuspendTimeout": "1",
    },
    {"SuspendProgram": "true", "ResumeProgram": 'echo "$1" >>"$0.woken"'},
    partitions=(
        "PartitionName=cpu Nodes=n1 Default=YES",
        "PartitionName=gpu Nodes=n[2-6]",
        "PartitionName=urgent Nodes=n[2-6] PriorityTier=9 PreemptMode=OFF",
    ),
    files={"job_submit.lua": FILTER},
    accounts=(
        "add account lab",
        f"add user {TESTER} account=lab GrpTRES=gres/gpu=8",
        f"add user {USER} account=lab",
    ),
)


def run_as(user, site, folder, *argv):
    become = ["setpriv", "--reuid", user, "--regid", "nogroup", "--clear-groups"]
    env = {**site.environment, "HOME": str(folder), "USER": user, "LOGNAME": user}
    return subprocess.run([*become, *argv], cwd=folder, env=env, capture_output=True, text=True)


def users_jobs(site, node, count):
    """One at a time, so that whatever a job waits for is ours. Yields seconds, or None."""
    chance = random.Random(node)
    for _ in range(count):
        time.sleep(chance.uniform(0, 3))
        options = [f"--gres=gpu:a100:{chance.randint(1, 4)}", "-w", node, "--time=1"]
        options += ["-p", chance.choice(["gpu", "gpu", "gpu", "urgent"])]
        sent = time.time()
        job = run_as(USER, site, "/", "srun", *options, "sh", "-c", "date +%s.%N; sleep 0.3")
        yield float(job.stdout) - sent if job.returncode == 0 else None


def nightly(site, folder, name):
    result = run_as(TESTER, site, folder, sys.executable, "-m", "atf", "nightly", name)
    if result.returncode:
        print(result.stdout, result.stderr)
    return result.returncode


def main(count=500):
    targets = Targets()
    with Sandbox(SITE) as site, tempfile.TemporaryDirectory() as folder:
        site.path.chmod(0o755)
        for file in site.path.glob("*.conf"):
            file.chmod(0o600 if file.name == "slurmdbd.conf" else 0o644)
        Path(folder).chmod(0o777)
        assert site.slurm.run(["scontrol", "update", "node=n6", "state=power_down"]).ok

        with ThreadPoolExecutor(len(AWAKE)) as pool:
            each = -(-count // len(AWAKE))
            streams = [pool.submit(list, users_jobs(site, node, each)) for node in AWAKE]
            # A folder each: in one, a node that is busy twice running would be news.
            nights = itertools.takewhile(lambda _: not streams[0].done(), itertools.count())
            statuses = [nightly(site, folder, f"busy-{night}") for night in nights]
        waits = [wait for stream in streams for wait in stream.result()]
        ours = site.slurm.query("squeue", "-h", "-t", "all", "-u", TESTER, "-o", "%N %T").split()
        pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        mps = run_as(TESTER, site, folder, *pytest, str(ROOT / "testsuite/test_mps.py"))
        print(*mps.stdout.splitlines()[-14 if mps.returncode == 0 else 0 :], sep="\n")
        statuses += [mps.returncode, *(nightly(site, folder, "quiet") for _ in "ab")]
        woken = len(list(site.path.glob("*.woken")))

    ran = sorted(wait for wait in waits if wait is not None)
    print(f"{len(waits)} jobs of the user; the median wait was {ran[len(ran) // 2]:.2f} s")
    print(f"{ours.count('COMPLETED')} jobs of ours ran, {ours.count('PREEMPTED')} were preempted")
    targets.at_most("the longest wait of a user's job", ran[-1], 2, "s")
    faults = {
        "users' jobs that were preempted": len(waits) - len(ran),
        "nodes that were woken": woken,
        f"runs that did not pass, of {len(statuses)}": sum(map(bool, statuses)),
    }
    for what, number in faults.items():
        print(f"{what:58}{number:8}")
    return targets.missed or any(faults.values())


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
