"""The pytest plugin. Each module of this package is a plugin for one concern."""

import pkgutil

pytest_plugins = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
