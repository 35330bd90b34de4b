"""The command lines of operations, shared by the search and the script that repeats a finding."""

from __future__ import annotations

from atf.explore.operations import Operation, Verb
from atf.jobs.gate import GPU_VARIABLES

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
