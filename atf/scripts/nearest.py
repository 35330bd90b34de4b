"""The smallest changes that make a job work. Each is tried before it is offered."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from atf.cluster import fit
from atf.cluster.request import Request
from atf.conf.siteconf import SiteConf
from atf.scripts import causes, options
from atf.scripts.script import Script, StepChange, changed
from atf.scripts.trial import Fate, Step, Trial
from atf.slurm.gres import total
from atf.slurm.options import GRES_COUNTS

_MOST_OFFERS, _MOST_RUNS = 2, 10
_LOWERED = (
    "cpus-per-task", "cpus-per-gpu", *options.MEMORY, "time", "mincpus", *GRES_COUNTS,
    "ntasks-per-node", "ntasks", "nodes",
)  # fmt: skip
# What a site's filter may want to see in every job.
_DEMANDED = ({"time": "60"}, {"gpus": "1"}, {"mem": "1G"}, {"cpus-per-task": "1"}, {"nodes": "1"})

Changes = Mapping[str, str | None]
_Candidate = tuple[str, Script]


def search(
    trial: Trial, try_: Callable[[Script], Trial], admits: Callable[[Script], bool], site: SiteConf
) -> list[str]:
    return _Search(try_, admits, site).offers(trial, _MOST_OFFERS)


@dataclass
class _Search:
    try_: Callable[[Script], Trial]
    admits: Callable[[Script], bool]
    site: SiteConf
    runs: int = 0

    def offers(self, trial: Trial, most: int) -> list[str]:
        found: list[str] = []
        step = trial.dead_step
        for words, script in self._of_step(trial, step) if step else self._of_job(trial):
            if len(found) >= most or self.runs >= _MOST_RUNS:
                break
            self.runs += 1
            after = self.try_(script)
            if after.fate is Fate.WORKS:
                found.append(words)
            elif not found and after.exit_code == 1 and _progress(after) > _progress(trial):
                return [f"{words}; and {more}" for more in self.offers(after, 1)]
        return found

    def _of_job(self, trial: Trial) -> Iterator[_Candidate]:
        """Past flaws of its text, only what Slurm admits is worth a run."""
        script = trial.script
        if script.flaws:
            yield "; and ".join(it.fix for it in script.flaws), replace(script, flaws=())
            return
        if script.foreign:
            meant = {k: v for word in script.foreign for k, v in options.meant(word).items()}
            yield _respelt(script.foreign, meant), replace(script.asking(meant), foreign=())
            return
        is_any = False
        for changes in self._single_changes(script, is_about_nodes="node config" in trial.said):
            if self.admits(script.asking(changes)):
                is_any = True
                yield _in_words(script.options, changes), script.asking(changes)
        if not is_any and (changes := self._built_up(script)):
            yield _in_words(script.options, changes), script.asking(changes)

    def _single_changes(self, script: Script, *, is_about_nodes: bool) -> Iterator[Changes]:
        request = script.request
        yield from self._renamed(request)
        yield from () if is_about_nodes else _other_spellings(request)
        lowered = set()
        for name in filter(request.__contains__, _LOWERED):
            if lower := self._highest(script, name):
                lowered.add(name)
                yield {name: lower}
        spare = (name for name in request if name not in (*GRES_COUNTS, *lowered))
        yield from ({name: None} for name in spare)
        partitions = (it for it in self.site.slurm.partitions if not it.is_on("Hidden"))
        names = [record.value("PartitionName") for record in partitions]
        yield from ({"partition": name} for name in names[:12] if name != request.get("partition"))
        for more in () if is_about_nodes else _DEMANDED:
            is_new = more.keys().isdisjoint(request)
            yield from [more] * (is_new and not ("gpus" in more and Request(request).names_gres))

    def _renamed(self, request: Mapping[str, str]) -> Iterator[Changes]:
        for kind, name in causes.strange_names(request, self.site):
            known = causes.names_at(self.site)[kind]
            near = (
                difflib.get_close_matches(name.lower(), known, 1, 0.5) or known[: len(known) == 1]
            )
            pattern = rf"(?<![\w.-]){re.escape(name)}(?![\w.-])"
            where = {"partition": ["partition"], "feature": ["constraint"]}.get(kind, GRES_COUNTS)
            having = [key for key in where if re.search(pattern, request.get(key, ""))]
            for other in near:
                yield {key: re.sub(pattern, other, request[key]) for key in having}
            if kind == "GPU type":
                yield {key: re.sub(f"{pattern}:|:{pattern}", "", request[key]) for key in having}

    def _highest(self, script: Script, name: str) -> str | None:
        """The option's value with the highest number that is admitted, if a lower one is."""
        typed, written = _scale(name, script.options[name])
        low, high = 1, typed
        if typed <= 1 or not self.admits(script.asking({name: written(low)})):
            return None
        while high - low > 1:
            middle = (low + high) // 2
            is_admitted = self.admits(script.asking({name: written(middle)}))
            low, high = (middle, high) if is_admitted else (low, middle)
        return written(low)

    def _built_up(self, script: Script) -> Changes:
        """For several faults at once: takes all options out, and puts back what it can."""
        request = script.request
        first = ("partition", "account", "qos", "nodes", *GRES_COUNTS)
        changes: dict[str, str | None] = dict.fromkeys(request)
        for name in sorted(request, key=lambda name: (*first, name).index(name)):
            ways = [{name: request[name]}, *self._renamed({name: request[name]})]
            way = next((it for it in ways if self.admits(script.asking({**changes, **it}))), None)
            with_it = script.asking({**changes, name: request[name]})
            lower = self._highest(with_it, name) if not way and name in _LOWERED else None
            changes.update(way or {name: lower})
        is_gutted = any(changes.get(name, "") is None for name in GRES_COUNTS)
        return {} if is_gutted else {k: v for k, v in changes.items() if v != request[k]}

    def _of_step(self, trial: Trial, step: Step) -> Iterator[_Candidate]:
        script, said, own = trial.script, step.said or "", step.options

        def of_step(words: str, changes: Changes, *unset: str) -> _Candidate:
            before = script.step_changes.get(step.line, StepChange({}))
            change = StepChange({**before.options, **changes}, (*before.unset, *unset))
            return words, replace(script, step_changes={**script.step_changes, step.line: change})

        def in_srun(changes: Changes) -> _Candidate:
            return of_step(f"in line {step.line}, {_in_words(own, changes)}", changes)

        def in_job(changes: Changes) -> _Candidate:
            where = "in the job's own options, " * bool(step.line)
            return where + _in_words(script.options, changes), script.asking(changes)

        if step.foreign:
            meant = {k: v for word in step.foreign for k, v in options.meant(word).items()}
            yield of_step(f"in line {step.line}, {_respelt(step.foreign, meant)}", meant)
            return
        if list(step.program[:1]) in ([], [" "]) and step.line:
            return
        named = re.findall(r"--([\w-]+)", said)
        if step.line:
            yield from (in_srun({name: None}) for name in own if name in named)
            for variable in dict.fromkeys(re.findall(r"\bS(?:LURM|RUN)_\w+", said)):
                yield of_step(f"put `unset {variable}` before line {step.line}", {}, variable)
        if "exclusive" in said:
            yield from map(in_job, _other_spellings(script.request))
        if step.line:
            yield from map(in_srun, _within_job(own, trial))
            yield from (in_srun({name: None}) for name in own if name not in named)
        spare = (name for name in script.request if name not in (*GRES_COUNTS, "time", "partition"))
        yield from (in_job({name: None}) for name in spare)


