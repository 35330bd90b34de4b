"""What becomes of a policy's request: seen in a held job, or one that runs if it is harmless."""

from atf import CouldNotCheck, NotApplicable, Wrong
from atf.cluster import fit
from atf.cluster.plan import held
from atf.cluster.plan.accounting import Accounting
from atf.cluster.request import SITES_CHOICE, Request
from atf.cluster.survey import nodes_in
from atf.slurm import queries
from atf.slurm.answers import AnswerKind
from atf.slurm.options import GRES_COUNTS
from atf.waits.asked import request_of

AMOUNTS = ("gpus", "cpus", "memory")


def as_sent(cluster, request):
    """With the options that the run was given, and none of its own choice."""
    return {**cluster.provider.site.batch_options(), **request}


def hold(cluster, request):
    options = as_sent(cluster, request)
    cluster.history.note(["sbatch", f"--begin={held.LATER}", *Request(options).argv, "--wrap=true"])
    return held.submit(cluster.slurm, cluster.provider.workspace.name, options)


def why_not_run(cluster, job):
    provider, partitions = cluster.provider, {*job.partition.split(",")}
    there = [
        n for n, node in cluster.nodes.items() if partitions & {*node.record.members("Partitions")}
    ]
    named, reservation = job.record.requested_nodes, job.record.fields.get("Reservation", "")
    if provider.site.free_gpus:
        return "it might delay somebody"
    if not there or {*named} - {*there}:
        return "its nodes are not this run's"
    return provider.guard and provider.guard.harm(
        job.partition, job.qos, reservation, named or there
    )


def amounts(cluster, policy, job):
    """The least and the most of each that the job gets over all of its nodes."""
    if not (why := why_not_run(cluster, job)):
        try:
            return granted(cluster, policy)
        except NotApplicable as error:
            why = str(error)
    remark = f"{policy} was judged by a held job's record and the site's defaults, since {why}"
    cluster.history.observed.remarks.append(remark)
    return foreseen(cluster, policy, job)


def granted(cluster, policy):
    options = {name: value or True for name, value in policy.request.items()}
    job = cluster.sbatch(as_typed=True, **{"partition": SITES_CHOICE, **options})
    parts = job.allocations.values()
    found = {
        "gpus": sum(len(part.gpus) for part in parts),
        "cpus": int(job.last_record.fields["NumCPUs"]),
        "memory": sum(part.memory for part in parts),
    }
    return {name: (count, count) for name, count in found.items()}


def foreseen(cluster, policy, job):
    inventory, request = cluster.provider.inventory, request_of(job.record)
    answer = held.could_start(cluster.slurm, as_sent(cluster, policy.request))
    if answer.kind is not AnswerKind.ACCEPTED:
        raise Wrong(f"{policy} is accepted, but can never start: {answer.reason}")
    partitions = {name: inventory.all_partitions[name] for name in job.partition.split(",")}
    records = queries.nodes(cluster.slurm, job.record.requested_nodes or None)
    nodes = nodes_in(partitions, records, cluster.slurm, inventory.config).values()
    able = [node for node in nodes if not fit.Room.idle(node).lacks(fit.least(request, node))]
    if not able:
        raise NotApplicable("cannot tell from a held job what it would get")
    count, found = fit.fewest_nodes(request), {name: [] for name in AMOUNTS}
    for node in able:
        gpus = fit.gpus_in_all(request, count) or 0
        found["gpus"].append(
            len(node.gpus) * count if fit.takes_whole_node(request, node) else gpus
        )
        for demand in (fit.least(request, node), fit.most(request, node)):
            found["cpus"].append(demand.cpus.number * count)
            found["memory"].append(demand.memory.number * count * node.tracks_memory)
    return {name: (min(counts), max(counts)) for name, counts in found.items()}


def limit_fault(cluster, policy, job):
    """How the most GPUs that the user can have by this request differs from the policy's."""
    inventory, due = cluster.provider.inventory, policy.max_gpus
    accounting = Accounting.read(cluster.slurm, inventory.config)
    request = request_of(job.record)
    types = list({item.type for item in (*request.per_node, *request.per_job) if item.type})
    fields = inventory.all_partitions[job.partition.split(",")[0]]
    most = accounting.limits(fields, job.qos, job.record.fields["Account"], types).gpus
    if most and most.number <= due:
        return f"may have only {most.number} GPUs, by {most.setting}" if most.number < due else None

    def is_forbidden(count):
        rest = {name: value for name, value in policy.request.items() if name not in GRES_COUNTS}
        amount = ":".join([*types[:1], str(count)])
        form = {"gres": f"gpu:{amount}"} if "gres" in policy.request else {"gpus": amount}
        return hold(cluster, {**rest, **form}).answer.kind is AnswerKind.FORBIDDEN

    if is_forbidden(due + 1) and not is_forbidden(due):  # a filter may keep the limit
        return None
    if accounting.unreadable:
        raise CouldNotCheck(f"cannot read the site's limits: {accounting.unreadable}")
    return f"may have {most.number} GPUs, by {most.setting}" if most else "has no limit on GPUs"
