"""`atf why` names the cause of a wait on real Slurm, and who holds what is lacking."""

import os
from dataclasses import replace

import pytest
from click.testing import CliRunner

from atf import NodeShape, Sandbox, Shape
from atf.cli import main
from atf.cluster.polling import ticks
from atf.slurm import queries

NODE = NodeShape(1, "gpu:a:2,mps:200", cpus=4, memory=4000)
SETTINGS = {"SelectTypeParameters": "CR_Core_Memory", "DefMemPerCPU": "100"}
PLAIN = Shape((NODE,), SETTINGS)
LINES = ("Name=gpu File={dev}/gpu0 Cores=0-1", "Name=gpu File={dev}/gpu1 Cores=0-1")
BOUND = Shape((replace(NODE, gres="gpu:2", sockets=2, gres_conf=LINES),), SETTINGS)
ELSEWHERE = Shape((NODE, replace(NODE, gres="gpu:b:4")), SETTINGS)
LIMITED = Shape(
    (NODE,),
    {
        **SETTINGS,
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "AccountingStorageEnforce": "limits",
    },
    accounts=["add account lab", "add user {user} account=lab MaxJobs=1"],
)
HOLD = "salloc --no-shell --immediate"
RESERVE = "scontrol create reservation=fix nodes=ALL users=root duration=60"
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
    "maintenance": (PLAIN, f"{RESERVE} start=now+3600", "-t120 --gres=gpu:1", "reaches into fix"),
    "drained": (PLAIN, "scontrol update node=n1 state=drain reason=fan", "--gres=gpu:1", "(fan"),
    "limit": (LIMITED, HOLD, "--gres=gpu:1", "a limit", "AssocMaxJobsLimit; account lab"),
    "held": (PLAIN, "true", "--hold", "JobHeldUser"),
}  # fmt: skip


def why(sandbox, monkeypatch, job):
    monkeypatch.setattr(os, "environ", sandbox.environment)
    return CliRunner().invoke(main, ["why", job])


@pytest.mark.parametrize("case", CASES)
def test_cause_is_named(case, monkeypatch):
    shape, before, request, *words = CASES[case]
    with Sandbox(shape) as sandbox:
        script = f"set -e; {before}; sbatch -o /dev/null --wrap='sleep 99' {request}"
        assert (result := sandbox.slurm.run(["sh", "-c", script])).ok, result
        for _ in ticks(30, first=0.2, longest=0.2):
            (job,) = queries.queue(sandbox.slurm, "--states=PENDING")
            if job.reason != "None":
                break

        answer = why(sandbox, monkeypatch, job.id)

    assert [each for each in words if each not in answer.output] == [], answer.output
    assert answer.exit_code == 0


def test_it_says_when_there_is_nothing_to_tell(monkeypatch):
    unhurried = {"SchedulerType": "sched/builtin", "SchedulerParameters": "sched_interval=-1"}
    with Sandbox(Shape(settings=unhurried)) as sandbox:
        assert sandbox.slurm.run(["sbatch", "--output=/dev/null", "--wrap=true"]).ok
        unknown, missing, nonsense = (why(sandbox, monkeypatch, job) for job in ("1", "9", "1,2"))

    assert (unknown.exit_code, "cannot tell" in unknown.output) == (1, True), unknown.output
    assert (missing.exit_code, "knows no job 9" in missing.output) == (2, True)
    assert (nonsense.exit_code, "not a job's id" in nonsense.output) == (2, True)
