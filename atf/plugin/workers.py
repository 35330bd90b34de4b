"""Lets xdist's workers cancel their jobs when their controller is stopped.

It imports little, so that it is in place before a worker's first job is.
"""

from __future__ import annotations

import contextlib
import signal

import pytest

from atf.cluster.polling import happens
from atf.plugin.run import leads_workers, run_of

_CLEAN_UP_SECONDS = 120


def pytest_configure(config: pytest.Config) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if leads_workers(config) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """xdist would kill the workers after ten seconds, whatever jobs they still have."""
    run = run_of(session.config)

    def all_have_ended() -> bool:
        busy = (each for each in run.workers if not hasattr(each, "workeroutput"))
        return all(each.channel.isclosed() or not each.gateway.hasreceiver() for each in busy)

    # Ctrl-C at a terminal reaches them by itself.
    if not happens(all_have_ended, 0.5):
        import psutil

        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.terminate()
        happens(all_have_ended, _CLEAN_UP_SECONDS)
