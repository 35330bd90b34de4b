"""A shell script and two configuration files that repeat a timeline without atf."""

from __future__ import annotations

import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from atf.conf import topology
from atf.explore import commands
from atf.explore.events import Event
from atf.explore.operations import CONTESTS, RESTARTS, Operation, Verb
from atf.rules import queue
from atf.rules.violation import About, Rule
from atf.sandbox.provider import Sandbox
from atf.slurm import hostlist
from atf.slurm.environment import DEVICE_VARIABLES, SCRUBBED_NAMES


def configuration(sandbox: Sandbox) -> dict[str, str]:
    """slurm.conf and gres.conf, with placeholders for what belongs to one machine and one run."""
    files = {}
    for name in ("slurm.conf", "gres.conf", *{topology.FILE} & {*sandbox.shape.files}):
        text = (sandbox.path / name).read_text().replace(str(sandbox.path), "@DIR@")
        text = re.sub(r"^(Slurmd?User)=.*", r"\1=@USER@", text, flags=re.MULTILINE)
        text = re.sub(r"^(PluginDir|CommunicationParameters)=.*\n", "", text, flags=re.MULTILINE)
        text = re.sub(r"^NodeName=.* State=FUTURE\n", "", text, flags=re.MULTILINE)
        text = re.sub(r"(?<=localhost\()[\d.]+|(?<=NodeAddr=)[\d.]+", "@ADDRESS@", text)
        files[name] = re.sub(r"(?<=Port=)\d+", "@PORT@", text)
    return files


def script(about: str, timeline: Sequence[Event], files: dict[str, str]) -> str:
    unshown = unshown_variables(timeline)
    paragraphs = (
        "\n".join(
            [
                f"echo {shlex.quote(f'{number}. {event.operation}')}",
                *_lines(event, unshown),
                *_complaints(event),
            ]
        )
        for number, event in enumerate(timeline, 1)
    )
    patterns = re.findall(r"@DIR@/dev/((?:[\w.-]|\[[\d,-]+\])+)", files["gres.conf"])
    devices = dict.fromkeys(name for pattern in patterns for name in hostlist.expand(pattern))
    parts = {
        "ABOUT": "\n".join(f"# {line}".rstrip() for line in about.splitlines()),
        "SCENARIO": textwrap.indent("\n\n".join(paragraphs), "    "),
        "UNSHOWN": "|".join(unshown),
        "DEVICES": shlex.join(devices),
        "NODES": shlex.join(
            re.findall(r"^NodeName=(\S+).*@PORT@", files["slurm.conf"], re.MULTILINE)
        ),
        "SCRIPTS": "\n".join(
            f"    cat >{name} <<'END'\n{text}END" for name, text in commands.SCRIPTS.items()
        ),
        "SCRUBBED": " ".join(SCRUBBED_NAMES),
    }
    template = Path(__file__).with_name("repeat.sh").read_text()
    return re.sub(f"@({'|'.join(parts)})@", lambda match: parts[match[1]], template)


def unshown_variables(timeline: Sequence[Event]) -> tuple[str, ...]:
    """Other vendors' variables only repeat CUDA's, unless the finding is about variables."""
    rules = {violation.rule for event in timeline for violation in event.violations}
    cpus = (
        ()
        if any(event.operation.verb is Verb.RUN for event in timeline)
        else ("SLURM_CPUS_ON_NODE",)
    )
    return ("SLURM_STEP_ID", *cpus, *(() if Rule.VARIABLES in rules else DEVICE_VARIABLES[1:]))


