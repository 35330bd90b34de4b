"""The command lines of operations, which repeat.sh has too, and how their answers are read."""

from __future__ import annotations

import re
import shlex
import time
from collections.abc import Sequence

from atf.errors import CouldNotCheck
from atf.explore.operations import Operation, Verb, Way
from atf.jobs.gate import GPU_VARIABLES
from atf.slurm import answers
from atf.slurm.options import as_words
from atf.slurm.records import JobRecord

_GRANT = re.compile(r"^\s+Nodes=(\S+) (CPU_IDs=.* GRES=\S*)", re.MULTILINE)
_JOB_ID = re.compile(r"(?:^(?=\d+$)|Granted job allocation |step for job )(\d+)", re.MULTILINE)
_FORECAST = re.compile(r"to start at (\d+) .* on nodes (\S+)")
_REPORTED = ("SLURMD_NODENAME", "SLURM_STEP_ID", "SLURM_CPUS_ON_NODE", *GPU_VARIABLES)
_LINE = " \\\n    ".join(f"${{{name}+{name}=${name}}}" for name in _REPORTED)

# In seconds. A node takes a launch in the second of a requeue for one of the run before.
REQUEUE_PAUSE = 1
# A node takes two seconds to stop tasks. Orders that pile up meanwhile are obeyed in any order.
SUSPEND_PAUSE = 2.2
# In minutes. Time limits are multiples of it, so the seconds that a scenario takes do not count.
TIME_STEP = 20
RACERS = 3
# In seconds: how long a job that is due may take to start, and backfill to look at one that waits.
# Slurm preempts for one job only once in KillWait and MessageTimeout, which are 12 s together.
START_WAIT, PLAN_WAIT = 25, 3
URGENT, RESERVATION = "urgent", "mine"
TASK_FILE, RUN_FILE, RECORD_FILE = "task.sh", "run.sh", "record"
_PREFIXES = {"salloc": "SALLOC", "sbatch": "SBATCH", "srun": "SLURM"}
# The options that each of the three also takes from its environment.
_VARIABLES = (
    "cpus-per-gpu", "gpu-bind", "gpu-freq", "gpus", "gpus-per-node", "gpus-per-task", "gres",
    "gres-flags", "mem-per-gpu", "tres-bind", "tres-per-task",
)  # fmt: skip
SCRIPTS = {
    TASK_FILE: f"""\
#!/bin/sh
# Adds its variables to NAME.told, then stays until a line comes through the pipe NAME.hold.
exec 3<>"$1.hold"
echo {_LINE} >>"$1.told"
read -r line <&3
""",
    RUN_FILE: f"""\
#!/bin/sh
# Keeps its job's record, which loses the GPUs once the job ends. Then it runs the command in its
# arguments, or else prints its variables.
[ "${{SLURM_PROCID:-0}}" != 0 ] || [ -s {RECORD_FILE} ] ||
    scontrol --details show job "$SLURM_JOB_ID" >{RECORD_FILE}
[ $# = 0 ] || exec "$@"
echo {_LINE}
""",
}


def launch(operation: Operation, job_id: str = "") -> list[str]:
    """What starts a job or a step. It is run in a folder that has the SCRIPTS."""
    if operation.way is Way.OPTION:
        return _with_options(operation, job_id)
    command = _with_options(operation, job_id)[0]
    names = (*_VARIABLES, *["ntasks-per-gpu"] * (command == "srun"))
    options = operation.request.options
    moved = {name: value for name, value in options.items() if name in names}
    rest = {name: value for name, value in options.items() if name not in names}
    argv = _with_options(operation.asking(rest), job_id)
    if operation.way is Way.VARIABLE:
        spelt = {name.upper().replace("-", "_"): value for name, value in moved.items()}
        return ["env", *(f"{_PREFIXES[command]}_{k}={v}" for k, v in spelt.items()), *argv]
    directives = (f"#SBATCH {word}" for word in as_words(moved))
    script = shlex.join(["#!/bin/sh", *directives, f"exec ./{TASK_FILE} {operation.name}"])
    return ["sh", "-c", f"printf '%s\\n' {script} | {shlex.join(argv[:-2])}"]


