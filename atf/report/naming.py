"""Names a test as a check, the same from a checkout and from an installed suite."""

from __future__ import annotations

import inspect
import os

import pytest

from atf.report.model import Check
from atf.report.text import Censor
from atf.suite import is_in_suite, suite_folder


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
