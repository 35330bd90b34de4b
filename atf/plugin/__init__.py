"""The pytest plugin. Each module of this package is a plugin for one concern."""

import pkgutil

import pytest

pytest_plugins = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
# They import each other, and pytest warns of a plugin that was imported before it heard of it.
pytest.register_assert_rewrite(*pytest_plugins)
