"""An upgrade's last question: the same jobs on a twin under each release."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from atf.cluster.node import Node
from atf.conf.siteconf import SiteConf
from atf.doctor.finding import Diagnosis
from atf.errors import CouldNotCheck
from atf.explore import combinations
from atf.sandbox.twin import users_partitions
from atf.scripts import script
from atf.scripts.bench import OnTwin
from atf.scripts.footprint import Footprint
from atf.scripts.script import Script
from atf.scripts.trial import Fate
from atf.scripts.trying import Tester
from atf.upgrade import changes, jobs
from atf.upgrade.jobs import Jobs
from atf.upgrade.verdict import Answer

# A step reads its job's options from the environment, and may spell its own in another way.
_SPELLINGS = ("--gres=gpu:1", "--gpus-per-node=1", "--gpus=1", "--gpus-per-task=1")
_MOST_GPUS = 4
_MOST_LISTED = 20


def rehearse(
    answer: Answer, site: SiteConf, old: Path, new: Path, own: Jobs | None, *, runs_filter: bool
) -> None:
    partition = ",".join(users_partitions(site))
    today, tomorrow = (OnTwin(site, prefix=it, runs_filter=runs_filter) for it in (old, new))
    # The new one first, which is the likelier to turn the twin down.
    with Tester(tomorrow) as then, Tester(today) as now:
        tomorrow.prepare(Script("", options={"partition": partition}))
        nodes = [node for node in tomorrow.nodes(partition) if node.gpus]
        count = min(2, max((len(tomorrow.names_like(node)) for node in nodes), default=1))
        gpus = min([_MOST_GPUS, *(len(node.gpus) for node in nodes)])
        _of_jobs(answer, own or jobs.of_launchers(partition, count, gpus), now, then, bool(own))
        requests = [it.asking({"partition": partition}) for it in _requests(nodes)]
        changes.describe(answer, *(_footprints(tester, requests) for tester in (now, then)))


def of_defects(before: Diagnosis, after: Diagnosis) -> list[str]:
    """The known defects that only the new release has, of those that this site is exposed to."""
    had, has = (
        {it.defect: it for it in (*side.findings, *side.defects) if it.defect}
        for side in (before, after)
    )
    found = [
        f"New here: {name}. {it.cause} {it.fix}" for name, it in has.items() if name not in had
    ]
    if gone := had.keys() - has.keys():
        found.append(f"Known defects that the upgrade ends here: {len(gone)}.")
    return found


def _of_jobs(answer: Answer, listed: Jobs, now: Tester, then: Tester, is_own: bool) -> None:
    broken: list[str] = []
    changed, untried, idle = [], list(listed.unread), 0
    for first, *others in listed.shapes.values():
        name = first.name + f" (and {len(others)} like it)" * bool(others)
        old, trial = Footprint.of(now.try_(first)), then.try_(first)
        new = Footprint.of(trial)
        if Fate.UNKNOWN in (old.fate, new.fate):
            untried.append(f"{name}: {(old if old.fate is Fate.UNKNOWN else new).why}")
        elif old.fate is Fate.WORKS and new.fate is not Fate.WORKS:
            trial = then.with_cures(trial) if len(broken) < _MOST_LISTED else trial
            hints = [f"Cause: {cause}." for cause in trial.causes[:1]]
            hints += [f"Known defect {trial.defect.id}."] if trial.defect else []
            hints += [f"A change that works: {way}." for way in trial.nearest[:1]]
            broken.append(" ".join([f"Breaks: {name} {changes.told(new, old)}.", *hints]))
        elif old != new:
            now_, then_ = changes.told(new, old), changes.told(old, new)
            changed.append(f"Changes: {name} {now_}, where today it {then_}.")
        else:
            idle += old.fate is not Fate.WORKS
    whose = "your jobs" if is_own else "common launchers' jobs"
    counts = f"{len(broken) or 'none'} break and {len(changed) or 'none'} change"
    answer.summary = f"Of {len(listed.shapes)} shapes of {whose}, {counts}."
    answer.summary += f" {idle} run on neither release's twin." * bool(idle)
    answer.is_against = bool(broken)
    answer.is_open = bool(untried) or (is_own and idle == len(listed.shapes))
    answer.details += [*broken, *changed, *(f"Not tried: {it}" for it in untried[:_MOST_LISTED])]
    answer.details += [f"Not tried: {len(rest)} more." for rest in [untried[_MOST_LISTED:]] if rest]
    if listed.without_script:
        answer.details.append(
            f"Command lines whose script is not here, and so lack its #SBATCH lines: "
            f"{listed.without_script}."
        )
    if broken and not is_own:
        answer.details.append("If nobody here uses that launcher, name real jobs with --jobs.")


def _requests(nodes: Sequence[Node]) -> Iterator[Script]:
    for operation in combinations.for_nodes(nodes, seed=0):
        yield script.of_command(["srun", *operation.request.argv])
    for job in _SPELLINGS:
        for step in (each for each in _SPELLINGS if each != job):
            words = ["salloc", "--nodes=1", "--ntasks=1", job, "srun", step]
            yield script.of_command([*words, "program"], name=shlex.join(words))


def _footprints(tester: Tester, requests: Sequence[Script]) -> dict[str, Footprint]:
    found = {request.name: Footprint.of(tester.try_(request)) for request in requests}
    if all(each.fate is Fate.UNKNOWN for each in found.values()):
        raise CouldNotCheck(next(iter(found.values())).why)
    return {name: each for name, each in found.items() if each.fate is not Fate.UNKNOWN}
