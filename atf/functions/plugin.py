"""The function API under pytest: which modules use it, and when their state begins and ends."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import sys
from collections.abc import Generator
from pathlib import Path
from types import FunctionType, ModuleType

import pytest

from atf.errors import AtfError
from atf.functions import context
from atf.plugin.trial import trial_of

# A module that uses one of these is a check of a cluster, and runs in a folder of its own.
_TELLING = re.compile(
    r"module_tmp_path|require_\w+|run_(command|job)\w*|submit_job_sbatch|repeat_command_until"
)


def pytest_configure(config: pytest.Config) -> None:
    config.add_cleanup(context.end_module)


def pytest_itemcollected(item: pytest.Item) -> None:
    if _uses_function_api(item):
        item.add_marker("atf")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    module = context.begin_test(trial_of(item))
    if _uses_function_api(item) and not item.get_closest_marker("skip"):
        _ = module.tmp_path


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> None:
    if request.scope == "function":
        _begin_test(request.node)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    _begin_test(item)
    try:
        result = yield
    except AssertionError:
        with contextlib.suppress(AtfError):  # the history is only evidence now
            context.current().look()
        raise
    context.current().look(is_last=True)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(
    item: pytest.Item, nextitem: pytest.Item | None
) -> Generator[None, None, None]:
    try:
        return (yield)
    finally:
        if nextitem is None or nextitem.path != item.path:
            context.end_module()


def _begin_test(item: pytest.Item) -> None:
    """With the first thing that is the test's alone, so that all of them end before it does."""
    if _uses_function_api(item) and not (module := context.current()).is_in_a_test:
        module.begin_test()
        item.addfinalizer(module.end_test)


def _uses_function_api(item: pytest.Item) -> bool:
    return isinstance(item, pytest.Function) and _names_it(item.module, item.path)


@functools.cache
def _names_it(module: ModuleType, path: Path) -> bool:
    # Only by identity and exact type: asking anything of a lazy object would run its code.
    packages = {name for name, value in vars(module).items() if value is sys.modules["atf"]}
    functions = {
        name: value.__name__
        for name, value in vars(module).items()
        if type(value) is FunctionType and str(value.__module__).startswith("atf.functions")
    }
    used = set()
    for node in ast.walk(ast.parse(path.read_bytes())) if packages or functions else ():
        if isinstance(node, ast.Name) and node.id in functions:
            used.add(functions[node.id])
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in packages:
            used.add(node.attr)
    return any(map(_TELLING.fullmatch, used))