def _progress(trial: Trial) -> tuple[int, ...]:
    script = trial.script
    return not script.flaws, not script.foreign, len(trial.steps)


def _other_spellings(asked: Mapping[str, str]) -> Iterator[Changes]:
    """The same GPUs, asked for with another option."""
    request = Request(asked)
    nodes = fit.fewest_nodes(request)
    items = [it for it in request.per_node + request.per_job + request.per_task if it.name == "gpu"]
    if len(items) != 1 or len(request.per_node) > 1:
        return
    count = fit.gpus_in_all(request, nodes) or total(items, "gpu")
    type_ = f"{items[0].type}:" if items[0].type else ""
    ways = {"gpus": f"{type_}{count}"}
    if count % nodes == 0:
        each = f"{type_}{count // nodes}"
        ways.update({"gres": f"gpu:{each}", "gpus-per-node": each})
    others = dict.fromkeys(asked.keys() & GRES_COUNTS)
    yield from ({**others, name: value} for name, value in ways.items() if name not in asked)


def _within_job(own: Mapping[str, str], trial: Trial) -> Iterator[Changes]:
    """A step's counts, each lowered to the job's."""
    grants = [grant.allocation for grant in trial.grants.values()]
    request, job = Request(own), Request(trial.script.request)
    cpus, gpus = sum(len(it.cpus) for it in grants), [len(it.gpus) for it in grants]
    per_task = request.number("cpus-per-task") or job.number("cpus-per-task") or 1
    tasks = request.number("ntasks") or job.number("ntasks") or 1
    most = {
        "nodes": len(grants), "gpus": sum(gpus), "gres": min(gpus), "gpus-per-node": min(gpus),
        "gpus-per-task": sum(gpus) // tasks, "ntasks": cpus // per_task,
        "cpus-per-task": cpus // tasks,
    }  # fmt: skip
    for name in filter(own.__contains__, most):
        typed, written = _scale(name, own[name])
        if 0 < most[name] < typed:
            yield {name: written(most[name])}


def _scale(name: str, value: str) -> tuple[int, Callable[[int], str]]:
    """The number in an option's value, and how to write the value with another."""
    if name in options.MEMORY:
        megabytes = fit.megabytes(Request({name: value}), name)
        unit, letter = (1024, "G") if megabytes > 4096 else (100, "00M")
        return -(-megabytes // unit), lambda number: f"{number}{letter}"
    if name == "time":
        days, _, rest = value.rpartition("-")
        parts = [int(part) for part in rest.split(":") if part.isdecimal()] or [0]
        hours, minutes = [*parts, 0][:2] if days or len(parts) == 3 else (0, parts[0])
        typed = (int(days) * 24 if days.isdecimal() else 0) * 60 + hours * 60 + minutes
        return typed, lambda number: f"{number // 60}:{number % 60:02}:00"
    match = re.fullmatch(r"(.*?)(?<![\w.-])([0-9]{1,9})", value)
    return (int(match[2]), lambda number: f"{match[1]}{number}") if match else (0, str)


def _respelt(words: Sequence[str], meant: Mapping[str, str]) -> str:
    typed = " ".join(words)
    return (
        f"{' '.join(options.words_of(meant))} in place of {typed}" if meant else f"without {typed}"
    )


def _in_words(before: Mapping[str, str], changes: Changes) -> str:
    new = " ".join(options.words_of(changed({}, changes)))
    old = " ".join(options.words_of({name: before[name] for name in changes if name in before}))
    return f"{new} in place of {old}" if new and old else f"with {new}" if new else f"without {old}"
