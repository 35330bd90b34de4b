"""./run on machines that lack something. CI's `readme` stage runs it for real."""

import shutil
import sys

import pytest

from tests import harness

TOOLS = "cat", "cksum", "dirname", "grep", "printenv", "rm", "seq", "true"
# Makes a .venv whose pip is there, and ends as $PIP says.
PYTHON = f"""case $2 in
    venv) /bin/mkdir -p "$4/bin" && /bin/cp "$0" "$4/bin/python" ;;
    pip) [ "$3" = --version ] || {{ echo "$PIP" >"$6" && [ -z "$PIP" ]; }} ;;
    *) exec {sys.executable} "$@" ;;
esac"""
OLD = "exit 1"
UV = "case $2 in install) : >installed ;; *) [ -e installed ] && echo fetched ;; esac"


@pytest.mark.parametrize(
    ("pythons", "variables", "status", "words"),
    [
        ({"python3": PYTHON, "python3.12": PYTHON}, {}, 0, "with python3\n"),
        ({"python3": OLD, "python3.11": PYTHON, "python3.12": OLD}, {}, 0, "with python3.11\n"),
        ({"python3": OLD}, {}, 2, "needs Python 3.10 or newer. Install uv"),
        ({"python3": OLD, "uv": UV, "fetched": PYTHON}, {}, 0, "with fetched\n"),
        ({"python3": OLD, "uv": "exit 1"}, {}, 2, "uv could not fetch one"),
        ({"old": OLD, "python3": PYTHON}, {"PYTHON": "old"}, 2, "PYTHON=old is no Python 3.10"),
        ({"python3": '[ "$2" != "import venv" ]'}, {}, 2, "lacks the module venv; install"),
        ({"python3": PYTHON}, {"PIP_CERT": "/no/ca.pem"}, 2, "PIP_CERT names the CA bundle /no/"),
        ({"python3": PYTHON}, {"PIP": "CERTIFICATE_VERIFY_FAILED"}, 2, "Install ca-certificates"),
        ({"python3": PYTHON}, {"PIP": "no space"}, 2, "pip could not install atf"),
    ],
)
def test_it_finds_a_python_or_names_what_is_missing(tmp_path, pythons, variables, status, words):
    for name in ("run", "pyproject.toml"):
        shutil.copy(harness.ROOT / name, tmp_path)
    (folder := tmp_path / "bin").mkdir()
    for tool in TOOLS:
        (folder / tool).symlink_to(shutil.which(tool))
    for name, body in pythons.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)

    seen, output = harness.run(["./run", "true"], tmp_path, {"PATH": str(folder), **variables})

    assert (seen, words in output) == (status, True), output
    assert (tmp_path / ".venv/set-up-for").exists() == (status == 0)
