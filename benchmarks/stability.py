"""Runs the suite again and again with all cores kept busy, and counts the runs that pass."""

import argparse
import contextlib
import sys

from measure import busy_cores, pytest

KINDS = {
    "smoke": (50, ["-m", "smoke", "testsuite/test_mps.py"]),
    "full": (20, ["testsuite", "-n", "8", "--random-order", "--random-order-bucket=global"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "kind", choices=KINDS, help="50 runs of smoke, or 20 of all in random order"
    )
    parser.add_argument("--runs", type=int)
    parser.add_argument("--already-busy", action="store_true", help="other work keeps cores busy")
    options = parser.parse_args()
    runs, arguments = KINDS[options.kind]
    runs, passes = options.runs or runs, 0
    with contextlib.nullcontext() if options.already_busy else busy_cores():
        for number in range(1, runs + 1):
            _, passed, output = pytest("--atf-cluster=sandbox", *arguments)
            passes += passed
            print(f"run {number}: {output.splitlines()[-1] if passed else output}", flush=True)
    print(f"{passes} of {runs} runs passed")
    return runs - passes


if __name__ == "__main__":
    sys.exit(bool(main()))
