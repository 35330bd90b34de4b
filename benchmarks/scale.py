"""How an attached run's queries, time and memory grow with the cluster: about two minutes.

`--atf-every-node` is attached to sandboxes of 6 and 64 nodes, and the parsers read the output of
1,000 and 10,000 nodes. Each target is the growth that would be linear.
"""

import bisect
import re
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from measure import ROOT, Targets, passing

from atf import Node, NodeShape, Sandbox, Shape
from atf.slurm.records import NodeRecord

# A plugin that notes when each status query begins, and the run's peak memory.
METER = """
import resource, time
from atf.slurm.commands import Slurm

run, times = Slurm.run, []

def noting(self, argv, **options):
    if argv[0] in ("squeue", "sinfo") or "show" in argv:
        times.append(time.monotonic())
    return run(self, argv, **options)

Slurm.run = noting

def pytest_unconfigure():
    with open("meter.txt", "w") as file:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, *times, file=file)
"""


def every_node(count):
    shape = Shape((NodeShape(count, "gpu:8,mps:800", cpus=8),))
    with tempfile.TemporaryDirectory() as folder, Sandbox(shape) as sandbox:
        Path(folder, "meter.py").write_text(METER)
        arguments = ["-p", "meter", "--atf-cluster=attach", "--atf-every-node"]
        module = ROOT / "testsuite/test_every_node.py"
        seconds, _ = passing(*arguments, module, env=sandbox.environment, cwd=folder)
        megabytes, *times = map(float, Path(folder, "meter.txt").read_text().split())
    busiest = max(bisect.bisect(times, at + 1) - index for index, at in enumerate(times))
    print(f"{count} nodes: {len(times)} queries, {seconds:.1f} s, {megabytes:.0f} MB")
    return {"queries": len(times), "time": seconds, "memory": megabytes}, busiest


def parsing(count):
    recorded = (ROOT / "tests/slurm/recorded/24.11.5/nodes.txt").read_text()
    one = re.search(r"NodeName=n3 .*?\n\n", recorded, re.S)[0]
    text = "".join(one.replace("n3", f"node{number}") for number in range(count))

    def read():
        nodes = [Node(record) for record in NodeRecord.parse_all(text)]
        assert sum(sum(node.shares) for node in nodes) == 500 * count

    begun = time.process_time()
    read()
    seconds = time.process_time() - begun
    tracemalloc.start()
    read()
    megabytes = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    print(f"parsing {count} nodes: {seconds:.2f} s, {megabytes:.0f} MB")
    return {"time": seconds, "memory": megabytes}


def main():
    targets = Targets()
    (small, busiest), (large, busiest_large) = every_node(6), every_node(64)
    few, many = parsing(1_000), parsing(10_000)
    targets.at_most("most status queries in any second", max(busiest, busiest_large), 5, "")
    for what in small:
        targets.at_most(
            f"{what}, 64 nodes over 6", large[what] / small[what], round(64 / 6, 1), "x"
        )
    for what in few:  # with a fifth for noise, since exactly linear is what is expected
        targets.at_most(f"parsing {what}, 10,000 nodes over 1,000", many[what] / few[what], 12, "x")
    return targets.missed


if __name__ == "__main__":
    sys.exit(bool(main()))
