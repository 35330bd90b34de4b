"""`--atf-every-node` decides alone whether its tests run, whatever else is selected.

Otherwise `-m smoke --atf-every-node` would pass without having visited a node.
"""

from __future__ import annotations

from collections.abc import Generator

import pytest

from atf.plugin.fixtures import mark_as_ours
from atf.plugin.options import options_of
from atf.suite import suite_folder


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "atf_every_node: runs exactly if --atf-every-node is given")


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    config, module = session.config, suite_folder() / "test_every_node.py"
    named = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    if options_of(config).every_node and not any(module.is_relative_to(p.resolve()) for p in named):
        config.args.append(str(module))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    set_aside = [item for item in items if item.get_closest_marker("atf_every_node")]
    items[:] = [item for item in items if item not in set_aside]
    yield
    if options_of(config).every_node:
        mark_as_ours(set_aside)
        items += set_aside
    elif set_aside:
        config.hook.pytest_deselected(items=set_aside)
