"""`atf why` names the cause of a wait on real Slurm, and who holds what is lacking."""

import os
from dataclasses import replace

import pytest
from click.testing import CliRunner

from atf import NodeShape, Sandbox, Shape
from atf.cli import main
from atf.cluster.polling import happens, ticks
from atf.slurm import queries

NODE = NodeShape(1, "gpu:a:2,mps:200", cpus=4, memory=4000)
SETTINGS = {"SelectTypeParameters": "CR_Core_Memory", "DefMemPerCPU": "100"}
PLAIN = Shape((NODE,), SETTINGS)
LINES = ("Name=gpu File={dev}/gpu0 Cores=0-1", "Name=gpu File={dev}/gpu1 Cores=0-1")
BOUND = Shape((replace(NODE, gres="gpu:2", sockets=2, gres_conf=LINES),), SETTINGS)
ELSEWHERE = Shape((NODE, replace(NODE, gres="gpu:b:4")), SETTINGS)
TWO = Shape((replace(NODE, count=2),), SETTINGS)
LICENSED = Shape((NODE,), {**SETTINGS, "Licenses": "solver:2"})
CAPPED = replace(PLAIN, partitions=["PartitionName=main Nodes=ALL Default=YES MaxCPUsPerNode=2"])
LIMITED = Shape(
    (replace(NODE, gres="gpu:4"),),
    {
        **SETTINGS,
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "AccountingStorageEnforce": "limits,qos",
        "AccountingStorageTRES": "gres/gpu",
    },
    partitions=["PartitionName=main Nodes=ALL Default=YES TRESBillingWeights=GRES/gpu=10"],
    accounts=[
        "add qos short MaxTRESPerUser=gres/gpu=1 MaxWall=60",
        "add account dept GrpTRES=billing=25",
        "add account lab,shop parent=dept",
        "add user {user} account=lab,shop DefaultAccount=lab qos=normal,short",
    ],
)
HOLD = "salloc --no-shell --immediate"
RESERVE = "scontrol create reservation=fix nodes=ALL users=root duration=60"
OWN = "scontrol create reservation=own users=$(id -un) start=now duration=60"
MOVE = "scontrol update partition=main nodes=n1; scontrol release 1"

CASES = {
    "gpus": (PLAIN, f"{HOLD} --gres=gpu:2", "--gpus=1", "n1: has 0 free GPUs", "holds GPU 0,1"),
    "cpus": (PLAIN, f"{HOLD} -c4", "--gres=gpu:1", "2 idle GPUs, but 0 free CPUs", "holds 4 CPUs"),
    "exclusive": (PLAIN, HOLD, "--exclusive --gres=gpu:1", "3 free CPUs, and the job needs 4"),
    "memory": (PLAIN, f"{HOLD} --mem=3950", "--gres=gpu:1", "but 50 MB of free memory", "3950 MB"),
    "mps": (PLAIN, f"{HOLD} --gres=mps:70", "--gres=mps:50", "only one GPU of a node", "70 mps"),
    "shares": (PLAIN, "true", "--gres=mps:150", "has 100 mps on one GPU, and the job needs 150"),
    "socket": (
        BOUND,
        f"{HOLD} -c2 --gres=gpu:1 --gres-flags=enforce-binding",
        "--gres=gpu:1 --gres-flags=enforce-binding",
        "wrong socket",
        "job 1 of",
    ),
    "type": (ELSEWHERE, "true", f"-H --gres=gpu:b:1; {MOVE}", "has 0 b GPUs"),
    "count": (ELSEWHERE, "true", f"-H --gres=gpu:3; {MOVE}", "has 2 GPUs, and"),
    "reservation": (PLAIN, f"{RESERVE} start=now", "--gres=gpu:1", "is in reservation fix until"),
    "maintenance": (PLAIN, f"{RESERVE} start=now+3600", "-t120", "reaches into reservation fix"),
    "drained": (PLAIN, "scontrol update node=n1 state=drain reason=fan", "--gres=gpu:1", "(fan"),
    "held": (PLAIN, "true", "--hold", "JobHeldUser", "scontrol release 1"),
    "licence": (LICENSED, f"{HOLD} -L solver:2", "-L solver", "solver: 0 of 2 are free", "holds 2"),
    "partition-cpus": (CAPPED, f"{HOLD} -c2", "--gres=gpu:1", "MaxCPUsPerNode=2", "holds 2 CPUs"),
    "magnetic": (PLAIN, f"{RESERVE} start=now flags=magnetic", "-t5", "is in reservation fix"),
    "flex": (
        TWO,
        f"{HOLD} -w n2 -c4; {OWN} nodes=n1 flags=flex; {HOLD} --reservation=own -w n1 -c4",
        "-t5 --reservation=own",
        "n[1-2]: has 2 idle GPUs, but 0 free CPUs",
    ),
}  # fmt: skip


def why(sandbox, monkeypatch, job):
    monkeypatch.setattr(os, "environ", sandbox.environment)
    return CliRunner().invoke(main, ["why", job])


def shell(sandbox, script):
    result = sandbox.slurm.run(["sh", "-ec", script])
    assert result.ok, result
    return result.stdout.strip()


