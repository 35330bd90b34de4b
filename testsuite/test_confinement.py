"""With task/cgroup and ConstrainDevices=yes, the kernel keeps a job to its own GPUs."""

from atf import NotApplicable, needs
from atf.jobs.devices import finish, readable_files, survey

pytestmark = needs(
    gpus=2, having={"task/cgroup and ConstrainDevices=yes": lambda node: node.confines_devices}
)


def check_confined(task, devices):
    """The task opens the files of these GPUs, and no other's. Returns the files that it cannot."""
    __tracebackhide__ = True
    node, files = task.node, set(finish(survey(task)).minors)
    if len(files) < len(node.gpus):
        raise NotApplicable(
            f"{node} shows {len(files)} device files for {len(node.gpus)} GPUs, as with MIG"
        )
    opened = finish(readable_files(task))
    if all(gpu.file for gpu in node.gpus):
        assert opened == {node.gpus[index].file for index in devices}
    # AutoDetect does not tell which file is which GPU, and may leave out a display's card.
    barred = files - opened
    assert len(barred) == len(node.gpus) - len(devices), f"{task} opens {sorted(opened)}"
    return barred


@needs(jobs=2)
def test_job_opens_its_own_gpu_only_and_counts_from_zero(launch, node):
    """Each of two jobs can open its own device file and no other, and knows it as number 0."""
    jobs = [launch(node=node, gres="gpu:1").started() for _ in range(2)]

    barred = []
    for job in jobs:
        (task,) = job.work()
        barred.append(check_confined(task, job.allocation.gpus))
        # `devices` fails unless the task's own variable counts from 0, or gives UUIDs.
        assert task.devices == job.allocation.gpus
    assert barred[0] != barred[1]


def test_batch_script_is_confined_too(cluster, node):
    """The script itself, outside any step, can open its job's GPU and no other."""
    job = cluster.sbatch(node=node, gres="gpu:1")

    check_confined(job.task, job.allocation.gpus)


@needs(cores=2)
def test_step_opens_only_its_part_of_the_job(cluster, node):
    """Two steps that split a job's GPUs can each open their own only."""
    job = cluster.sbatch(node=node, gres="gpu:2", ntasks=2, ntasks_per_core=1)
    steps = [job.step(gres="gpu:1", ntasks=1, exact=True).started() for _ in range(2)]

    first, second = (check_confined(step.task, step.devices) for step in steps)
    assert tuple(sorted(steps[0].devices + steps[1].devices)) == job.allocation.gpus
    assert first & second == check_confined(job.task, job.allocation.gpus)


@needs(mps=True)
def test_mps_job_opens_only_the_gpu_that_it_shares(cluster, node):
    """A share opens the GPU that it is a share of, and no other."""
    job = cluster.srun(node=node, gres="mps:1")

    check_confined(job.task, job.allocation.devices)


def test_job_without_a_gpu_opens_none(cluster, node):
    """A job that asks for no GPU cannot take one, whatever it does to its variables."""
    job = cluster.srun(node=node)

    check_confined(job.task, ())
