"""Binding: which task sees which GPU, and which CPUs and GPUs go together."""

import itertools
import os

import pytest

from atf import NotApplicable, Sandbox, needs
from atf.slurm.releases import supports

from .support import (
    DEVICE_VARIABLES,
    EQUALLY_NEAR,
    TWO_SOCKETS,
    all_gpus,
    asking,
    case,
    gpus_by_socket,
    on_two_sockets,
    sandbox_of,
    sockets_of,
)

pytestmark = needs(having=DEVICE_VARIABLES)


@pytest.fixture
def bound(cluster):
    """Checks what tasks see against what their binding promises."""

    def bound(tasks, expected, *, unbound):
        __tracebackhide__ = True
        devices = [task.devices for task in tasks]
        if len(tasks) == 1 and not supports(cluster.version, "binding in a step of one task"):
            expected = [unbound]
        assert devices == expected

    return bound


def binding(form, *by_task):
    gpus = max(2, 1 + max(gpu for devices in by_task for gpu in devices))
    gpus = 4 if gpus > 2 else gpus  # fewer kinds of sandbox to start
    return case(form, list(by_task), id=f"{form}-n{len(by_task)}", gpus=gpus, cpus=len(by_task))


MAPS = [
    binding("map_gpu:1", (1,)),
    binding("map_gpu:1,0", (1,), (0,)),
    binding("map_gpu:1,0", (1,), (0,), (1,)),
    binding("map_gpu:1*2,0", (1,), (1,), (0,), (1,)),
    binding("map_gpu:3,1,2,0", (3,), (1,), (2,), (0,)),
    binding("verbose,map_gpu:1,0", (1,), (0,)),
    binding("mask_gpu:0x2", (1,)),
    binding("mask_gpu:0x3,0x1", (0, 1), (0,)),
    binding("mask_gpu:0x2,0x1", (1,), (0,), (1,)),
    binding("mask_gpu:0x2*2,0x3", (1,), (1,), (0, 1)),
    binding("mask_gpu:0xA,0x5", (1, 3), (0, 2)),
]


@pytest.mark.parametrize("command", ["srun", "salloc"])
@pytest.mark.parametrize(("form", "expected"), MAPS)
def test_map_and_mask_bind_the_devices_that_they_name(
    cluster, node, command, form, expected, bound
):
    """Tasks take the entries of a list in turn. It repeats, and `*N` repeats one entry."""
    # With all GPUs of the node, numbers mean the same whether or not devices are confined.
    options = {"gres": f"gpu:{len(node.gpus)}", "ntasks": len(expected), "gpu_bind": form}
    job = getattr(cluster, command)(node=node, **options)

    bound(job.work(), expected, unbound=all_gpus(node))


@needs(gpus=2, cpus=2)
def test_binding_given_to_sbatch_reaches_its_steps(cluster, node):
    """--gpu-bind of a batch job applies to the steps that it launches."""
    job = cluster.sbatch(gres=f"gpu:{len(node.gpus)}", ntasks=2, gpu_bind="map_gpu:1,0", node=node)

    assert [task.devices for task in job.work()] == [(1,), (0,)]


@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.parametrize("form", [None, "none"], ids=["default", "none"])
@needs(gpus=2, cpus=3)
def test_unbound_tasks_each_see_all_devices(cluster, node, typed, form, tasks, known_defect):
    """Without binding, every task sees all GPUs that its step has on the node."""
    job = cluster.srun(gres=f"gpu:{typed}2", ntasks=tasks, gpu_bind=form, node=node)

    devices = [task.devices for task in job.tasks]
    if form and tasks > 1:
        known_defect("gpu-bind-none-hides-devices", shows=devices == [()] * tasks)
    assert devices == [job.allocation.gpus] * tasks


@needs(gpus=2, cpus=2)
def test_none_turns_off_the_binding_of_gpus_per_task(launch, node, known_defect):
    """--gpus-per-task binds unless --gpu-bind says otherwise."""
    job = launch(gpus_per_task=1, ntasks=2, gpu_bind="none", node=node)

    devices = [task.devices for task in job.work()]
    known_defect("gpu-bind-none-hides-devices", shows=devices == [(), ()])
    assert devices == [job.allocation.gpus] * 2


@pytest.mark.parametrize(
    ("each", "tasks"),
    [
        case(1, 1, id="1-n1", gpus=2),
        case(1, 2, id="1-n2", gpus=2, cpus=2),
        case(2, 2, id="2-n2", gpus=4, cpus=2),
    ],
)
def test_per_task_binds_that_many_devices_to_each_task(cluster, node, typed, each, tasks, bound):
    """per_task:N gives each task N GPUs that no other task sees."""
    gres = f"gpu:{typed}{max(2, each * tasks)}"
    job = cluster.srun(gres=gres, ntasks=tasks, gpu_bind=f"per_task:{each}", node=node)

    gpus = job.allocation.gpus
    in_order = sorted(job.tasks, key=lambda task: task.devices)
    bound(in_order, [gpus[n * each : (n + 1) * each] for n in range(tasks)], unbound=gpus)