def submit(sandbox, options, body="sleep 99"):
    return shell(sandbox, f"sbatch --parsable -o /dev/null --wrap='{body}' {options}")


def until(sandbox, job, holds):
    for _ in ticks(30, first=0.1, longest=0.2):
        if holds(record := queries.jobs(sandbox.slurm, job)[0]):
            return
    pytest.fail(record.text)


def has_a_reason(record):
    return record.reason != "None"


def assert_says(answer, *words):
    assert [each for each in words if each not in answer.output] == [], answer.output
    assert answer.exit_code == 0


@pytest.mark.parametrize("case", CASES)
def test_cause_is_named(case, monkeypatch):
    shape, before, request, *words = CASES[case]
    with Sandbox(shape) as sandbox:
        shell(sandbox, before)
        until(sandbox, job := submit(sandbox, request), has_a_reason)
        assert_says(why(sandbox, monkeypatch, job), *words)


def test_the_job_that_backfill_keeps_room_for_is_named(monkeypatch):
    with Sandbox(PLAIN) as sandbox:
        shell(sandbox, f"{HOLD} -t30 --gres=gpu:1")
        large, small = submit(sandbox, "-t30 --gres=gpu:2"), submit(sandbox, "-t60 --gres=gpu:1")
        until(sandbox, large, lambda record: "SchedNodeList" in record.fields)
        until(sandbox, small, has_a_reason)
        answer = why(sandbox, monkeypatch, small)
    assert_says(answer, f"backfill keeps it for job {large} of", "time limit below 29 minutes")


def test_with_accounting_it_names_limits_and_forgotten_jobs(monkeypatch):
    with Sandbox(LIMITED) as sandbox:
        shell(sandbox, f"{HOLD} -t5 -q short --gpus=1; {HOLD} -t5 -A shop --gpus=1")
        cases = {
            "-t5 --gpus=1": ("GrpTRES billing=25 of account dept: 20 in use", "job 2 of"),
            "-t5 --gpus=1 -q short": ("MaxTRESPerUser gres/gpu=1 of QOS short", "job 1 of"),
            "-t90 -q short": ("MaxWallPerJob 60 minutes of QOS short", "will not help"),
        }
        jobs = {submit(sandbox, options): words for options, words in cases.items()}
        for job, words in jobs.items():
            until(sandbox, job, has_a_reason)
            assert_says(why(sandbox, monkeypatch, job), *words)

        shell(sandbox, f"scancel {' '.join(jobs)}; scontrol update node=n1 state=down reason=psu")
        happens(lambda: "psu" in shell(sandbox, "sacctmgr -nP show event format=reason"), 30)
        happens(lambda: "NODE_FAIL" in shell(sandbox, "sacct -nP -j2 -o state"), 30)
        sandbox.control.restart_all(clean=True)
        assert_says(why(sandbox, monkeypatch, "2"), "ended as NODE_FAIL", "n1: the node", "(psu)")


def test_bad_ends_are_named_from_the_controller_alone(monkeypatch):
    shape = Shape(
        (replace(NODE, count=3),),
        {**SETTINGS, "PreemptType": "preempt/partition_prio", "PreemptMode": "CANCEL"},
        scripts={"Prolog": '[ "$SLURMD_NODENAME" = n1 ]'},
        partitions=[
            "PartitionName=main Nodes=ALL Default=YES",
            "PartitionName=urgent Nodes=ALL PriorityTier=9",
        ],
    )
    with Sandbox(shape) as sandbox:
        cases = {
            submit(sandbox, "-w n1", "nonesuch"): ("exited with 127", "cannot find"),
            submit(sandbox, "-w n2 --no-requeue"): ("n2: the Prolog failed",),
            submit(sandbox, "-w n3"): ("n3: in its last run, the Prolog failed",),
            (victim := submit(sandbox, "-w n1 --gpus=2")): ("preempted it", "partition urgent"),
        }
        until(sandbox, victim, lambda record: record.state == "RUNNING")
        until(sandbox, submit(sandbox, "-p urgent -w n1 --gpus=2"), lambda it: it.nodes)
        for job, words in cases.items():
            until(sandbox, job, lambda record: record.state not in ("RUNNING", "COMPLETING"))
            assert_says(why(sandbox, monkeypatch, job), *words)


def test_it_says_when_there_is_nothing_to_tell(monkeypatch):
    unhurried = {"SchedulerType": "sched/builtin", "SchedulerParameters": "sched_interval=-1"}
    with Sandbox(Shape(settings=unhurried)) as sandbox:
        assert sandbox.slurm.run(["sbatch", "--output=/dev/null", "--wrap=true"]).ok
        unknown, missing, nonsense = (why(sandbox, monkeypatch, job) for job in ("1", "9", "1,2"))

    assert (unknown.exit_code, "cannot tell" in unknown.output) == (1, True), unknown.output
    assert (missing.exit_code, "knows no job 9" in missing.output) == (2, True)
    assert (nonsense.exit_code, "not a job's id" in nonsense.output) == (2, True)
