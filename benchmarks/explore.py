"""`atf explore` against its targets, on the Slurm at hand. The targets are for two idle cores.

    python benchmarks/explore.py              # under 3 minutes: the rate, and the seeds that fit
    python benchmarks/explore.py seeds        # all ten seeds; on 22.05 or 26.05
    python benchmarks/explore.py soak         # 10 minutes without a false alarm

Exits with 1 if a target is missed.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from atf.explore import generate
from atf.explore.search import Search
from atf.sandbox import programs
from atf.sandbox.provider import Sandbox

RATE = 100
SECONDS_TO_FIND = 60
MOST_OPERATIONS = 5
QUICK_SECONDS = 170
VERSION = programs.provide().version
WANTED = "shared-gpu-granted-whole" if VERSION < (23, 11) else "share-exceeds-gpu"


def cpu_seconds():
    """Of this process and of all that it has started and seen end, Slurm's daemons included."""
    return sum(os.times()[:4])


def verdict(text, is_met):
    print(f"{'met   ' if is_met else 'MISSED'}  {text}", flush=True)
    return is_met


def plain_rate(seconds=4):
    """Operations a second of salloc and scancel alone, a loop per core, with nothing looked at."""

    def loop(_):
        with Sandbox() as sandbox:
            count, end = 0, time.monotonic() + seconds
            while time.monotonic() < end:
                said = sandbox.slurm.run(["salloc", "--no-shell", "-I", "--gres=mps:1"]).stderr
                job_id = said.partition("Granted job allocation ")[2].split()[0]
                count += 1 + sandbox.slurm.run(["scancel", job_id]).ok
            return count / seconds

    cores = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(cores) as pool:
        return sum(pool.map(loop, range(cores)))


def search_for(seconds, seed, workers):
    """A run as the user has it: the time that shrinking takes counts, its operations do not."""
    cpu = cpu_seconds()
    tally = Search().run(generate.rounds(seed, VERSION), seconds, workers)
    operations = tally.operations.total()
    cost = (cpu_seconds() - cpu) / operations
    print(f"        {tally.layouts} layouts, {tally.scenarios} scenarios, {operations} operations")
    print(f"        {', '.join(f'{n} {verb.value}' for verb, n in tally.operations.most_common())}")
    print(
        f"        {1000 * cost:.1f} ms of CPU an operation, or {2 / cost:.0f} a second on 2 cores"
    )
    for symptom, finding in tally.findings.items():
        print(f"        {symptom.name} ({finding.label}), seen {tally.sightings[symptom]} times")
    for trouble in tally.troubles:
        print(f"        trouble {trouble}")
    return tally, operations / seconds


def rate(seconds, seed, workers):
    plain = plain_rate()
    _, reached = search_for(seconds, seed, workers)
    beside = f"{reached / plain:.2f} of the {plain:.0f} of a bare loop"
    return verdict(f"{reached:.0f} operations a second, {beside}; target {RATE}", reached >= RATE)


def finds(seed, workers):
    begun, cpu, found = time.monotonic(), cpu_seconds(), []

    def on_finding(finding):
        if finding.symptom.name == WANTED and finding.is_confirmed:
            found.append((time.monotonic() - begun, finding))
            search.stop()

    search = Search(on_finding)
    search.run(generate.rounds(seed, VERSION), SECONDS_TO_FIND, workers)
    if not found:
        return verdict(f"seed {seed}: no {WANTED} in {cpu_seconds() - cpu:.0f} s of CPU", False)
    seconds, finding = found[0]
    size = len(finding.timeline)
    return verdict(
        f"seed {seed}: {WANTED} after {seconds:.0f} s and {cpu_seconds() - cpu:.0f} s of CPU, "
        f"in {size} operations: {finding.violations[-1]}",
        seconds <= SECONDS_TO_FIND and size <= MOST_OPERATIONS,
    )


def soak(seconds, seed, workers):
    tally, reached = search_for(seconds, seed, workers)
    alarms = [f for f in tally.findings.values() if not (f.is_confirmed and f.symptom.defect)]
    text = (
        f"{len(alarms)} unexplained findings in {seconds} s, at {reached:.0f} operations a second"
    )
    return verdict(text, not alarms and not tally.troubles)


def quick(seed, workers):
    end = time.monotonic() + QUICK_SECONDS - SECONDS_TO_FIND
    results = [rate(60, seed, workers)]
    seeds = (each for each in range(seed, seed + 10) if time.monotonic() < end)
    return all(results + [finds(each, workers) for each in seeds])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mode", nargs="?", choices=["seeds", "soak"])
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--workers", type=int, help="fewer leave room for others on the machine")
    given = parser.parse_args()
    print(f"Slurm {VERSION}, {len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    match given.mode:
        case "seeds":
            results = [finds(seed, given.workers) for seed in range(given.seed, given.seed + 10)]
            return all(results)
        case "soak":
            return soak(600, given.seed, given.workers)
    return quick(given.seed, given.workers)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
