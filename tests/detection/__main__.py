"""Attaches the suite to each faulty cluster and to healthy ones, and prints what it found.

A fault counts as caught if the test named for it fails there, and passes on the healthy cluster
of the same shape. Exits 0 if all are caught.
"""

import argparse
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from atf import NodeShape, Sandbox, Shape
from tests import harness
from tests.detection.faults import CONTROLS, FAULTS


def verdicts(site, tests):
    """What each of these tests says when it is attached to the site."""
    shape = Shape((NodeShape(gres=site.gres, gres_conf=site.gres_conf),), scripts=site.scripts)
    with tempfile.TemporaryDirectory() as name, Sandbox(shape) as sandbox:
        folder = Path(name)
        env = harness.write_wrappers(folder / "bin", site.wrappers, sandbox.environment)
        if site.believed:
            env["SLURM_CONF"] = shutil.copy(sandbox.path / "slurm.conf", folder)
            lines = "\n".join(site.believed).replace("{dev}", str(sandbox.path / "dev"))
            (folder / "gres.conf").write_text(lines + "\n")
        ids = [f"{harness.ROOT}/testsuite/{test}" for test in tests]
        options = [*harness.ATTACH, "--atf-queue-wait=10", "--junitxml=junit.xml"]
        status, output = harness.run([*harness.PYTEST, *options, *ids], folder, env, timeout=900)
        cases = list(ElementTree.parse(folder / "junit.xml").iter("testcase"))
    found = {test: verdict(cases, test) for test in tests}
    if "missing" in found.values() or (status == 0) != (set(found.values()) == {"right"}):
        sys.exit(f"{site.name}: pytest exited with {status}\n{output}")
    return found


def verdict(cases, test):
    ours = [case for case in cases if case.get("name") == test.rpartition("::")[2]]
    outcomes = [
        each for case in ours for each in case if each.tag in ("failure", "error", "skipped")
    ]
    if not outcomes:
        return "right" if ours else "missing"
    if outcomes[0].tag == "skipped":
        return "skipped"
    return "could not check" if "Could not check: " in outcomes[0].get("message") else "wrong"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.detection", description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="only faults with these in their name")
    words = parser.parse_args().words
    faults = [fault for fault in FAULTS if words in fault.name]
    if not faults:
        parser.error(f"no fault has {words!r} in its name")

    with ThreadPoolExecutor(4) as pool:
        healthy = {
            control.gres: pool.submit(verdicts, control, sorted(tests))
            for control in CONTROLS
            if (tests := {fault.caught_by for fault in faults if fault.gres == control.gres})
        }
        faulty = [pool.submit(verdicts, fault, [fault.caught_by]) for fault in faults]
        print(f"{'':7}{'Fault':43}{'Faulty':17}{'Healthy':9}Test")
        caught = alarms = 0
        for fault, result in zip(faults, faulty, strict=True):
            there = result.result()[fault.caught_by]
            control = healthy[fault.gres].result()[fault.caught_by]
            caught += there == fault.verdict
            alarms += control != "right"
            mark = "caught" if there == fault.verdict else "MISSED"
            print(f"{mark:7}{fault.name:43}{there:17}{control:9}{fault.caught_by}", flush=True)
    print(f"{caught} of {len(faults)} faults caught; {alarms} alarms on healthy clusters")
    return int(caught < len(faults) or alarms > 0)


sys.exit(main())