def _lines(event: Event, unshown: Sequence[str]) -> Iterator[str]:
    operation = event.operation
    verb, name, job = operation.verb, operation.name, f"$job_{operation.job}"
    srun = f"srun_{name.replace('.', '_')}"
    launch = shlex.join(commands.launch(operation, "JOB")).replace("--jobid=JOB", f"--jobid={job}")
    if verb in (Verb.SUBMIT, Verb.UPDATE, Verb.START_STEP, Verb.REQUEUE):
        yield f"prepare {name}"
    match verb:
        case Verb.ALLOCATE | Verb.SUBMIT:
            yield f"job_{name}=$({launch} 2>&1 | job_id)"
        case Verb.UPDATE:
            yield f"job_{name}=$({launch} 2>&1 | job_id)"
            yield from (f"scontrol {command}" for command in commands.update(operation, job))
        case Verb.RACE:
            yield _saw(f"race {commands.RACERS} {launch}", f"{len(event.jobs)} granted")
        case Verb.CANCEL | Verb.CANCEL_ALL:
            yield "scancel " + " ".join(f"$job_{each}" for each in event.jobs)
            yield from (f'await has_ended "$job_{each}"' for each in event.jobs)
        case Verb.START_STEP:
            yield f"{launch} >>commands.log 2>&1 &"
            yield f"{srun}=$!"
            yield f"await_step {name} {operation.request.options['ntasks']} ${srun}"
        case Verb.END_STEP:
            yield f"release {name}"
            yield f"await has_left ${srun}"
        case Verb.SUSPEND | Verb.RESUME:
            yield f"scontrol {verb.value} {job}"
            yield from [f"sleep {commands.SUSPEND_PAUSE}"] * (verb is Verb.SUSPEND)
        case Verb.REQUEUE:
            withdraw, *start_again = commands.requeue(job)
            yield f"scontrol {withdraw}"
            yield f'await has_ended "{job}"'
            yield _saw("used", event.used)
            yield f"sleep {commands.REQUEUE_PAUSE}"
            yield from (f"scontrol {command}" for command in start_again)
        case Verb.FORECAST:
            yield _saw(f"forecast {commands.TIME_STEP} {launch}", event.given.get(name, ""))
            return
        case Verb.SHRINK:
            yield " ".join(commands.shrink(job, event.kept)) + " >>commands.log"
            yield "await is_settled"
        case Verb.RUN:
            yield f"run {launch}"
            yield _saw("ran", " ".join(event.given.values()))
            why = f"  # {event.refusal}" if event.refusal else ""
            yield _saw("told run", " ".join(event.told_without(unshown))) + why
            return
        case Verb.RESTART | Verb.TAKE_OVER:
            yield "restart_controller" + " -R" * (verb is Verb.TAKE_OVER)
        case Verb.RECONFIGURE:
            yield "scontrol reconfigure && await is_up"
        case Verb.MEND:
            node = operation.request.options["nodelist"]
            yield f"invalidate_and_mend {node}"
            yield f"scontrol {commands.resume(node)}"
            yield "await is_up"
        case Verb.PREEMPT:
            yield from _preemption(event, unshown)
        case Verb.QUEUE:
            yield from _queue(event, unshown)
        case Verb.RESERVE:
            yield from _reservation(event)
    if any(violation.rule is Rule.CRASH for violation in event.violations):
        yield _saw("for pid in $controller $daemons; do is_gone $pid && echo ended; done", "ended")
        return
    if verb in CONTESTS:
        yield from [_saw("used", event.used)] * bool(event.used)
        return
    if verb is Verb.MEND or verb in RESTARTS:
        is_out = any(each.about is About.NODES for each in event.violations)
        yield _saw("in_service", "no" if is_out else "yes")
    if verb in (Verb.SUBMIT, Verb.UPDATE, Verb.REQUEUE):
        yield f'await_script {name} "{job}"'
    if event.refusal and verb is not Verb.START_STEP:
        yield _saw(f'given "{job}"', "") + f"  # {event.refusal}"
    yield from (_saw(f'given "$job_{each}"', gres) for each, gres in event.given.items())
    if event.told or verb is Verb.START_STEP:
        why = f"  # {event.refusal}" if event.refusal else ""
        yield _saw(f"told {name}", " ".join(event.told_without(unshown))) + why
    if event.used and verb is not Verb.REQUEUE:
        yield _saw("used", event.used)


def _complaints(event: Event) -> Iterator[str]:
    for each in event.violations:
        if each.rule is Rule.COMPLAINT:
            yield _saw(f"complaint {shlex.quote(each.answer)}", each.answer)


def _preemption(event: Event, unshown: Sequence[str]) -> Iterator[str]:
    name = event.operation.name
    yield from _hand_in(event.operation)
    yield from _start(name, event, unshown)
    yield from (_saw(f'holds "$job_{each}"', "no") for each in event.jobs)
    for other in sorted(event.given.keys() - {name}):
        yield _saw(f'given "$job_{other}"', event.given[other])
    yield _withdraw(*event.jobs, name)
    yield "await is_empty --states=suspended"


def _queue(event: Event, unshown: Sequence[str]) -> Iterator[str]:
    first, second = commands.rivals(event.operation)
    ids, broken = f'"$job_{first.name}" "$job_{second.name}"', {v.rule for v in event.violations}
    yield from (*_hand_in(first), *_hand_in(second))
    yield f'await_at_most {commands.PLAN_WAIT} is_planned "$job_{first.name}"'
    yield _saw(f'plan "$job_{first.name}" {queue.SLACK}', "too early" * (Rule.PLAN in broken))
    yield f"overtaken=$(overtaken {ids})"
    if event.jobs:
        yield _withdraw(*event.jobs)
    yield from _start(first.name, event, unshown)
    yield _saw(
        f'echo "${{overtaken:-$(overtaken {ids})}}" | one_line', "yes" * (Rule.ORDER in broken)
    )
    yield _withdraw(second.name, first.name)


def _reservation(event: Event) -> Iterator[str]:
    yield "scontrol " + commands.reserve(event.reserved, '"$(id -un)"')
    for job in commands.rivals(event.operation):
        yield from _hand_in(job)
        yield _saw(f'given "$job_{job.name}"', event.given.get(job.name, ""))
        yield _withdraw(job.name)
    yield f"scontrol delete ReservationName={commands.RESERVATION}"


def _hand_in(job: Operation) -> Iterator[str]:
    if job.verb is not Verb.ALLOCATE:
        yield f"prepare {job.name}"
    yield f"job_{job.name}=$({shlex.join(commands.launch(job))} 2>&1 | job_id)"


def _start(name: str, event: Event, unshown: Sequence[str]) -> Iterator[str]:
    why = f"  # {event.refusal}" if event.refusal else ""
    yield f'[ -z "$job_{name}" ] || await_at_most {commands.START_WAIT} has_told {name} 1'
    yield _saw(f'given "$job_{name}"', event.given.get(name, "")) + why
    yield _saw(f"told {name}", " ".join(event.told_without(unshown)))


def _withdraw(*names: str) -> str:
    return "withdraw " + " ".join(f'"$job_{name}"' for name in names)


def _saw(command: str, answer: str) -> str:
    return f'saw "$({command})" {shlex.quote(answer or "nothing")}'
