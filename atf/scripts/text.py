"""A trial as people read it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from atf.conf.conffile import printable
from atf.scripts import options
from atf.scripts.ranks import DEVICES
from atf.scripts.trial import Fate, Rank, Step, Trial
from atf.slurm import hostlist

_WIDTH = 100
_ALWAYS_A_COLUMN = (*DEVICES, "SLURM_LOCALID")
_VERDICTS = {
    Fate.WORKS: ("The job works", "green"),
    Fate.REFUSED: ("The job is refused", "red"),
    Fate.NEVER_STARTS: ("The job is accepted, but can never start", "red"),
    Fate.STEP_DIES: ("The job starts, but a step dies", "red"),
    Fate.UNKNOWN: ("Cannot tell", "yellow"),
}


def report(trial: Trial) -> Iterator[tuple[str, str]]:
    """The lines, each with its colour or none."""
    for line in (*_heading(trial), *(it for step in trial.steps for it in _step(step))):
        yield printable(line), ""
    yield "", ""
    for label, text in findings(trial):
        yield _wrapped(label, text), "yellow" if label == "warning" else ""
    for note in trial.notes:
        yield _wrapped("note", note), ""
    verdict, colour = _VERDICTS[trial.fate]
    if trial.fate is Fate.WORKS and trial.traps:
        verdict, colour = f"{verdict}, but perhaps not as it was meant to", "yellow"
    yield f"{verdict}.", colour


def findings(trial: Trial) -> Iterator[tuple[str, str]]:
    """All that is amiss, each after its label."""
    yield from (("slurm", line) for line in trial.said.splitlines())
    yield from (("cause", cause) for cause in trial.causes)
    if defect := trial.defect:
        yield "defect", f"{defect.id}, a known defect of this Slurm. {defect.description}"
        yield "fix", defect.way_out
    yield from (("works", f"{change} (tried)") for change in trial.nearest)
    for trap in trial.traps:
        yield "warning", f"{f'line {trap.line}: ' * bool(trap.line)}{trap.text} [{trap.id}]"
        yield "fix", trap.fix


def _heading(trial: Trial) -> Iterator[str]:
    where = {"cluster": "the cluster", "twin": "a twin with stand-in GPUs"}.get(trial.place or "")
    if not where:
        yield trial.script.name
        return
    release = f", Slurm {trial.version}" if trial.version else ""
    yield f"{trial.script.name}, tried on {where}{release}"
    if trial.why_there:
        yield f"The cluster accepts it, but it was not run there: {trial.why_there}"
    yield f"Request: {' '.join(options.words_of(trial.script.request)) or 'no options'}"
    alike: dict[str, list[str]] = {}
    for name, grant in trial.grants.items():
        has = grant.allocation
        parts = [f"CPUs {_ranges(has.cpus)}", *[f"{has.memory} MB"] * bool(has.memory)]
        parts += [f"GPUs {_ranges(has.gpus)}"] * bool(has.gpus)
        parts += [f"{count} {has.kind} of GPU {gpu}" for gpu, count in has.shares.items()]
        alike.setdefault(", ".join(parts + ["no GPU"] * (not has.devices)), []).append(name)
    yield from (f"It gets {text} on {hostlist.compress(names)}" for text, names in alike.items())


def _step(step: Step) -> Iterator[str]:
    yield ""
    where = f"line {step.line}" if step.is_srun else "the batch script itself"
    title = f"{where}: {step.command}" if step.line else step.command or where
    yield textwrap.shorten(title, _WIDTH, placeholder=" ...")
    if step.said is not None:
        yield "  dies"
        return
    columns, common = _variables(step.ranks)
    is_bound = any(rank.bound_to for rank in step.ranks)
    rows = [["rank", "node", "CPUs", *["bound to"] * is_bound, "memory", "GPUs", *columns]]
    for rank in step.ranks:
        gpus = ",".join("?" if gpu is None else str(gpu) for gpu in rank.gpus)
        row = [str(rank.rank), rank.node, str(rank.cpus), *[rank.bound_to or ""] * is_bound]
        row += [f"{rank.memory} MB" if rank.memory else "any", gpus or "none"]
        rows.append(row + [rank.variables.get(name, "unset") for name in columns])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
    yield from textwrap.wrap(" ".join(common), _WIDTH, initial_indent="  ", subsequent_indent="  ")


def _variables(ranks: Sequence[Rank]) -> tuple[list[str], list[str]]:
    """The names of those that get a column, and the others as words."""
    columns: dict[str, list[str | None]] = {}
    common = []
    for name in dict.fromkeys(name for rank in ranks for name in rank.variables):
        values = [rank.variables.get(name) for rank in ranks]
        same = (other for other in columns if other in DEVICES and columns[other] == values)
        if name in DEVICES and (first := next(same, None)):
            common.append(f"{name}=${first}")
        elif name in _ALWAYS_A_COLUMN or len(set(values)) > 1:
            columns[name] = values
        else:
            common.append(f"{name}={values[0]}")
    return [name for name in columns if name != "SLURM_PROCID"], common


def _ranges(numbers: Sequence[int]) -> str:
    return hostlist.compress(list(map(str, numbers))).strip("[]")


def _wrapped(label: str, text: str) -> str:
    return textwrap.fill(
        printable(text.replace("\n", " ")),
        _WIDTH,
        initial_indent=f"{label + ':':9}",
        subsequent_indent=" " * 9,
        break_long_words=False,
        break_on_hyphens=False,
    )
