"""GPU steps: what a step inherits from its job, may ask for, and must wait for."""

import pytest

from atf import Refused, needs

from .support import (
    NO_STEP,
    OVERLAP,
    TWO_SOCKETS,
    all_gpus,
    asking,
    case,
    devices_by_node,
    gpus_by_socket,
    granted_by_node,
    is_refused,
    on_two_sockets,
    sandbox_of,
)

pytestmark = needs(gpus=2)


@pytest.mark.parametrize("option", ["gres", "gpus", "gpus_per_node"])
def test_step_inherits_the_devices_of_its_job(allocate, node, typed, option):
    """A step that names no GRES has all that its job asked for."""
    job = allocate(node=node, **asking(option, f"{typed}2"))

    assert job.step().devices == job.allocation.gpus


@needs(alone=True, whole_nodes_too=True)
def test_step_does_not_inherit_devices_that_came_with_exclusive(allocate, node):
    """GPUs that a job has only because it is exclusive go to steps that ask for them."""
    job = allocate(exclusive=True, node=node)
    plain = job.step(ntasks=1)
    assert plain.devices == ()
    plain.release()

    assert job.step(gres=f"gpu:{len(node.gpus)}", ntasks=1).devices == all_gpus(node)


def test_step_sees_only_the_devices_that_it_asked_for(allocate, node, typed):
    """A step of one GPU in a job of two sees one, and that one is the job's."""
    job = allocate(gres=f"gpu:{typed}2", node=node)
    step = job.step(gres=f"gpu:{typed}1")

    assert len(step.devices) == 1
    assert set(step.devices) < set(job.allocation.gpus)


@needs(types=2, gpus=4)
def test_typed_step_sees_the_device_of_its_type(allocate, node):
    """In a job of two types, a step of one type gets the GPU that has it."""
    names = node.gpu_types[:2]
    job = allocate(gres=",".join(f"gpu:{name}:1" for name in names), cpus=1, node=node)

    for name in reversed(names):
        step = job.step(gres=f"gpu:{name}:1", ntasks=1)
        assert [job.allocation.gpu_types[gpu] for gpu in step.devices] == [name]
        step.release()


@pytest.mark.parametrize("nothing", ["none", "gpu:0"])
def test_step_that_asks_for_nothing_sees_no_device(allocate, node, nothing):
    """--gres=none and a count of zero give a step no GPU."""
    job = allocate(gres="gpu:1", node=node)

    assert job.step(gres=nothing).devices == ()


def test_slurm_step_gres_none_gives_a_step_no_device(allocate, node):
    """SLURM_STEP_GRES=none does for every step what --gres=none does for one."""
    job = allocate(gres="gpu:1", node=node)
    show = ["srun", "sh", "-c", 'echo "${SLURM_STEP_GPUS-nothing}"']

    assert job.task.run(show).stdout == f"{job.allocation.gpus[0]}\n"
    assert job.task.run(["env", "SLURM_STEP_GRES=none", *show]).stdout == "nothing\n"


def test_gres_none_in_a_job_of_gpus_per_node(allocate, node, known_defect):
    """--gres=none also gives a step nothing when the job asked with --gpus-per-node."""
    step = allocate(gpus_per_node=1, node=node).step(gres="none")

    known_defect("step-gres-none-refused", shows=is_refused(step, NO_STEP))
    assert step.devices == ()


@needs(features=("a step's --gpus before its job's --gpus-per-node",))
def test_step_gpus_in_a_job_of_gpus_per_node(allocate, node):
    """A step's own --gpus counts, although the job asked with --gpus-per-node."""
    job = allocate(gpus_per_node=2, node=node)
    step = job.step(gpus=1, ntasks=1)

    assert len(step.devices) == 1


def test_step_of_more_gpus_than_its_job_is_refused(allocate, node, typed):
    """A step that asks for more GPUs than its job has is refused, and never runs."""
    step = allocate(gres=f"gpu:{typed}1", node=node).step(gres=f"gpu:{typed}2")

    with pytest.raises(Refused, match=NO_STEP):
        step.started()
    assert not step.has_run


def test_step_of_more_gpus_in_total_than_its_job_is_refused(cluster, node, known_defect):
    """The same holds for --gpus, which counts for the whole step. It does not wait for ever."""
    step = cluster.salloc(gres="gpu:1", node=node).step(gpus=2)

    refused = is_refused(step, NO_STEP)
    known_defect("step-beyond-job-waits", shows=not refused and not step.has_run)
    assert refused


def test_gpu_step_in_a_job_without_gpus_is_refused(allocate, node):
    """A job that has no GPU has none to give to a step."""
    with pytest.raises(Refused, match=NO_STEP):
        allocate(node=node).step(gres="gpu:1").started()


