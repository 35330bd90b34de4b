"""The quick acceptance of any GPU site, with the jobs that its users send."""

import contextlib
import itertools
from dataclasses import replace

import pytest

from atf import NotApplicable, Refused, Wrong, needs
from atf.cluster import fit, limits
from atf.cluster.needs import Needs
from atf.errors import Forbidden, NeverStarts
from atf.jobs.selection import choose_nodes
from atf.slurm import hostlist

from .plain_jobs import PLAIN, how_many_fit, plain_request, why_few_fit
from .support import NO_SUCH_NODE, TWO_SHARES, all_gpus, due, is_refused, sandbox_of, seen

DEFAULTS = {"SelectTypeParameters": "CR_Core_Memory", "DefCpuPerGPU": "2", "DefMemPerCPU": "500"}
pytestmark = [
    pytest.mark.smoke,
    needs(shape=sandbox_of("gpu:a100:1,gpu:h100:2", count=2, settings=DEFAULTS)),
]
any_partition = needs(whole_nodes_too=True)


def plain_job(cluster, node, command="srun", gpu_type=None):
    return getattr(cluster, command)(
        as_typed=True, **plain_request(cluster.provider, node, gpu_type)
    )


def started(cluster, node, command="srun", gpu_type=None):
    """A plain job that runs. If the site's defaults keep it from that, the error names them."""
    try:
        return plain_job(cluster, node, command, gpu_type).started()
    except (Wrong, Forbidden) as error:
        if how_many_fit(node)[0]:
            raise
        complaint = error
    raise Wrong(f"no job of --gres=gpu:1 starts on {node}. {why_few_fit(node)}\n{complaint}")


def starts(job):
    with contextlib.suppress(NeverStarts):
        job.started()
    return job.has_run


def require_no_minimum(cluster, node):
    allowed = cluster.provider.route_to([node]).limits
    if allowed.least_gpus > 1 or allowed.least_cpus > 1 or allowed.least_memory:
        raise NotApplicable(f"under MinTRES={allowed.least}, no job is left to the defaults")


def with_doubtful_kinds(cluster, node, is_doubtful, **what):
    """The chosen node, and one of each other kind that the site's defaults cast doubt on."""

    def kind(each):
        return len(each.gpus), each.cpus, each.memory, how_many_fit(each)

    kinds = {kind(each) for each in cluster.nodes.values() if each.gpus and is_doubtful(each)}
    yield node
    for other in kinds - {kind(node)}:
        having = {"the same GPUs, CPUs and memory": lambda each, other=other: kind(each) == other}
        yield from choose_nodes(
            cluster.provider, Needs(having=having, whole_nodes_too=True, **what)
        )


def default_memory(node, cpus, gpus=1):
    """By setting, in megabytes. Several where the site sets defaults that exclude each other."""
    counts = {"DefMemPerGPU": gpus, "DefMemPerCPU": cpus, "DefMemPerNode": 1}
    amounts = {name: limits.amount(node, name) for name in counts}
    return {f"{name}={each}": each * counts[name] for name, each in amounts.items() if each}


def takes_all_memory(node):
    """Whether no default keeps a plain job from the memory of a node that has GPUs for more."""
    is_shared_out = len(node.gpus) > 1 and node.tracks_memory and not node.is_given_whole
    return is_shared_out and not default_memory(node, 1)


def warn_of_memory(cluster):
    names = hostlist.compress([name for name, n in cluster.nodes.items() if takes_all_memory(n)])
    cluster.history.observed.warnings.append(
        f"on {names} a job of --gres=gpu:1 takes all of the memory, and the other GPUs stay idle. "
        "Set DefMemPerCPU or DefMemPerGPU."
    )


@any_partition
def test_plain_job_starts_and_sees_its_gpu(cluster, node):
    """A batch job that names only --gres=gpu:1 starts, and sees what it was given."""
    fits_none = lambda each: not how_many_fit(each)[0]  # noqa: E731
    for each in with_doubtful_kinds(cluster, node, fits_none):
        job = started(cluster, each, "sbatch")

        assert len(job.allocation.gpus) >= 1
        assert job.devices == job.allocation.gpus
        job.dismiss()


@any_partition
def test_plain_job_gets_the_default_cpus_and_memory(cluster, node):
    """A job that names only its GPU gets the CPUs and memory of the partition's defaults."""
    require_no_minimum(cluster, node)
    job = started(cluster, node)
    cpus, memory = int(job.last_record.fields["NumCPUs"]), job.allocation.memory
    if takes_all_memory(node) and memory >= node.memory:
        warn_of_memory(cluster)

    default = fit.least(PLAIN, node).cpus
    # Slurm may count whole cores or only the threads asked for, and adds CPUs for memory's sake.
    asked = max(1, limits.amount(node, "DefCpuPerGPU"))
    counts = {default.number, asked, asked + -asked % node.threads}
    is_raised = limits.amount(node, "MaxMemPerCPU") and cpus > default.number
    gpus = {1, len(job.allocation.gpus)}
    amounts = {
        m for c in {cpus, *counts} for g in gpus for m in default_memory(node, c, g).values()
    }
    faults = []
    if cpus not in counts and not is_raised:
        faults.append(
            f"{cpus} CPUs, where {default.setting or 'no default'} gives {default.number}"
        )
    if node.tracks_memory and amounts and memory not in amounts:
        setting, promised = next(iter(default_memory(node, cpus).items()))
        faults.append(f"{memory} MB, where {setting} gives {promised}")
    complaint = f"on {node} a job of --gres=gpu:1 gets {' and '.join(faults)}"
    filters = node.config.get("jobsubmitplugins") or node.config.get("clifilterplugins")
    if faults and (filters or cluster.provider.site.job_options):
        raise NotApplicable(f"{complaint}. A submit filter may mean that: make it a [[policy]]")
    if faults:
        raise Wrong(complaint)


