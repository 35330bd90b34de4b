"""Under pytest-xdist: workers take turns on what they share, and clean up before the run ends."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
from collections.abc import Generator
from pathlib import Path

import pytest

from atf.cluster.polling import happens
from atf.plugin.clusters import clusters_of
from atf.plugin.collect import is_check
from atf.plugin.run import is_worker, run_of

_CLEAN_UP_SECONDS = 120


def _leads_workers(config: pytest.Config) -> bool:
    return config.getoption("dist", "no") != "no" and not is_worker(config)


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [clusters_of(config).describe()] if _leads_workers(config) else []


def pytest_configure(config: pytest.Config) -> None:
    if not _leads_workers(config):
        return
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if run_of(config).workers and terminal and terminal.showheader:  # woken after the header
        terminal.write_line(clusters_of(config).describe())


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    config = item.config
    on_site = is_check(item) and clusters_of(config).is_attached
    with contextlib.ExitStack() as stack:
        if is_worker(config) and (on_site or item.get_closest_marker("atf_real_gpus")):
            shared_folder = os.open(Path(config.option.basetemp).parent, os.O_RDONLY)
            stack.callback(os.close, shared_folder)
            fcntl.flock(shared_folder, fcntl.LOCK_EX)
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """xdist would kill the workers after ten seconds, whatever jobs they still have."""
    run = run_of(session.config)

    def all_have_ended() -> bool:
        return all(worker.channel.isclosed() for worker in run.workers)

    # Ctrl-C at a terminal reaches them by itself.
    if clusters_of(run.config).is_attached and not happens(all_have_ended, 0.5):
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process().children():
                child.terminate()
        happens(all_have_ended, _CLEAN_UP_SECONDS)