@needs(cores=3)
def test_steps_have_different_devices_and_one_too_many_waits(allocate, node, typed):
    """Steps that run at once have different GPUs. One that finds none free waits for one."""
    core = node.threads
    job = allocate(gres=f"gpu:{typed}2", node=node, cpus=3 * core)
    first, second = (job.step(gres=f"gpu:{typed}1", cpus=core).started() for _ in "ab")
    assert tuple(sorted(first.devices + second.devices)) == job.allocation.gpus
    # There is room for a third step, so what it waits for below can only be a GPU.
    job.step(gres="none", cpus=core).release()

    third = job.step(gres=f"gpu:{typed}1", cpus=core)
    assert third.is_waiting()

    second.release()
    assert third.devices == second.devices


@needs(cores=2)
def test_exact_steps_run_side_by_side(allocate, node, typed):
    """With --exact a step takes no more CPUs than it needs, so that another fits beside it."""
    job = allocate(gres=f"gpu:{typed}2", node=node, ntasks=2 * node.threads)
    steps = [job.step(gres=f"gpu:{typed}1", ntasks=1, exact=True) for _ in "ab"]

    assert sorted(step.devices for step in steps) == [(gpu,) for gpu in job.allocation.gpus]


@OVERLAP
def test_overlapping_steps_see_the_same_devices(allocate, node, typed):
    """A step with --overlap shares the GPUs that another holds, and does not wait."""
    job = allocate(gres=f"gpu:{typed}2", node=node)
    steps = [job.step().started(), job.step(overlap=True, mem=0)]

    assert [step.devices for step in steps] == [job.allocation.gpus] * 2


@pytest.mark.parametrize("option", ["gpus", "gpus_per_node"])
@needs(nodes=2)
def test_step_takes_a_subset_on_each_node(allocate, nodes, option):
    """--gpus counts for the whole step and --gpus-per-node per node, as they do for a job."""
    job = allocate(nodes=nodes, **{option: 4 if option == "gpus" else 2})
    step = job.step(nodes=2, ntasks=2, **{option: 2 if option == "gpus" else 1})

    assert {task.node: len(task.devices) for task in step.tasks} == dict.fromkeys(nodes, 1)


@needs(nodes=2)
def test_step_on_one_node_sees_that_nodes_devices(allocate, nodes):
    """A step on one of its job's nodes has the job's GPUs there."""
    job = allocate(gres="gpu:1", nodes=nodes)
    step = job.step(node=nodes[1], ntasks=1)

    assert devices_by_node(step.tasks) == {nodes[1].name: granted_by_node(job)[nodes[1].name]}


@needs(cpus=2)
def test_gpus_per_task_on_a_step(allocate, node, typed, known_defect):
    """A step's --gpus-per-task gives each of its tasks a GPU of its own."""
    job = allocate(gpus=f"{typed}2", node=node, ntasks=2)
    step = job.step(gpus_per_task=f"{typed}1", ntasks=2)

    devices = sorted(task.devices for task in step.tasks)
    if typed:
        known_defect("typed-gpus-per-task-hides-devices", shows=devices == [(), ()])
        known_defect("typed-gpus-per-task-unbound", shows=devices == [job.allocation.gpus] * 2)
    assert devices == [(gpu,) for gpu in job.allocation.gpus]


@pytest.mark.parametrize(
    "asked",
    [
        pytest.param({"gpus_per_task": 2}, id="gpus-per-task"),
        case({"tres_per_task": "gres/gpu:2"}, id="tres-per-task", features=("--tres-bind",)),
    ],
)
@needs(gpus=4, cpus=2)
def test_gpus_per_task_of_a_step_overrides_its_jobs(cluster, node, asked, known_defect):
    """In a job of two GPUs for each task, a step of one for each binds each task to its own."""
    job = cluster.sbatch(node=node, ntasks=2, **asked)
    tasks = job.step(gpus_per_task=1, ntasks=2).tasks
    told = sorted(len(task.listed(task.device_variable)) for task in tasks)

    by_the_jobs_count = [2, 2] if node.confines_devices else [1, 2]
    known_defect("step-keeps-binding-of-job", shows=told == by_the_jobs_count)
    assert told == [1, 1]
    assert tasks[0].devices != tasks[1].devices


@needs(nodes=3)
def test_step_can_ask_for_fewer_gpus_than_its_job_has_nodes(cluster, nodes, known_defect):
    """A step of --gpus=1 need not say how many of its job's nodes it wants, and has one GPU."""
    job = cluster.salloc(nodes=nodes, gres="gpu:2")
    result = job.task.run(["srun", "--gpus=1", "sh", "-c", 'echo "$SLURM_GPUS_ON_NODE"'])

    known_defect("step-of-few-gpus-refused", shows=NO_STEP in result.stderr)
    assert result.stdout.split() == ["1"], result.stderr


