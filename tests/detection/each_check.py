"""Shows that every acceptance check can fail: `python -m tests.detection.each_check`.

Runs the suite in its own sandboxes behind wrappers that spoil every request in one way after
another, and lists the test functions that never said "wrong".
"""

import re
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from atf.sandbox import programs
from tests import harness
from tests.detection.faults import rewriting

GRES_OPTIONS = "--gres=*|--gpu*|--ntasks-per-gpu=*|--tres-*|--*-per-gpu=*|--gres-flags=*"
ONE_GPU = f'{GRES_OPTIONS}) a= ;; --job-name=*) set -- "$@" --gres=gpu:1'
SPOILERS = {
    "every request loses its GRES options": rewriting(f"{GRES_OPTIONS}|--exclusive) a="),
    "every job gets one GPU instead": rewriting(ONE_GPU),
    "steps get one GPU instead": rewriting(ONE_GPU, only_steps=True),
    "counts grow": rewriting("--gres=*[0-9]) a=${a}0 ;; --gres=none) a="),
    "binding is always enforced": rewriting("--gres-flags=*) a=--gres-flags=enforce-binding"),
}
# The controller's answers are spoilt too, for the checks that submit nothing.
LIES = (
    "/NodeName=odd/,/^$/s/State=[^ ]*/State=IDLE/; s/mps:a100/mps:v100/; s/.INVALID_REG//; "
    "s/count reported lower//"
)
LYING_SCONTROL = (
    f'case "$*" in *"show node"*) "$real" "$@" | sed -E "{LIES}"; exit ;; *TresBind=*) exit ;; esac'
)
NEEDS_MORE_THAN_A_SANDBOX = ("accounting", "confinement", "hardware", "cards", "every_node")


def functions_that_fail(selection, wrapper):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        wrappers = {
            **dict.fromkeys(("sbatch", "srun", "salloc"), wrapper),
            "scontrol": LYING_SCONTROL,
        }
        env = harness.write_wrappers(folder / "bin", wrappers, harness.environment())
        options = ["--atf-cluster=sandbox", "-n4", "--tb=no", "--junitxml=junit.xml"]
        harness.run([*harness.PYTEST, *options, *selection], folder, env, timeout=1800)
        return {
            f"{case.get('classname')}::{case.get('name').partition('[')[0]}"
            for case in ElementTree.parse(folder / "junit.xml").iter("testcase")
            for failure in case.iter("failure")
            if not re.match("Could not check|.*is listed with the known", failure.get("message"))
        }


def main():
    if programs.provide().prefix:
        sys.exit("needs an installed Slurm, whose commands can be wrapped on PATH")
    _, listing = harness.run([*harness.PYTEST, "--co", "-q", "testsuite"], harness.ROOT)
    left = {}
    for test in listing.splitlines():
        if "::" in test and not any(word in test for word in NEEDS_MORE_THAN_A_SANDBOX):
            *where, function = test.partition("[")[0].replace(".py", "").split("::")
            # The last case of each function is its quickest, and mostly its typed one.
            left[f"{'.'.join(where).replace('/', '.')}::{function}"] = f"{harness.ROOT}/{test}"
    total = len(left)
    for name, wrapper in SPOILERS.items():
        failed = functions_that_fail(left.values(), wrapper) if left else set()
        left = {function: test for function, test in left.items() if function not in failed}
        print(f"{len(failed):4} fail when {name}", flush=True)
    print(f"{total - len(left)} of {total} checks were seen to fail", *left, sep="\n  never: ")
    return int(bool(left))


if __name__ == "__main__":
    sys.exit(main())
