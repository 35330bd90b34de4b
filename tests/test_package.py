"""The package as users get it: its public names, and a wheel installed away from the checkout."""

import sys
import zipfile

import atf
from tests import harness
from tests.harness import ATF, ROOT


def test_every_public_name_resolves():
    assert [getattr(atf, name).__name__ for name in atf.__all__] == atf.__all__


def test_import_loads_nothing_else(tmp_path):
    code = "import sys, atf; print([m for m in sys.modules if m.startswith(('atf.', 'pytest'))])"

    assert harness.run([sys.executable, "-c", code], tmp_path) == (0, "[]\n")


def test_wheel_runs_its_own_suite_from_anywhere(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    assert harness.run(build, ROOT)[0] == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (home := tmp_path / "home").mkdir()
    env = harness.environment(PYTHONPATH=str(tmp_path / "site"))

    status, output = harness.run(
        [*ATF, "test", "--atf-cluster=sandbox", "-v", "-n2", "-m", "smoke", "-k", "100_percent"],
        home,
        env,
    )

    assert (status, "atf: PASSED: 1 right" in output) == (0, True), output
    assert f"rootdir: {tmp_path}/site/atf" in output
    assert list(home.iterdir()) == []
