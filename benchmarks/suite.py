"""The suite's speed in a sandbox, against its targets for two idle cores: about four minutes.

The smoke tests' floor is the wait of their three batch jobs, which is measured in the same run.
"""

import re
import statistics
import sys
import time

from measure import Targets, passing

from atf import Cluster, Sandbox

SLEEPS_IN_SLURMS_OWN_TESTS = 65
SANDBOX = "--atf-cluster=sandbox"
OF_COMMANDS = re.compile(r"REQUEST_(?!STEP_COMPLETE|COMPLETE_BATCH_SCRIPT|STATS_INFO)\w+")


def start_up():
    begun = time.monotonic()
    with Sandbox():
        return time.monotonic() - begun


def batch_wait():
    """The main and the backfill scheduler each tick once a second."""
    with Sandbox() as sandbox, Cluster(sandbox) as cluster:
        cluster.sbatch().started()
        begun = time.monotonic()
        for _ in range(4):
            cluster.sbatch().started()
        return (time.monotonic() - begun) / 4


def requests_of_smoke():
    """By sdiag. Here the daemons are the same user, so their messages are told by their types."""
    with Sandbox() as site:
        site.slurm.query("sdiag", "--reset")
        passing("--atf-cluster=attach", "-m", "smoke", "testsuite", env=site.environment)
        counts = re.findall(r"(\w+) +\( *\d+\) count:(\d+)", site.slurm.query("sdiag"))
    return sum(int(count) for name, count in counts if OF_COMMANDS.fullmatch(name))


def main():
    targets, tick = Targets(), batch_wait()
    targets.at_most(
        "sandbox start, median of 9", statistics.median(start_up() for _ in range(9)), 0.3, "s"
    )
    smoke = statistics.median(
        passing(SANDBOX, "-m", "smoke", "testsuite/test_mps.py")[0] for _ in range(5)
    )
    targets.at_most("-m smoke, median of 5", smoke, round(SLEEPS_IN_SLURMS_OWN_TESTS / 15, 2), "s")
    print(
        f"  {SLEEPS_IN_SLURMS_OWN_TESTS / smoke:.1f} times faster than 65 s of sleeps; "
        f"{smoke / tick:.1f} times the mean wait of a batch job ({tick:.2f} s)"
    )
    with Sandbox() as site:
        arguments = ("--atf-cluster=attach", "-m", "smoke", "testsuite/test_mps.py")
        attached = statistics.median(passing(*arguments, env=site.environment)[0] for _ in range(5))
    targets.at_most("the same attached, over the sandbox's time", attached / smoke, 1.25, "x")
    targets.at_most("requests of all of -m smoke, attached", requests_of_smoke(), 150, "")
    for what, arguments, limit in (
        ("test_mps.py", ["testsuite/test_mps.py"], 15),
        ("whole suite, -n 8", ["testsuite", "-n", "8", "--dist", "worksteal"], 150),
    ):
        runs = sorted(passing(SANDBOX, *arguments) for _ in range(3))
        targets.at_most(f"{what}, median of 3", runs[1][0], limit, "s")
        print(f"  from {runs[0][0]:.1f} to {runs[2][0]:.1f} s: {runs[1][1]}")
    return targets.missed


if __name__ == "__main__":
    sys.exit(bool(main()))
