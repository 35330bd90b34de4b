"""Names a test as a check, the same from a checkout and from an installed suite."""

from __future__ import annotations

import inspect
import os
import shlex
from pathlib import Path

import pytest

from atf.report.model import Check
from atf.report.text import Censor

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the suite inside the package, and a checkout beside it.
_SUITES = (_PACKAGE / "testsuite", _PACKAGE.parent / "testsuite")


def is_of_suite(item: pytest.Item) -> bool:
    return any(map(item.path.is_relative_to, _SUITES))


def check_of(item: pytest.Item) -> Check:
    """The check, not run yet. pytest's own id depends on where its root folder happens to be."""
    config = item.config
    bases = [suite.parent for suite in _SUITES if item.path.is_relative_to(suite)]
    bases += [config.rootpath, config.invocation_params.dir]
    base = next(filter(item.path.is_relative_to, bases), None)
    module = item.path.relative_to(base) if base else item.path
    function = getattr(item, "function", None)
    promise = " ".join((inspect.getdoc(function) or "").split()) if function else ""
    name = item.nodeid.partition("::")[2]
    if "[" in name:  # a parameter may be anything
        name = Censor(os.environ).without_secrets(name)
    return Check(f"{module}::{name}", promise)


def typed_options(config: pytest.Config) -> list[str]:
    """The `--atf-*` options that chose the cluster, as shell words."""
    options = []
    for name, value in vars(config.option).items():
        if name.startswith("atf_") and name != "atf_report" and value:
            option = f"--{name.replace('_', '-')}"
            values = value if isinstance(value, list) else [value]
            options += [option if each is True else f"{option}={each}" for each in values]
    return [shlex.quote(option) for option in options]


def rerun_command(item: pytest.Item) -> str:
    program = "atf test" if is_of_suite(item) else "pytest"
    return " ".join([program, shlex.quote(check_of(item).id), *typed_options(item.config)])