@pytest.mark.parametrize(("each", "tasks"), [(1, 1), (1, 2), (2, 4)])
@needs(
    gpus=2,
    cpus=4,
    having=EQUALLY_NEAR,
)
def test_single_puts_that_many_tasks_on_each_device(cluster, node, typed, each, tasks, bound):
    """single:N binds every task to one GPU, and N tasks in a row to the same."""
    job = cluster.srun(gres=f"gpu:{typed}2", ntasks=tasks, gpu_bind=f"single:{each}", node=node)

    gpus = job.allocation.gpus
    bound(job.tasks, [(gpus[rank // each],) for rank in range(tasks)], unbound=gpus)


a_cpu_on_each_socket = needs(
    shape=sandbox_of(
        "gpu:4",
        "Name=gpu File={dev}/gpu[0-1] Cores=0",
        "Name=gpu File={dev}/gpu[2-3] Cores=1",
        cpus=2,
        sockets=2,
        settings={"SelectTypeParameters": "CR_Core", "TaskPlugin": "task/affinity"},
    ),
    having={
        **on_two_sockets(each=1),
        "task/affinity": lambda node: "affinity" in node.config.get("taskplugin", ""),
    },
    alone=True,
)


def pinned_to_sockets(cluster, node, tasks, gpu_bind):
    """Tasks that run on the socket of their rank, in a job of all GPUs."""
    if isinstance(cluster.provider, Sandbox) and len(os.sched_getaffinity(0)) < max(
        2, os.cpu_count()
    ):
        raise NotApplicable("needs the use of all of this machine's CPUs, and at least 2")
    job = cluster.salloc(exclusive=True, gres=f"gpu:{len(node.gpus)}", node=node)
    pinning = {"cpus": 1, "distribution": "block:cyclic", "cpu_bind": "cores"}
    return job.step(ntasks=tasks, gpu_bind=gpu_bind, **pinning).tasks


@pytest.mark.parametrize("tasks", [1, 2])
@a_cpu_on_each_socket
def test_closest_binds_the_devices_of_each_tasks_socket(cluster, node, tasks, bound):
    """closest gives a task the GPUs whose Cores= it runs on."""
    pinned = pinned_to_sockets(cluster, node, tasks, "closest")

    by_socket = gpus_by_socket(node)
    bound(pinned, [by_socket[rank] for rank in range(tasks)], unbound=all_gpus(node))


@a_cpu_on_each_socket
@needs(sandbox="tasks that are sure to run on the cores that Slurm names")
def test_single_binds_a_device_of_each_tasks_socket(cluster, node):
    """single is like closest, but gives a task only one of those GPUs."""
    pinned = pinned_to_sockets(cluster, node, 2, "single:1")

    for task, own in zip(pinned, gpus_by_socket(node).values(), strict=True):
        assert task.devices in [(gpu,) for gpu in own]


def socket_of_gpus(job, node):
    gpus = set(job.allocation.gpus)
    return sorted(socket for socket, own in gpus_by_socket(node).items() if gpus & set(own))


@needs(shape=TWO_SOCKETS, having=on_two_sockets(each=1), jobs=2)
def test_enforce_binding_gives_cpus_of_the_devices_socket(launch, cluster, node):
    """With enforce-binding, a job's CPUs are among its GPUs' Cores=, on either socket."""
    options = {"gres_flags": "enforce-binding", "node": node}
    first = cluster.srun(gres=f"gpu:{len(gpus_by_socket(node)[0])}", **options).started()
    second = launch(gres="gpu:1", **options)

    for job in (first, second):
        assert sockets_of(job.allocation, node) == socket_of_gpus(job, node)


@needs(
    shape=TWO_SOCKETS,
    alone=True,
    having={
        **on_two_sockets(each=1),
        "cores as the unit, 2 to a socket": lambda node: node.max_jobs == node.cores >= 4,
        "no default for CPUs per GPU": lambda node: (
            "DefCpuPerGPU" not in node.config.get("jobdefaults", "")
        ),
    },
)
def test_enforce_binding_adds_no_cpus(cluster, node, known_defect):
    """enforce-binding narrows the choice of CPUs. A job that asks for one still gets one core."""
    cpus = len(
        cluster.salloc(gres="gpu:1", gres_flags="enforce-binding", node=node).allocation.cpus
    )

    known_defect("enforce-binding-takes-whole-socket", shows=cpus == node.cpus // 2)
    assert cpus <= node.threads


@pytest.fixture
def free_gpu_has_no_free_cpu(cluster, node):
    """The job that has all CPUs of the one socket that still has a free GPU."""
    options = {"gres_flags": "enforce-binding", "node": node, "ntasks": 1}
    hog = cluster.salloc(gres="gpu:1", cpus=node.cpus // 2, **options)
    (socket,) = socket_of_gpus(hog, node)
    for _ in gpus_by_socket(node)[1 - socket]:
        cluster.salloc(gres="gpu:1", cpus=1, **options).started()
    return hog


crowded_socket = needs(
    shape=TWO_SOCKETS,
    jobs=4,
    having={
        **on_two_sockets(each=2),
        "no CPUs set aside": lambda node: node.cpus == node.record.number("CPUTot"),
        "more cores on a socket than GPUs": lambda node: (
            node.max_jobs // 2 > max(map(len, gpus_by_socket(node).values()))
        ),
    },
)


@crowded_socket
def test_enforce_binding_waits_for_cpus_of_the_devices_socket(
    cluster, node, free_gpu_has_no_free_cpu
):
    """With enforce-binding, a job waits rather than take CPUs of the other socket."""
    cluster.salloc(node=node).release()  # there is a free CPU
    job = cluster.srun(gres="gpu:1", gres_flags="enforce-binding", node=node)
    assert job.is_waiting()

    free_gpu_has_no_free_cpu.release()
    assert sockets_of(job.allocation, node) == socket_of_gpus(job, node)


@crowded_socket
def test_disable_binding_takes_cpus_of_any_socket(cluster, node, free_gpu_has_no_free_cpu):
    """With disable-binding, the same job runs at once, on CPUs of the other socket."""
    job = cluster.salloc(gres="gpu:1", gres_flags="disable-binding", node=node)

    (socket,) = socket_of_gpus(job, node)
    assert sockets_of(job.allocation, node) == [1 - socket]


@needs(
    nodes=2,
    shape=sandbox_of(
        "gpu:6",
        "Name=gpu File={dev}/gpu[0-2] Cores=0-7",
        "Name=gpu File={dev}/gpu[3-5] Cores=8-15",
        count=2,
        cpus=32,
        sockets=2,
        threads=2,
        settings={"SelectTypeParameters": "CR_Core"},
    ),
    having=on_two_sockets(each=3),
    cores=12,
    alone=True,
)
def test_enforce_binding_with_cpus_per_gpu(cluster, nodes, known_defect):
    """The CPUs that --cpus-per-gpu adds also lie on the GPUs' socket."""
    job = cluster.salloc(
        nodes=nodes, ntasks=2, gpus_per_task=3, cpus_per_gpu=2, gres_flags="enforce-binding"
    )

    for node in nodes:
        allocation = job.allocations[node.name]
        near = [s for s, own in gpus_by_socket(node).items() if set(own) & set(allocation.gpus)]
        strays = len(near) == 1 and sockets_of(allocation, node) == [0, 1]
        known_defect("enforce-binding-wrong-socket", shows=strays)
        assert sockets_of(allocation, node) == near


def link(node, first, second):
    return node.gpus[first].links[second]


def linked(option, *, cores):
    links = ["-1,0,2,0", "0,-1,0,2", "2,0,-1,0", "0,2,0,-1"]
    lines = (
        f"Name=gpu File={{dev}}/gpu{index} Links={row}" + " Cores=0-5" * cores
        for index, row in enumerate(links)
    )
    label = "with" if cores else "without"
    return case(
        option,
        id=f"{option}-{label}-cores",
        shape=sandbox_of("gpu:4", *lines),
        having={f"GPUs {label} Cores=": lambda node: bool(node.gpus[0].cores) == cores},
    )


@pytest.mark.parametrize(
    "option",
    [linked(option, cores=cores) for option in ("gres", "gpus") for cores in (True, False)],
)
@needs(
    gpus=3,
    alone=True,
    having={
        "Links= that differ among GPUs of one socket": lambda node: (
            all(len(set(gpu.links)) > 2 for gpu in node.gpus)
            and len({gpu.cores for gpu in node.gpus}) == 1
        )
    },
)
def test_better_linked_devices_are_given_together(cluster, node, option, known_defect):
    """A job of two GPUs on an idle node gets a pair with the most links between them."""
    job = cluster.srun(node=node, **asking(option, "2"))

    best = max(link(node, *pair) for pair in itertools.combinations(all_gpus(node), 2))
    just_the_first_two = job.allocation.gpus == (0, 1) and link(node, 0, 1) < best
    if not node.gpus[0].cores:
        known_defect("links-ignored-without-cores", shows=just_the_first_two)
    elif option == "gres":
        worst = min(count for count in node.gpus[job.allocation.gpus[0]].links if count >= 0)
        known_defect("links-ignored-per-node", shows=link(node, *job.allocation.gpus) == worst)
    assert link(node, *job.allocation.gpus) == best