@needs(cores=4)
def test_ntasks_per_gpu_on_a_step(allocate, node):
    """A step's --ntasks-per-gpu puts that many tasks on each GPU."""
    job = allocate(gpus=2, node=node, ntasks=4)
    step = job.step(ntasks_per_gpu=2, ntasks=4)

    expected = [(gpu,) for gpu in job.allocation.gpus for _ in "ab"]
    assert sorted(task.devices for task in step.tasks) == expected


@needs(cores=4)
def test_cpus_per_gpu_on_a_step(allocate, node, known_defect):
    """A step's --cpus-per-gpu takes just those CPUs, so that another fits beside it."""
    each = 2 * node.threads
    job = allocate(gres="gpu:2", node=node, ntasks=2 * each)
    steps = [job.step(gres="gpu:1", cpus_per_gpu=each, ntasks=1)]
    has_all = steps[0].task.env["SLURM_CPUS_ON_NODE"] == str(len(job.allocation.cpus))
    known_defect("step-cpus-per-gpu-ignored", shows=has_all)
    steps.append(job.step(gres="gpu:1", cpus_per_gpu=each, ntasks=1))

    assert [step.task.env["SLURM_CPUS_ON_NODE"] for step in steps] == [str(each)] * 2
    assert sorted(step.devices for step in steps) == [(gpu,) for gpu in job.allocation.gpus]


@needs(cores=2, shape=TWO_SOCKETS, having={"memory as a resource": lambda node: node.tracks_memory})
def test_mem_per_gpu_on_a_step(allocate, node):
    """A step's --mem-per-gpu takes that much of its job's memory, and waits until it is free."""
    core = node.threads
    job = allocate(gres="gpu:2", mem_per_gpu=200, node=node, cpus=2 * core)
    steps = [job.step(gres="gpu:1", mem_per_gpu=200, cpus=core).started() for _ in "ab"]
    steps[1].release()

    greedy = job.step(gres="gpu:1", mem_per_gpu=300, cpus=core)
    assert greedy.is_waiting()

    steps[0].release()
    assert len(greedy.devices) == 1


@needs(shape=TWO_SOCKETS, having=on_two_sockets(each=1), alone=True)
def test_gpus_per_socket_on_a_step(allocate, node):
    """A step inherits --gpus-per-socket, and has a GPU of each socket."""
    job = allocate(gpus_per_socket=1, sockets_per_node=2, cpus=2 * node.threads, node=node)
    devices = set(job.step(gpus_per_socket=1, sockets_per_node=2, ntasks=1).devices)

    assert [len(devices & set(gpus)) for gpus in gpus_by_socket(node).values()] == [1, 1]


@needs(
    shape=sandbox_of(
        "gpu:4",
        *(f"Name=gpu File={{dev}}/gpu{index} Cores={index}" for index in range(4)),
        sockets=6,
        settings={"SelectTypeParameters": "CR_Socket_Memory"},
    ),
    having={"GPUs on several sockets by Cores=": lambda node: len(gpus_by_socket(node)) > 1},
)
def test_step_has_its_jobs_devices_on_other_sockets_too(cluster, node, known_defect):
    """A step of one task has all of its job's GPUs, whichever sockets they belong to."""
    job = cluster.sbatch(gpus_per_node=len(node.gpus), ntasks=1, node=node, mem=200)
    step = job.step(overlap=True, ntasks=1, mem=0)

    loses_some = bool(step.devices) and set(step.devices) < set(all_gpus(node))
    known_defect("step-loses-gpu-of-other-socket", shows=loses_some)
    assert step.devices == all_gpus(node)


@needs(
    features=("--stepmgr",),
    shape=sandbox_of("gpu:2", count=2, settings={"PrologFlags": "Contain"}),
    sandbox="PrologFlags=Contain",
)
def test_step_manager_gives_each_step_its_own_gpus(cluster):
    """Steps that a node manages for the controller have different GPUs, and give them back."""
    job = cluster.sbatch(gres="gpu:2", nodes=2, ntasks_per_node=2, stepmgr=True)
    first, second = (job.step(gres="gpu:1", cpus=1).started() for _ in "ab")
    freed, kept = devices_by_node(first.tasks), devices_by_node(second.tasks)
    first.release()

    assert devices_by_node(job.step(gres="gpu:1", cpus=1).tasks) == freed != kept


@needs(features=("--external-launcher",))
def test_external_launcher_has_all_gpus_and_takes_none(cluster, node):
    """The step of an MPI's own launcher sees the job's GPUs, and another can still have them."""
    job = cluster.salloc(gres="gpu:2", node=node)
    launcher = job.step(external_launcher=True, overlap=True).started()

    assert launcher.devices == job.step(gres="gpu:2").devices == job.allocation.gpus
