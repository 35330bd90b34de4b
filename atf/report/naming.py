"""Names a test as a check, the same from a checkout and from an installed suite."""

from __future__ import annotations

import inspect
import os
import shlex

import pytest

from atf.plugin.options import OPTIONS, flag, setting
from atf.report.model import Check
from atf.report.text import Censor
from atf.suite import is_in_suite, suite_folder

_ABOUT_THE_REPORT = ("report", "note", "earlier", "max_age", "metrics", "detailed_status")


def check_of(item: pytest.Item) -> Check:
    """The check, not run yet. pytest's own id depends on where its root folder happens to be."""
    config = item.config
    path = item.path.resolve() if is_in_suite(item.path) else item.path
    bases = [suite_folder().parent] * is_in_suite(path)
    bases += [config.rootpath] * (not config.getoption("atf_command"))
    base = next(filter(path.is_relative_to, [*bases, config.invocation_params.dir]), None)
    module = path.relative_to(base) if base else path
    function = getattr(item, "function", None)
    promise = " ".join((inspect.getdoc(function) or "").split()) if function else ""
    name = item.nodeid.partition("::")[2]
    if "[" in name:  # a parameter may be anything
        name = Censor(os.environ).without_secrets(name)
    return Check(f"{module}::{name}", promise)


def typed_options(config: pytest.Config) -> list[str]:
    """The `--atf-*` options that chose the cluster, as shell words."""
    options = []
    for name in OPTIONS:
        if name not in _ABOUT_THE_REPORT and (value := setting(config, name)):
            values = value if isinstance(value, list) else [value]
            options += [flag(name) if each is True else f"{flag(name)}={each}" for each in values]
    return [shlex.quote(option) for option in options]


def rerun_command(item: pytest.Item) -> str:
    program = "atf test" if is_in_suite(item.path) else "pytest"
    return " ".join([program, shlex.quote(check_of(item).id), *typed_options(item.config)])