@needs(
    gpus=2,
    alone=True,
    having={"CPUs that are given out singly": lambda n: not n.is_given_by_socket},
)
def test_as_many_plain_jobs_fit_as_there_are_gpus(cluster, node):
    """With the site's defaults, jobs of --gres=gpu:1 can use all of a node's GPUs at once."""

    def is_doubtful(each):
        return how_many_fit(each)[0] < len(each.gpus) and not takes_all_memory(each)

    for each in with_doubtful_kinds(cluster, node, is_doubtful, alone=True):
        require_no_minimum(cluster, each)
        route = cluster.provider.route_to([each])
        gpus = each.gpus[: route.limits.gpus_of(each).number]
        types = [gpu.type if route.form.is_typed else None for gpu in gpus]
        first = started(cluster, each, gpu_type=types[0])
        if takes_all_memory(each) and first.allocation.memory >= each.memory:
            warn_of_memory(cluster)
            raise NotApplicable("with no default for memory, the first job takes all of it")
        # In order, so that the first one that finds no room is at the head of the queue.
        jobs = [first, *(plain_job(cluster, each, "sbatch", name) for name in types[1:])]
        if (fitting := len(list(itertools.takewhile(starts, jobs)))) < len(jobs):
            raise Wrong(
                f"only {fitting} jobs of --gres=gpu:1 fit on {each}, "
                f"which has {len(each.gpus)} GPUs. {why_few_fit(each)}"
            )

        assert len({job.devices for job in jobs}) == len(jobs)
        assert [len(job.devices) for job in jobs] == [1] * len(jobs)
        cluster.group.finish()


@any_partition
@needs(alone=True)
def test_job_of_all_gpus_and_its_step_see_each(cluster, node):
    """A job can have all of a node's GPUs, and so can its step."""
    job = cluster.salloc(gres=f"gpu:{len(node.gpus)}", node=node)

    assert job.allocation.gpus == all_gpus(node)
    assert job.step(ntasks=1, gres=f"gpu:{len(node.gpus)}").devices == all_gpus(node)


@any_partition
def test_step_of_more_gpus_than_the_node_has_never_runs(cluster, node):
    """A step cannot have a GPU that is not there."""
    step = cluster.salloc(gres="gpu:1", node=node).step(gres=f"gpu:{len(node.gpus) + 1}")

    with pytest.raises(Refused, match="Unable to create step"):
        step.started()


@any_partition
def test_job_of_more_gpus_than_the_node_has_never_runs(cluster, node):
    """A job cannot have a GPU that is not there."""
    job = cluster.srun(gres=f"gpu:{len(node.gpus) + 1}", node=node)

    try:
        assert is_refused(job, NO_SUCH_NODE) or job.is_waiting()
    except Forbidden as error:
        raise NotApplicable(f"the site's own limits come first: {error}") from None


@any_partition
@needs(types=1)
def test_job_that_names_a_type_gets_a_gpu_of_it(cluster, node):
    """--gres=gpu:TYPE:1 is served from that type, whichever others the node has."""
    room = fit.Room.free(replace(node, record=cluster.provider.last_seen[node.name]))
    is_content = cluster.provider.site.takes_what_is_free
    for name in [name for name in node.gpu_types if room.has("gpu", name).number or not is_content]:
        job = cluster.srun(gres=f"gpu:{name}:1", node=node)

        assert name in [node.gpus[gpu].type for gpu in job.devices]
        job.release()


@any_partition
@needs(nodes=2)
def test_two_node_job_sees_its_gpus_on_each(cluster, nodes):
    """A job on two nodes has a GPU on each, and each task sees its own node's."""
    job = cluster.srun(gres="gpu:1", nodes=nodes, ntasks=2)

    assert sorted(task.node.name for task in job.tasks) == sorted(node.name for node in nodes)
    for task in job.tasks:
        assert set() < set(task.devices) <= set(job.allocations[task.node.name].gpus)


@needs(shard=True, shape=sandbox_of("gpu:2,shard:16"), having=TWO_SHARES)
def test_shard_job_and_its_step_see_their_shards(cluster, node):
    """A job of a GPU's shards sees that GPU, and a step of half of them is told so."""
    whole = node.shares_per_gpu("shard")
    job = cluster.salloc(gres=f"shard:{whole}", node=node)

    assert seen(job.step(gres=f"shard:{whole // 2}")) == due(whole // 2, job, node)
