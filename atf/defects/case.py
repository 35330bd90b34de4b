"""A violation as a defect's symptom looks at it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.rules.hold import Hold
from atf.rules.violation import About, Rule, Violation
from atf.slurm.environment import PERCENTAGE
from atf.slurm.gres import Allocation

_SHARE_VARIABLES = (PERCENTAGE, "SLURM_SHARDS_ON_NODE")


@dataclass(frozen=True)
class Case:
    violation: Violation
    """It is about some job or step."""
    history: Sequence[Hold]
    """What else was held, and given back."""

    @property
    def answer(self) -> str:
        """All that tells it from another fault of the same request. `seen.csv` stores these."""
        violation, view = self.violation, self.violation.view
        who = "job" if not violation.holds or self.is_job else "step"
        if self.breaks(Rule.REFUSED):
            return f"{who} refused: {violation.answer}"
        shown = violation.answer
        if view:
            names = (view.device_variable, view.index_variable, *_SHARE_VARIABLES)
            shown = " ".join(f"{name}={view.env[name]}" for name in names if name in view.env)
        given = " + ".join(sorted(_given(hold, violation.about) for hold in violation.holds))
        return f"{who} {violation.rule}/{violation.about.value} {shown}".strip() + f": {given}"

    def breaks(self, rule: Rule, *about: About) -> bool:
        """Whether it is of this rule, and about one of these things if any are named."""
        return self.violation.rule is rule and (not about or self.violation.about in about)

    def lacks(self, *about: About) -> bool:
        """Whether it was granted too few of one of these things."""
        return self.breaks(Rule.GRANT, *about) and not self.violation.is_excess

    def has_too_many(self, *about: About) -> bool:
        return self.breaks(Rule.GRANT, *about) and self.violation.is_excess

    def asks(self, *options: str) -> bool:
        """Whether all of these were given, to it or to its job: `ntasks`, or `gpu-bind=none`."""
        given = {**self.job.request.options, **self.request.options}
        named = {*given, *(f"{name}={value}" for name, value in given.items())}
        return named >= set(options)

    @property
    def hold(self) -> Hold:
        """The one that came last."""
        return max(self.violation.holds, key=lambda hold: hold.start)

    @property
    def job(self) -> Hold:
        return self.hold.job or self.hold

    @property
    def is_job(self) -> bool:
        return self.hold.job is None

    @property
    def node(self) -> Node:
        return self.hold.node

    @property
    def request(self) -> Request:
        return self.hold.request

    @property
    def given(self) -> Allocation:
        """What the job has on this node."""
        return self.hold.allocation

    @property
    def is_job_refused(self) -> bool:
        return self.breaks(Rule.REFUSED) and self.is_job

    @property
    def is_step_refused(self) -> bool:
        return self.breaks(Rule.REFUSED) and not self.is_job

    def is_remote(self, gpu: int) -> bool:
        """Whether the job has none of the cores that gres.conf names for this GPU."""
        cores = {cpu // self.node.threads for cpu in self.given.cpus}
        near = self.node.gpus[gpu].cores if gpu < len(self.node.gpus) else ()
        if near or self.node.sockets == 1:
            return bool(near) and cores.isdisjoint(near)
        # Without gres.conf, the controller tells only that the GPUs belong to sockets.
        has_all_sockets = len({core * self.node.sockets // self.node.cores for core in cores})
        is_placed = any(item.sockets for item in self.node.record.gres)
        return is_placed and has_all_sockets < self.node.sockets


def _given(hold: Hold, about: About) -> str:
    given = hold.allocation
    gpus = "".join(given.gpu_types.get(gpu, "") for gpu in given.gpus)
    words = [f"gpus={len(given.gpus)}{gpus}", f"cpus={len(given.cpus)}"]
    words += [f"shares={sum(given.shares.values())}"] * bool(given.shares)
    words += [f"mem={given.memory}"] * hold.node.tracks_memory
    if about is About.SOCKETS:
        words.append(f"on={'/'.join(map(str, given.gpus))}@{'/'.join(map(str, given.cpus))}")
    tasks = ("/".join(view.listed(view.device_variable)) or "-" for view in hold.views)
    return " ".join([*words, *(f"[{each}]" for each in sorted(tasks))])
