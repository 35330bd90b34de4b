"""The quick acceptance gives each ordinary site the verdict that it is due."""

import re

import pytest

from atf import Sandbox
from atf.sandbox import programs
from atf.slurm import queries
from tests import harness
from tests.harness import ATTACH, PYTEST, ROOT
from tests.sites.matrix import FAULTY, HEALTHY


@pytest.mark.parametrize("site", [*HEALTHY, *FAULTY], ids=lambda site: site.name)
def test_verdict(site, tmp_path):
    if programs.provide().version < site.since:
        pytest.skip("this Slurm cannot be set up so")
    arguments = [ROOT / "testsuite" / w if w.endswith(".py") else w for w in site.arguments]
    if site.expect:
        (tmp_path / "site.toml").write_text(f"version = 1\n{site.expect}\n")
        arguments.append("--atf-expect=site.toml")
    with Sandbox(site.shape) as sandbox:
        for command in site.before:
            assert sandbox.slurm.run(command.split()).ok
        env = harness.write_wrappers(tmp_path / "bin", site.wrappers, sandbox.environment)
        argv = [*PYTEST, *ATTACH, ROOT / "testsuite/test_site.py", *arguments]
        status, output = harness.run(argv, tmp_path, {**env, **site.variables})
        left = [row for row in queries.queue(sandbox.slurm) if row.state != "COMPLETING"]

    right = re.search(r"^atf: \w+: (\d+) right", output, re.M)
    assert (status, [words for words in site.words if words not in output]) == (site.status, []), (
        output
    )
    assert int(right[1] if right else 0) >= site.least_right, output
    assert left == []
