"""The command lines of operations, which repeat.sh has too, and how their answers are read."""

from __future__ import annotations

import re

from atf.errors import CouldNotCheck
from atf.explore.operations import Operation, Verb
from atf.jobs.gate import GPU_VARIABLES
from atf.slurm.answers import is_unreachable
from atf.slurm.records import JobRecord

_GRANT = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", re.MULTILINE)
_JOB_ID = re.compile(r"(?:^|Granted job allocation )(\d+)$", re.MULTILINE)
_TURNED_DOWN = re.compile(
    r"(?:allocate resources|allocate failed|submission failed|create step for job \d+): (.+)"
)
_REPORTED = ("SLURMD_NODENAME", "SLURM_STEP_ID", *GPU_VARIABLES)
_LINE = " \\\n    ".join(f"${{{name}+{name}=${name}}}" for name in _REPORTED)

# In seconds. A node takes a launch in the second of a requeue for one of the run before.
REQUEUE_PAUSE = 1
TASK_FILE = "task.sh"
TASK = f"""\
#!/bin/sh
# Adds its variables to NAME.told, then stays until a line comes through the pipe NAME.hold.
exec 3<>"$1.hold"
echo {_LINE} >>"$1.told"
read -r line <&3
"""


def launch(operation: Operation, job_id: str = "") -> list[str]:
    """What starts a job or a step. It is run in a folder that has TASK_FILE."""
    asked = operation.request.argv
    if operation.verb is Verb.ALLOCATE:
        return ["salloc", "--no-shell", "--immediate", *asked]
    if operation.verb is Verb.SUBMIT:
        batch = ["--parsable", "--requeue", "--output=/dev/null"]
        return ["sbatch", *batch, *asked, TASK_FILE, operation.name]
    return ["srun", f"--jobid={job_id}", *asked, f"./{TASK_FILE}", operation.name]


def requeue(job_id: str) -> list[str]:
    """For scontrol: back to the queue; then, once its devices are back, to start without delay."""
    return [f"requeuehold {job_id}", f"update JobId={job_id} StartTime=now", f"release {job_id}"]


def job_id(answer: str) -> str | None:
    found = _JOB_ID.search(answer)
    return found[1] if found else None


def refusal(complaint: str) -> str:
    """Why Slurm turned a request down. Any other failure says nothing about scheduling."""
    reason = _TURNED_DOWN.search(complaint)
    if not reason or is_unreachable(complaint):
        raise CouldNotCheck(f"a launch failed: {complaint.strip() or 'it gave no reason'}")
    return reason[1].strip()


def given(record: JobRecord) -> str:
    return " ".join(f"{nodes} GRES={gres}" for nodes, gres in _GRANT.findall(record.text))
