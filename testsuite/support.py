"""What the tests expect by the contract, and the sandboxes and conditions that several share."""

import re

import pytest

from atf import NodeShape, Refused, Shape, needs
from atf.cluster.polling import ticks

# Slurm's words for a refusal, the same in all versions.
INVALID_GRES = r"Invalid generic resource \(gres\) specification"
NO_SUCH_NODE = "Requested node configuration is not available"
NO_STEP = "Unable to create step"


def percent(shares, of):
    """The contract's rule for MPS: rounded down, and never below 1."""
    return max(1, shares * 100 // of)


def seen(holder):
    """What a task, or the only task of a job or step, is told about its share of a GPU."""
    task = getattr(holder, "task", holder)
    return {"devices": task.devices, "percentage": task.percentage, "shards": task.shards}


def due(shares, job, node):
    """What `shares` of the job's GPU on this node must look like from inside."""
    allocation = job.allocations[node.name]
    (gpu,) = allocation.shares
    return {
        "devices": (gpu,),
        "percentage": percent(shares, of=node.shares[gpu]) if allocation.kind == "mps" else None,
        "shards": shares if allocation.kind == "shard" else None,
    }


def is_refused(holder, words):
    """Whether Slurm turns a job or step down with these words. Other words fail the test.

    `sbatch` refuses at once, so for a batch job give the call that submits it.
    """
    try:
        holder() if callable(holder) else holder.is_waiting()
    except Refused as refusal:
        if re.search(words, str(refusal)):
            return True
        raise
    return False


def asking(option, *amounts):
    """A request by `gres`, `gpus` or `gpus_per_node` for amounts such as `2` or `a100:2`."""
    return {option: ",".join("gpu:" * (option == "gres") + amount for amount in amounts)}


def devices_by_node(tasks):
    """The GPUs that the tasks on each node see between them."""
    names = {task.node.name for task in tasks}
    return {
        name: tuple(
            sorted({gpu for task in tasks if task.node.name == name for gpu in task.devices})
        )
        for name in names
    }


def granted_by_node(job):
    return {name: allocation.gpus for name, allocation in job.allocations.items()}


def all_gpus(node):
    return tuple(range(len(node.gpus)))


def sandbox_of(gres, *gres_conf, count=1, settings=None, scripts=None, **node):
    """A shape of like nodes. Without lines for gres.conf, they follow from `gres`."""
    nodes = NodeShape(count=count, gres=gres, gres_conf=gres_conf or None, **node)
    return Shape((nodes,), settings=settings or {}, scripts=scripts or {})


def case(*values, id, **what):
    """One case of a parametrised test, with needs of its own."""
    return pytest.param(*values, id=id, marks=needs(**what))


def gpus_by_socket(node):
    """The GPUs whose `Cores=` is exactly one socket, by that socket. Empty unless all are so."""
    size = node.record.number("CoresPerSocket")
    sockets = {}
    for gpu in node.gpus:
        socket = gpu.cores[0] // size if gpu.cores else 0
        if gpu.cores != tuple(range(socket * size, (socket + 1) * size)):
            return {}
        sockets[socket] = (*sockets.get(socket, ()), gpu.index)
    return sockets


def sockets_of(allocation, node):
    cpus_per_socket = node.record.number("CoresPerSocket") * node.threads
    return sorted({cpu // cpus_per_socket for cpu in allocation.cpus})


def on_two_sockets(each):
    """The condition that each of a node's two sockets has at least `each` GPUs of its own."""

    def holds(node):
        sockets = gpus_by_socket(node)
        return node.sockets == len(sockets) == 2 and min(map(len, sockets.values())) >= each

    return {f"2 sockets that gres.conf gives {each} GPUs each by Cores=": holds}


TWO_SOCKETS = sandbox_of(
    "gpu:4",
    "Name=gpu File={dev}/gpu[0-1] Cores=0-3",
    "Name=gpu File={dev}/gpu[2-3] Cores=4-7",
    count=2,
    cpus=8,
    sockets=2,
    settings={"SelectTypeParameters": "CR_Core_Memory"},
)

EVERY_GPU_SHARED = {"shares on every GPU": lambda node: all(node.shares)}
EVEN_SHARES = {"as many shares on every GPU": lambda node: len(set(node.shares)) == 1}
TWO_SHARES = {"2 shares per GPU": lambda node: node.shares_per_gpu(node.sharing) >= 2}
ONE_GPU_PER_REQUEST = {
    "MULTIPLE_SHARING_GRES_PJ off": lambda node: (
        not node.has_setting("SelectTypeParameters", "MULTIPLE_SHARING_GRES_PJ")
    )
}
EQUALLY_NEAR = {
    "GPUs that are equally near all CPUs": lambda node: (
        node.sockets == 1 or not any(item.sockets for item in node.record.gres)
    )
}
DEVICE_VARIABLES = {"a variable for visible devices": lambda node: node.device_variables}


def soon(condition):
    """Whether it comes true within some passes of the scheduler."""
    return any(condition() for _ in ticks(20, first=0.1, longest=0.3))


def scontrol(cluster, *words):
    """Changes something, and fails the test if Slurm will not."""
    cluster.history.note(["scontrol", *words])
    result = cluster.slurm.run(["scontrol", *words])
    assert result.ok, result.stderr


def edit(cluster, name, old, new):
    """Changes one of a sandbox's files, such as slurm.conf."""
    conf = cluster.provider.path / name
    conf.write_text(conf.read_text().replace(old, new))


def recording_scripts(gres, count=1):
    """Needs a Prolog and an Epilog that record what they are `told`."""
    record = 'env >"$0.$SLURM_JOB_ID.$SLURMD_NODENAME"'
    shape = sandbox_of(gres, count=count, scripts={"Prolog": record, "Epilog": record})
    return needs(shape=shape, sandbox="a Prolog and an Epilog that record what they see")


def told(script, cluster, job, node, names):
    lines = (cluster.provider.path / f"{script}.{job.id}.{node}").read_text().splitlines()
    env = dict(line.partition("=")[::2] for line in lines)
    return [env.get(name) for name in names]


OVERLAP = needs(features=("GRES that --overlap shares",))
COUNTS_CHECKED = needs(features=("checks of GRES counts under config_overrides",))
