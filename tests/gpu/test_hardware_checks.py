"""testsuite/test_hardware.py on real Slurm and fake GPUs: it must pass, and be able to fail."""

import os
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

from atf.gpu.ledger import Ledger
from atf.gpu.ledger.claims import Gpu, this_host

SUITE = Path(__file__).parents[2] / "testsuite" / "test_hardware.py"


def run_suite(machine, selection, *options):
    """What became of each test, and its message."""
    report = machine.folder / "junit.xml"
    command = [sys.executable, "-m", "pytest", str(SUITE), "--atf-cluster=sandbox", "-k", selection]
    output = machine.spawn(*command, f"--junit-xml={report}", "--tb=line", *options).communicate()
    assert report.exists(), output
    return {
        case.get("name"): "".join(
            f"{end.tag}: {end.get('message')}" for end in case.findall("*[@message]")
        )
        or "passed"
        for case in ElementTree.parse(report).iter("testcase")
    }


def test_a_sandbox_takes_the_unclaimed_gpus_however_they_are_numbered(machine):
    machine.set(cards=3, minors=[0, 2, 1])
    (claim,) = Ledger().add([Gpu(this_host(), 0)], this_host(), os.getpid())
    machine.set(lost=0)  # whatever computes on the claimed card fails
    outcomes = run_suite(machine, "concurrent or (its_share and 25)", "--atf-real-gpus")
    assert list(outcomes.values()) == ["passed", "passed"]
    assert (Ledger().recorded(), machine.contexts()) == ([claim], [])


def test_faults_that_no_variable_shows_are_caught(machine):
    intruder = machine.occupy(1)
    machine.set(misnumbered=True)
    selection = "(exactly and one) or (its_share and 50) or (outsider and not one)"
    wrong_card, outsider, wrong_share = run_suite(machine, selection, "--atf-real-gpus").values()
    assert re.match("failure: .*was granted GPU-00.*the driver gives it GPU-11", wrong_card)
    assert re.match("failure: .*was granted GPU-00.*the driver gives it GPU-11", wrong_share)
    assert re.match(rf"failure: .*pid={intruder.pid},", outsider, re.DOTALL)


def test_memory_that_outlives_its_job_is_caught(machine):
    machine.set(cards=1, leaks=True)
    (outcome,) = run_suite(machine, "stays and gpu-release", "--atf-real-gpus").values()
    assert re.match(rf"failure: .*assert \(\d+ - 0\) <= {64 << 20}", outcome)


def test_without_a_driver_the_tests_skip_unless_real_gpus_were_asked_for(machine):
    machine.set(no_driver=True)
    (skipped,) = set(run_suite(machine, "test").values())
    assert skipped.startswith("skipped: no NVIDIA driver")
    (failed,) = set(run_suite(machine, "shards", "--atf-real-gpus").values())
    assert re.match("error: .*no NVIDIA driver", failed)
