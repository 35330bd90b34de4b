"""Network cards: a job gets those beside its GPUs, and each task is told its own."""

from atf import needs

from .support import sandbox_of

pytestmark = needs(
    shape=sandbox_of(
        "gpu:2,nic:2",
        "Name=gpu File={dev}/gpu0 Cores=0-3",
        "Name=gpu File={dev}/gpu1 Cores=4-7",
        "Name=nic File={dev}/nic0 Cores=0-3",
        "Name=nic File={dev}/nic1 Cores=4-7",
        cpus=8,
        sockets=2,
        settings={"SelectTypeParameters": "CR_Core"},
    ),
    sandbox="a GPU and a NIC on each socket",
)


def told(cluster, *options):
    """The numbers of each task's GPU and NIC. Gates report no variable of NICs."""
    show = "echo $CUDA_VISIBLE_DEVICES $OMPI_MCA_btl_openib_if_include"
    argv = ["srun", "--immediate=5", *options, "sh", "-c", show]
    cluster.history.note(argv)
    result = cluster.slurm.run(argv)
    if not result.ok:
        raise result.answer.error("a job of a GPU and a NIC")
    return sorted(line.replace("mlx4_", "") for line in result.stdout.splitlines())


def test_bound_job_gets_the_nic_beside_its_gpu(cluster):
    """With enforce-binding, the free GPU comes with the NIC of its own socket."""
    (taken,) = cluster.srun(gres="gpu:1", cpus=1, ntasks=1).allocation.gpus

    seen = told(cluster, "--gres=gpu:1,nic:1", "--ntasks=1", "--gres-flags=enforce-binding")

    assert seen == [f"{1 - taken} {1 - taken}"]


@needs(features=("--tres-bind for a GRES that is not accounted",))
def test_each_task_is_bound_to_a_gpu_and_a_nic(cluster):
    """--tres-bind maps each kind of device by its own list."""
    bind = "--tres-bind=gres/gpu:map:0,1+gres/nic:map:1,0"

    assert told(cluster, "--gres=gpu:2,nic:2", "--ntasks=2", bind) == ["0 1", "1 0"]
