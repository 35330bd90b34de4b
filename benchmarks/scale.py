"""How an attached run's queries, time and memory grow with the cluster: about three minutes.

`--atf-every-node` is attached to sandboxes of 6 and 64 nodes, beside one bare srun on each node,
and the parsers read the output of 1,000 and 10,000 nodes.
"""

import bisect
import re
import statistics
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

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


def bare_sruns(sandbox):
    """The seconds that a task on every GPU takes without atf, 16 nodes at a time."""

    def srun(node):
        result = sandbox.slurm.run(["srun", "-w", node, "-n8", "--gpus-per-task=1", "true"])
        assert result.ok, result

    begun = time.monotonic()
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(srun, sandbox.inventory.nodes))
    return time.monotonic() - begun


def every_node(count, gres="gpu:8"):
    shape = Shape((NodeShape(count, gres, cpus=8),))
    with tempfile.TemporaryDirectory() as folder, Sandbox(shape) as sandbox:
        bare = statistics.median(bare_sruns(sandbox) for _ in range(3))
        Path(folder, "meter.py").write_text(METER)
        arguments = ["-p", "meter", "--atf-cluster=attach", "--atf-every-node"]
        module = ROOT / "testsuite/test_every_node.py"
        seconds, _ = passing(*arguments, module, env=sandbox.environment, cwd=folder)
        megabytes, *times = map(float, Path(folder, "meter.txt").read_text().split())
    busiest = max(bisect.bisect(times, at + 1) - index for index, at in enumerate(times))
    print(
        f"{count} nodes of {gres}: {len(times)} queries, {seconds:.1f} s, {megabytes:.0f} MB; "
        f"bare sruns {bare:.1f} s"
    )
    return SimpleNamespace(
        queries=len(times), busiest=busiest, memory=megabytes, slowdown=seconds / bare
    )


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
    small, large = every_node(6), every_node(64)
    every_node(64, "gpu:8,mps:800")  # which takes 15 jobs on each node, to try MPS on each GPU
    few, many = parsing(1_000), parsing(10_000)
    targets.at_most("every node of 64, over bare sruns", large.slowdown, 2, "x")
    targets.at_most("most status queries in any second", max(small.busiest, large.busiest), 5, "")
    # With a quarter for noise, since waiting for jobs to end takes a look or two more or less.
    targets.at_most("queries, 64 nodes over 6", large.queries / small.queries, 1.25, "x")
    targets.at_most("memory, 64 nodes over 6", large.memory / small.memory, round(64 / 6, 1), "x")
    for what in few:  # with a fifth for noise, since exactly linear is what is expected
        targets.at_most(f"parsing {what}, 10,000 nodes over 1,000", many[what] / few[what], 12, "x")
    return targets.missed


if __name__ == "__main__":
    sys.exit(bool(main()))
