"""Records the output that the parsers are tested on. Run it once with each version of Slurm."""

import sys
from pathlib import Path

from atf import Cluster, NodeShape, Sandbox, Shape

TYPED = NodeShape(
    count=1,
    gres="gpu:a100:2,gpu:1g.10gb:1,mps:500,bandwidth:4K",
    cpus=8,
    sockets=2,
    threads=2,
    features="ib,big",
    gres_conf=(
        "Name=gpu Type=a100 File={dev}/gpu[0-1] Cores=0-1",
        "Name=gpu Type=1g.10gb File={dev}/gpu2 Cores=2-3",
        "Name=mps File={dev}/gpu[0-1] Count=200",
        "Name=mps File={dev}/gpu2 Count=300",
    ),
)
SHAPE = Shape((NodeShape(), TYPED, NodeShape(count=1, gres="gpu:1")))
REASON = "fan 2: State=IDLE, see ticket"


def record(folder):
    with Sandbox(SHAPE) as sandbox, Cluster(sandbox) as cluster:
        folder = folder / str(cluster.version)
        folder.mkdir(parents=True, exist_ok=True)
        n1, n2, n3, _ = cluster.nodes.values()
        sandbox.slurm.run(["scontrol", "update", "node=n4", "state=drain", f"reason={REASON}"])
        cluster.salloc(gres="gpu:1", nodes=[n1, n2]).started()
        shared = cluster.salloc(gres="mps:50", node=n1, cpus=2)
        shared.step(gres="mps:50", cpus=1).started()
        shared.step(gres="mps:50", cpus=1).is_waiting()
        cluster.salloc(gres="gpu:a100:2,bandwidth:1K", node=n3).started()
        cluster.salloc(gres="mps:150", node=n3).started()
        cluster.salloc(gres="gpu:2", node=n1).is_waiting()
        for name, what in {"jobs": "job", "nodes": "node", "steps": "step"}.items():
            text = sandbox.slurm.query("scontrol", "--details", "show", what)
            (folder / f"{name}.txt").write_text(text)


if __name__ == "__main__":
    record(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("recorded"))
