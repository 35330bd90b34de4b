"""Who ran a run, where, and with which options."""

from __future__ import annotations

import contextlib
import os
import pwd
import shlex
import socket

import pytest

from atf.plugin.options import OPTIONS, flag, setting
from atf.report import scope
from atf.report.model import Report

_ABOUT_THE_REPORT = ("report", "note", "earlier", "max_age", "metrics", "detailed_status")
_SELECTORS = {"-m": "markexpr", "-k": "keyword"}


def typed_options(config: pytest.Config) -> list[str]:
    """The `--atf-*` options that chose the cluster, as shell words."""
    options = []
    for name in OPTIONS:
        if name not in _ABOUT_THE_REPORT and (value := setting(config, name)):
            values = value if isinstance(value, list) else [value]
            options += [flag(name) if each is True else f"{flag(name)}={each}" for each in values]
    return [shlex.quote(option) for option in options]


def describe(config: pytest.Config, started: str) -> Report:
    """The report of a run that has only begun."""
    from importlib import metadata

    report = Report("not installed", started, user=str(os.getuid()), host=socket.gethostname())
    with contextlib.suppress(metadata.PackageNotFoundError):
        report.atf_version = metadata.version("slurm-atf")
    with contextlib.suppress(KeyError):  # a container may not know its user
        report.user = pwd.getpwuid(os.getuid()).pw_name
    selectors = ((flag, config.getoption(name)) for flag, name in _SELECTORS.items())
    report.options = [*(shlex.join(pair) for pair in selectors if pair[1]), *typed_options(config)]
    report.note, report.is_nightly = setting(config, "note") or None, setting(config, "free_gpus")
    report.scope = scope.of(lambda name: setting(config, name))
    return report
