"""Acceptance tests for GPU scheduling in Slurm. `__init__.pyi` lists the public names."""

import importlib
from typing import Any

import lazy_loader

_public, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name in __all__:
        return _public(name)
    if name == "module_tmp_path":
        return importlib.import_module("atf.functions.context").current().tmp_path
    if name == "nodes":
        return importlib.import_module("atf.functions.context").current().nodes
    if name == "properties":
        return importlib.import_module("atf.functions.daemons").properties()
    raise AttributeError(
        f"module 'atf' has no attribute {name!r}. If Slurm's own test library has it, "
        "slurm-atf lacks it: docs/function-api.md lists the names that it offers"
    )
