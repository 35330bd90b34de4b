"""How many lines of atf get loaded: by the library, and by the main job until its end.

With -v it lists each package's part of them. The main job needs Slurm, as `pytest` does.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from measure import ROOT, Targets

_LIST_AT_EXIT = """
import atexit, sys

def list_files():
    files = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
    with open(sys.argv[1], "w") as listing:
        print(*filter(None, files), sep="\\n", file=listing)

atexit.register(list_files)
"""
LIBRARY = "from atf import Cluster"
MAIN_JOB = """
import pytest
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "testsuite/test_mps.py"]))
"""


def lines(files):
    """By the file's path within atf/."""
    ours = (file for file in files if file.is_relative_to(ROOT / "atf"))
    return Counter({f.relative_to(ROOT / "atf"): len(f.read_bytes().splitlines()) for f in ours})


def loaded_by(program):
    with tempfile.NamedTemporaryFile("r") as listing:
        argv = [sys.executable, "-c", _LIST_AT_EXIT + program, listing.name]
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        result = subprocess.run(argv, cwd=ROOT, env=environment, capture_output=True, text=True)
        if result.returncode:  # a run that fails measures nothing
            sys.exit(result.stdout + result.stderr)
        return lines(Path(name).resolve() for name in listing.read().splitlines())


def show(counts):
    for package in sorted({file.parts[0] for file in counts}):
        own = {file.stem: n for file, n in counts.most_common() if file.parts[0] == package}
        print(f"  {sum(own.values()):6} {package}:", *(f"{name} {n}" for name, n in own.items()))


if __name__ == "__main__":
    targets = Targets()
    for what, program, limit in (
        (LIBRARY, LIBRARY, 6400),
        ("pytest testsuite/test_mps.py", MAIN_JOB, 12000),
    ):
        counts = loaded_by(program)
        targets.at_most(f"{what}, {len(counts)} files", counts.total(), limit, "")
        if "-v" in sys.argv:
            show(counts)
    print(f"all of atf/: {lines((ROOT / 'atf').rglob('*.py')).total()} lines")
    sys.exit(bool(targets.missed))
