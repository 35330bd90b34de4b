"""With task/cgroup and ConstrainDevices=yes, the kernel keeps a job to its own GPUs."""

from atf import needs

pytestmark = needs(
    gpus=2,
    having={
        "task/cgroup and ConstrainDevices=yes": lambda node: node.confines_devices,
        "File= for its GPUs in a gres.conf that can be read here": (
            lambda node: all(gpu.file for gpu in node.gpus)
        ),
    },
)

# In a subshell, since sh exits when a redirection of `:` fails.
PRINT_THOSE_THAT_OPEN = 'for file; do if (: <"$file") 2>/dev/null; then echo "$file"; fi; done'


def files_that_open(task):
    files = [gpu.file for gpu in task.node.gpus]
    result = task.run(["sh", "-c", PRINT_THOSE_THAT_OPEN, "sh", *files])
    assert result.ok, str(result)
    return set(result.stdout.splitlines())


def files_of(node, devices):
    return {node.gpus[index].file for index in devices}


@needs(jobs=2)
def test_job_opens_its_own_gpu_only_and_counts_from_zero(launch, node):
    """Each of two jobs can open its own device file and no other, and knows it as number 0."""
    jobs = [launch(node=node, gres="gpu:1").started() for _ in range(2)]

    for job in jobs:
        (task,) = job.work()
        assert files_that_open(task) == files_of(node, job.allocation.gpus)
        # `devices` fails unless the task's own variable counts from 0, or gives UUIDs.
        assert task.devices == job.allocation.gpus


def test_batch_script_is_confined_too(cluster, node):
    """The script itself, outside any step, can open its job's GPU and no other."""
    job = cluster.sbatch(node=node, gres="gpu:1")

    assert files_that_open(job.task) == files_of(node, job.allocation.gpus)


@needs(cores=2)
def test_step_opens_only_its_part_of_the_job(cluster, node):
    """Two steps that split a job's GPUs can each open their own only."""
    job = cluster.sbatch(node=node, gres="gpu:2", ntasks=2, ntasks_per_core=1)
    steps = [job.step(gres="gpu:1", ntasks=1, exact=True).started() for _ in range(2)]

    for step in steps:
        assert files_that_open(step.task) == files_of(node, step.devices)
    assert tuple(sorted(steps[0].devices + steps[1].devices)) == job.allocation.gpus


@needs(mps=True)
def test_mps_job_opens_only_the_gpu_that_it_shares(cluster, node):
    """A share opens the GPU that it is a share of, and no other."""
    job = cluster.srun(node=node, gres="mps:1")

    assert files_that_open(job.task) == files_of(node, job.allocation.devices)


def test_job_without_a_gpu_opens_none(cluster, node):
    """A job that asks for no GPU cannot take one, whatever it does to its variables."""
    job = cluster.srun(node=node)

    assert files_that_open(job.task) == set()
