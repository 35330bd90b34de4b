import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

from atf.report import stored

ROOT = Path(__file__).parents[2]


@dataclass
class Run:
    status: int
    output: str
    folder: Path

    @property
    def verdict_lines(self):
        """From the verdict's heading up to pytest's own last lines."""
        lines = self.output[self.output.index(" atf verdict: ") :].splitlines()
        last = next(at for at, line in enumerate(lines) if line.startswith("atf: "))
        return lines[: last + 1]

    @property
    def report(self):
        return stored.load(self.folder)

    @property
    def checks(self):
        return {check.name: check for check in self.report.checks}

    @property
    def outcomes(self):
        return {name: check.outcome.value for name, check in self.checks.items()}

    @property
    def files(self):
        return {file.name: file.read_text() for file in self.folder.iterdir()}

    @property
    def junit(self):
        return ElementTree.parse(self.folder / "junit.xml").find("testsuite")

    @property
    def is_green_anywhere(self):
        return (
            self.status == 0
            or "PASSED" in self.output
            or json.loads(self.files["report.json"])["verdict"] == "passed"
            or "<h1>Passed" in self.files["report.html"]
            or self.junit.get("failures") == self.junit.get("errors") == "0"
        )


@pytest.fixture(scope="session")
def run_pytest(tmp_path_factory):
    """Runs pytest, with a report, in a new folder that has these test modules."""

    def run(*arguments, environment=None, report=True, program="pytest", path=ROOT, **modules):
        folder = tmp_path_factory.mktemp("run")
        for name, source in modules.items():
            (folder / f"{name}.py").write_text(source)
        if environment is None:
            environment, arguments = os.environ, ("--atf-cluster=sandbox", *arguments)
        plugins = ["-patf.plugin", "-pno:cacheprovider", *["-pxdist"] * ("-n1" in arguments)]
        result = subprocess.run(
            [
                *(sys.executable, "-m", *program.split(), *plugins),
                *["--atf-report=out"] * report,
                *map(str, arguments),
            ],
            cwd=folder,
            env={
                **environment,
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
                "PYTEST_ADDOPTS": "",
                "PYTHONPATH": str(path),
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=110,
        )
        print(result.stdout)
        return Run(result.returncode, result.stdout, folder / "out")

    return run


@pytest.fixture
def sample_file():
    """From a real run on a sandbox with a bad GPU, a bad share and a drained node."""
    return Path(__file__).parent / "samples/report-v1.json"


@pytest.fixture
def sample(sample_file):
    return stored.load(sample_file)
