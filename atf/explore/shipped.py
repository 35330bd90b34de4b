"""Requests of the kinds that Slurm's changelog has fixes for, where more than two options meet.

They join the generated ones on the site of that name in `atf.explore.combinations`.
"""

_ENFORCED = "gres-flags=enforce-binding"

SHIPPED = {
    "plain": (
        "gpus=4 ntasks-per-gpu=1 cpus-per-task=4",
        "gpus=4 ntasks-per-gpu=2",
        "gpus=4 gpus-per-task=1 cpus-per-task=4 >",
        "gpus=4 ntasks=2",
        "gres=gpu:1 ntasks=4 cpus-per-task=3",
        "gres=gpu:2 ntasks=3 gpu-bind=single:2",
        "gres=gpu:2 nodes=2 ntasks=6 gpu-bind=single:2",
        "gpus=2 cpus-per-gpu=2 > gpus=1 ntasks=1 cpus-per-gpu=4",
        "gpus=2 ntasks=8 > gpus=1 ntasks=1 cpus-per-gpu=2",
        "gpus=4 nodes=2 > gpus=1 ntasks=1",
    ),
    "bound": (
        "gpus-per-node=3 nodes=2 cpus-per-gpu=1",
        "gres=gpu:2 nodes=1 ntasks-per-node=1 cpus-per-gpu=2",
        f"gpus-per-task=3 ntasks=1 {_ENFORCED}",
        f"gpus-per-task=4 ntasks=1 cpus-per-task=8 {_ENFORCED}",
        f"gpus=4 nodes=1 cpus-per-gpu=1 {_ENFORCED}",
        f"gpus=4 ntasks=1 sockets-per-node=2 {_ENFORCED}",
        f"gres=gpu:4 ntasks=2 ntasks-per-socket=2 sockets-per-node=2 {_ENFORCED}",
        f"gpus-per-task=2 nodes=2 ntasks=2 cpus-per-gpu=2 {_ENFORCED}",
    ),
    "types": (
        "gpus=a:2,b:1",
        "tres-per-task=gres/gpu:a:1,gres/gpu:b:1 ntasks=2 nodes=1",
        "gpus=a:2,b:2 nodes=2 >",
        "gpus=a:2 ntasks=2 > gpus=a:1 ntasks=1 cpus-per-gpu=1",
    ),
    "threads": (
        "gpus-per-task=1 ntasks=4 nodes=1 cpus-per-task=2 threads-per-core=1",
        "gpus-per-task=1 ntasks=8 cpus-per-task=2 threads-per-core=1",
        "gpus-per-task=1 ntasks=4 nodes=1 threads-per-core=1",
        "gres=gpu:2 ntasks-per-gpu=2 threads-per-core=1",
    ),
    "sockets": (
        "gres=gpu:1 nodes=1 ntasks=2 distribution=block:block",
        "gres=gpu:2 ntasks-per-gpu=2 distribution=block:block",
    ),
    "limits": (
        "gpus-per-task=1 ntasks=1 cpus-per-task=1 mem-per-cpu=2000",
        "gres=gpu:1 cpus-per-gpu=2 mem=5000",
        "gpus=2 cpus-per-gpu=1 mem=3000",
    ),
    "defaults": ("gpus=2 ntasks=1", "gres=gpu:1 ntasks=3 cpus-per-task=1 mem-per-cpu=2500"),
    "unlike": ("gpus=4", "gpus=5", "gpus=5 ntasks=2", "gpus=4 ntasks=2 cpus-per-task=8"),
    "bound-steps": tuple(
        f"gres=gpu:2 nodes=1 mincpus=8 > gres=gpu:1 ntasks=1 cpus-per-task=6 {sharing}"
        for sharing in ("exact", "overlap")
    ),
    "shards": (
        "tres-per-task=gres/shard:1 ntasks=4 nodes=1 cpus-per-task=2",
        "tres-per-task=gres/shard:2 ntasks=4",
    ),
}
