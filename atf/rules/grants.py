"""A job or step has the GPUs and shares that it asked for, and a step stays within its job."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from atf.rules.held import is_bound, seen, takes_all, whole_gpus
from atf.rules.hold import Hold
from atf.rules.violation import About, Rule, Violation, broken
from atf.slurm.gres import total


def on_node(hold: Hold) -> Iterator[Violation]:
    if hold.job and not set(seen(hold)) <= set(hold.allocation.devices):
        text = f"sees GPUs {list(seen(hold))}, but its job has {list(hold.allocation.devices)}"
        yield broken(Rule.STEP_WITHIN_JOB, hold, text)
    if _is_exact(hold):
        yield from _gpus(hold)
        yield from _step(hold, hold.job) if hold.job else _job(hold)


def in_all(parts: Sequence[Hold]) -> Iterator[Violation]:
    """`parts` are one job or step on each of its nodes."""
    first = parts[0]
    asked, granted = total(first.request.per_job, "gpu"), sum(len(whole_gpus(p)) for p in parts)
    if asked and granted != asked and _is_exact(first):
        text = f"{first.holder} asked for {asked} GPUs in all and has {granted}"
        yield Violation(Rule.GRANT, text, tuple(parts), is_excess=granted > asked)


def _is_exact(hold: Hold) -> bool:
    # Slurm keeps no record of a step's GPUs, and bound tasks need not show all of them.
    return not (takes_all(hold) or (hold.job and hold.request.binds_gpus))


def _gpus(hold: Hold) -> Iterator[Violation]:
    gpus = whole_gpus(hold)
    asked = [item for item in hold.request.per_node if item.name == "gpu"]
    if asked and len(gpus) != (count := total(asked, "gpu")):
        text = f"asked for {count} GPUs and has {list(gpus)}"
        yield broken(Rule.GRANT, hold, text, is_excess=len(gpus) > count)
    for item in asked:
        of_type = [gpu for gpu in gpus if hold.allocation.gpu_types.get(gpu) == item.type]
        if item.type and len(of_type) != item.count:
            text = f"asked for {item.count} GPUs of type {item.type} and has {len(of_type)}"
            yield broken(Rule.GRANT, hold, text, About.TYPES, is_excess=len(of_type) > item.count)


def _job(hold: Hold) -> Iterator[Violation]:
    request, given = hold.request, hold.allocation
    if given.gpus and not request.names_gres:
        text = f"asked for no GPU and has {list(given.gpus)}"
        yield broken(Rule.GRANT, hold, text, is_excess=True)
    wanted = (request.shares.name, request.shares.count) if request.shares else (None, 0)
    granted = (given.kind, sum(given.shares.values()))
    if granted != wanted and (granted[1] or wanted[1]) and not request.has("tres-per-task"):
        text = f"asked for the shares {wanted} and has {granted}"
        yield broken(Rule.GRANT, hold, text, About.SHARES, is_excess=granted[1] > wanted[1])


def _step(hold: Hold, job: Hold) -> Iterator[Violation]:
    request, sees, of_job = hold.request, list(seen(hold)), list(hold.allocation.devices)
    if request.shares and request.shares.count and not sees:
        text = f"asked for {request.shares.count} shares and sees no GPU"
        yield broken(Rule.GRANT, hold, text, About.SHARES)
    if request.options.get("gres") == "none" and sees:
        yield broken(Rule.GRANT, hold, f"asked for no GRES and sees GPUs {sees}", is_excess=True)
    inherits = job.request.per_node and not (request.names_gres or takes_all(job) or is_bound(hold))
    if inherits and sees != of_job:
        yield broken(Rule.GRANT, hold, f"inherits GPUs {of_job}, but sees {sees}")


def within_nodes(job: Sequence[Hold], ran_on: Sequence[str]) -> Iterator[Violation]:
    """A step runs on its job's nodes."""
    if not set(ran_on) <= {hold.node.name for hold in job}:
        text = f"a step of job {job[0].holder} runs on {', '.join(ran_on)}, not all the job's"
        yield Violation(Rule.STEP_WITHIN_JOB, text, tuple(job), About.NODES)
