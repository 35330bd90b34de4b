"""Why Slurm turned a job or step down, and whether that is a known defect of its own."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from atf import defects
from atf.cluster import fit
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.conf.siteconf import SiteConf
from atf.rules.history import Hold
from atf.rules.violation import Rule, Violation
from atf.scripts import options
from atf.scripts.bench import Bench
from atf.scripts.script import Script
from atf.scripts.trial import Step, Trial
from atf.slurm import hostlist
from atf.slurm.gres import Allocation
from atf.waits import lacks

_MOST_KINDS = 6


def names_at(site: SiteConf) -> dict[str, list[str]]:
    """The partitions, features and GPU types that a request can name."""
    lines = site.slurm.nodes
    names = {
        "partition": [record.value("PartitionName") for record in site.slurm.partitions],
        "feature": [name for line in lines for name in line.features],
        "GPU type": [it.type for line in lines for it in line.gres if it.name == "gpu" and it.type],
    }
    types = [line.type for line in site.gres.lines if line.name == "gpu" and line.type]
    names["GPU type"] += types
    return {kind: list(dict.fromkeys(each)) for kind, each in names.items()}


def strange_names(asked: Mapping[str, str], site: SiteConf) -> Iterator[tuple[str, str]]:
    """Those of the request that the site lacks, each after its kind."""
    request, known = Request(asked), names_at(site)
    gres = request.per_node + request.per_job + request.per_task + request.per_socket
    used = {
        "partition": list(filter(None, asked.get("partition", "").split(","))),
        "feature": re.findall(r"(?<![*\w])[A-Za-z\d][\w.-]*", asked.get("constraint", "")),
        "GPU type": [item.type for item in gres if item.name == "gpu" and item.type],
    }
    return ((kind, name) for kind in used for name in used[kind] if name not in known[kind])


def of_job(trial: Trial, bench: Bench, script: Script) -> None:
    """`script` is the job as the bench was given it."""
    found, known = trial.causes, names_at(bench.site)
    found += (flaw.cause for flaw in script.flaws)
    found += _misspelt(script.foreign)
    if script.flaws or script.foreign:
        return
    found += (
        f"sbatch expands no variable in an #SBATCH line, so it reads --{name}={value} as it stands"
        for name, value in script.request.items()
        if "$" in value
    )
    found += (
        f"the site has no {kind} {name}. It has {', '.join(known[kind][:20]) or 'none'}"
        for kind, name in strange_names(script.request, bench.site)
    )
    request = Request(script.request)
    nodes = bench.nodes(request.options.get("partition", ""))
    nodes = [node for node in nodes if node.meets(request.options.get("constraint", ""))]
    if not found and nodes and re.search("node|topology|^$", trial.said):
        found += _unfit(request, nodes, bench)
        holds = [Hold("job", node, request, (), Allocation()) for node in nodes[:1] if not found]
        _name_defect(trial, bench, holds)
    elif not found and bench.config.get("jobsubmitplugins") and "\n" in trial.said:
        found.append("the site's submit filter turns it down")


def of_step(trial: Trial, step: Step, bench: Bench) -> None:
    found, said = trial.causes, step.said or ""
    job, own = Request(trial.script.request), Request(step.options)
    found += _misspelt(step.foreign)
    found += (
        f"${name} is empty, since Slurm does not set it in this job"
        for name in sorted(step.call.missed if step.call else ())
    )
    found += (
        f"srun inherits --{name} from its job, and Slurm {bench.version} does not take that "
        "together with the step's own options"
        for name in re.findall(r"--([\w-]+)", said)
        if "exclusive" in said and job.has(name) and not own.has(name) and "SLURM_" not in said
    )
    if not step.foreign and trial.grants and step.line:
        found += _beyond_job(own, trial)
    holds = []
    for name, grant in list(trial.grants.items())[:1]:
        whole = Hold(name, grant.node, job, (), grant.allocation)
        holds.append(Hold(f"{name}.0", grant.node, own, (), grant.allocation, whole))
    if not step.line:
        nodes = bench.nodes(job.options.get("partition", ""))[:1]
        whole_jobs = (Hold("job", node, job, (), Allocation()) for node in nodes)
        holds = [Hold("job.0", it.node, job, (), it.allocation, it) for it in whole_jobs]
    _name_defect(trial, bench, [] if found else holds)


def _misspelt(words: Sequence[str]) -> Iterator[str]:
    for word in words:
        for name in options.meant(word):
            yield f"{word.partition('=')[0]} is no option; --{name} is"


def _unfit(request: Request, nodes: Sequence[Node], bench: Bench) -> list[str]:
    """Empty if enough nodes could each take their part."""
    named = set(hostlist.expand(request.options.get("nodelist", "")))
    fewest = max(fit.fewest_nodes(request), len(named))
    nodes = [node for node in nodes if node.name in named or len(named) < fewest]
    sizes = {name for node in nodes for name in bench.names_like(node)}
    gpus = fit.gpus_in_all(request, fewest) or 0
    tasks = fit.tasks_in_all(request, fewest, gpus) or (1 if request.per_node else gpus)
    is_open = "-" in request.options.get("nodes", "-")
    count = max(fewest, min(tasks, len(sizes))) if is_open else fewest
    part = fit.even_part(request, count)
    if gpus and not request.per_node:
        part = part._replace(gpus=-(-gpus // count))
    alike: dict[str, dict[str, None]] = {}
    for node in nodes:
        lack = fit.Room.idle(node).lacks(fit.least(request, node, part))
        text = lacks.when_idle(lack[0]) + " on each node" * (count > 1) if lack else ""
        alike.setdefault(text, {}).update(dict.fromkeys(bench.names_like(node)))
    able = alike.pop("", {})
    if len(able) >= fewest:
        return []
    found = [f"{hostlist.compress(list(names))}: {text}" for text, names in alike.items()]
    few = [f"it asks for {fewest} nodes, and only {len(able)} could take it"] * bool(able)
    return [*few, *found[:_MOST_KINDS]]


def _beyond_job(step: Request, trial: Trial) -> Iterator[str]:
    grants = list(trial.grants.values())
    nodes = fit.fewest_nodes(step) if step.has("nodes") else len(grants)
    if nodes > len(grants):
        yield f"the step asks for {nodes} nodes, and its job has {len(grants)}"
    gpus = fit.gpus_in_all(step, min(nodes, step.number("ntasks") or nodes)) or 0
    tasks = fit.tasks_in_all(step, nodes, gpus) or 1
    per_task = step.number("cpus-per-task") or Request(trial.script.request).number("cpus-per-task")
    amounts = {
        "GPUs": (gpus, sum(len(it.allocation.gpus) for it in grants)),
        "CPUs": (tasks * (per_task or 1), sum(len(it.allocation.cpus) for it in grants)),
        "MB on a node": (fit.megabytes(step, "mem"), max(it.allocation.memory for it in grants)),
    }
    for what, (needs, has) in amounts.items():
        if needs > has:
            yield f"the step asks for {needs} {what}, and its job has {has}"


def _name_defect(trial: Trial, bench: Bench, holds: Sequence[Hold]) -> None:
    if holds:
        refusal = Violation(Rule.REFUSED, "", tuple(holds), answer=trial.said)
        trial.defect = defects.resembling(refusal, holds, bench.version)