def _with_options(operation: Operation, job_id: str) -> list[str]:
    asked = operation.request.argv
    if operation.verb in (Verb.ALLOCATE, Verb.RACE):
        return ["salloc", "--no-shell", "--immediate", *asked]
    if operation.verb is Verb.FORECAST:
        return ["env", "SLURM_TIME_FORMAT=%s", "srun", "--test-only", *asked, "true"]
    if operation.verb is Verb.RUN:
        job = ["--immediate", *asked, f"./{RUN_FILE}"]
        if operation.step is None:
            return ["srun", *job]
        return ["salloc", *job, "srun", "--immediate", *operation.step.argv, f"./{RUN_FILE}"]
    if operation.verb is Verb.UPDATE:  # held, with one of each GRES
        asked = [
            "--hold",
            *(
                re.sub(r"(?<=:)\d+(?=,|$)", "1", word) if word.startswith("--gres=") else word
                for word in asked
            ),
        ]
    if operation.verb is Verb.PREEMPT:
        asked = [f"--partition={URGENT}", *asked]
    if operation.verb in (Verb.SUBMIT, Verb.UPDATE, Verb.PREEMPT):
        batch = ["--parsable", "--requeue", "--output=/dev/null"]
        return ["sbatch", *batch, *asked, TASK_FILE, operation.name]
    return ["srun", f"--jobid={job_id}", *asked, f"./{TASK_FILE}", operation.name]


def as_typed(run: Operation) -> str:
    """A run's command line, less its program and what only the explorer needs."""
    return shlex.join(word for word in launch(run) if word not in ("--immediate", f"./{RUN_FILE}"))


def requeue(job_id: str) -> list[str]:
    """For scontrol: back to the queue; then, once its devices are back, to start without delay."""
    return [f"requeuehold {job_id}", f"update JobId={job_id} StartTime=now", f"release {job_id}"]


def update(operation: Operation, job_id: str) -> list[str]:
    """For scontrol: gives a held job the GRES that it is to have, and lets it start."""
    gres = operation.request.options.get("gres")
    return [*[f"update JobId={job_id} Gres={gres}"] * bool(gres), f"release {job_id}"]


def shrink(job_id: str, kept: Sequence[str]) -> list[str]:
    """It leaves two scripts in its working folder."""
    return ["scontrol", "update", f"JobId={job_id}", f"NodeList={','.join(kept)}"]


def rivals(operation: Operation) -> tuple[Operation, Operation]:
    """The two jobs of a queue, or the one outside a reservation and the one inside it."""
    name, request = operation.name, operation.request
    if operation.verb is Verb.QUEUE:
        verb, second = Verb.SUBMIT, request
    else:
        verb, second = Verb.ALLOCATE, request.with_defaults({"reservation": RESERVATION})
    return Operation(verb, f"{name}1", request), Operation(verb, f"{name}2", second)


def reserve(nodes: Sequence[str], user: str) -> str:
    """For scontrol: sets nodes aside from now on. The jobs that are on them stay."""
    return (
        f"create reservation ReservationName={RESERVATION} Nodes={','.join(nodes)} Users={user} "
        "StartTime=now Duration=60 Flags=IGNORE_JOBS"
    )


def resume(node: str) -> str:
    return f"update NodeName={node} State=RESUME"


def job_id(answer: str) -> str | None:
    found = _JOB_ID.search(answer)
    return found[1] if found else None


def forecast(answer: str) -> tuple[str, int] | None:
    """The nodes that `--test-only` names, and the minutes until then."""
    if not (found := _FORECAST.search(answer)):
        return None
    return found[2], round((int(found[1]) - time.time()) / 60 / TIME_STEP) * TIME_STEP


def refusal(complaint: str) -> str:
    """Why Slurm turned a request down. Any other failure says nothing about scheduling."""
    if not (answer := answers.read(complaint)).is_about_room:
        raise CouldNotCheck(f"a launch failed: {complaint.strip() or 'it gave no reason'}")
    return answer.reason


def given(record: JobRecord) -> str:
    return " ".join(f"{nodes} {grant}" for nodes, grant in _GRANT.findall(record.text))
