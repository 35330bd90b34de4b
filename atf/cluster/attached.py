"""Somebody's cluster: the one that the Slurm commands on PATH reach. It is never reconfigured."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from atf.cluster import late_sweep, sweep
from atf.cluster.inventory import Inventory
from atf.cluster.provider import Provider
from atf.cluster.site import Site
from atf.cluster.workspace import Workspace
from atf.errors import BadInput, ControllerDown, CouldNotCheck
from atf.slurm import queries
from atf.slurm.commands import CommandTimeout, Slurm
from atf.slurm.environment import CLUSTER_VARIABLES, scrubbed
from atf.slurm.version import Version

_USUAL_CONFIGURATIONS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
)
# Long enough for a controller to restart.
_OUTAGE_SECONDS = 30
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Attached(Provider):
    """Submits as the current user. Leaving the `with` block cancels this run's jobs, no others."""

    def __init__(self, site: Site | None = None) -> None:
        super().__init__((site or Site()).with_defaults_from(os.environ))

    def _open(self, cleanup: contextlib.ExitStack) -> None:
        self.slurm = connect(self.site.query_rate)
        workdir = self.site.workdir or Path.cwd()
        if not workdir.is_dir():
            raise BadInput(f"--atf-workdir: {workdir} is not a folder")
        cleanup.enter_context(_handling(signal.default_int_handler))
        self.workspace = Workspace(workdir)
        cleanup.callback(self._leave)
        _ = self.inventory
        self.slurm.outage = _OUTAGE_SECONDS

    def _survey(self) -> Inventory:
        from atf.cluster.plan import making

        inventory, self.guard = making.make(self.slurm, self.site, self.workspace.name)
        return inventory

    def _leave(self) -> None:
        # An impatient second Ctrl-C must not leave jobs behind. Every command here has a deadline.
        with _handling(lambda *_: self.progress("cancelling this run's jobs first")):
            try:
                if self.slurm.actions:
                    sweep.cancel_runs(self.slurm, {self.workspace.name})
            except ControllerDown:
                minutes = self.job_minutes
                late_sweep.start(self.slurm, self.workspace.name, minutes)
                self.progress(f"a process stays for up to {minutes} minutes to cancel the jobs")
                raise
            finally:
                self.workspace.close()


def connect(query_rate: float = Site.query_rate) -> Slurm:
    """The commands on PATH, once it is plain that they reach the cluster that the user means."""
    slurm = Slurm(_commands().environment, query_rate=query_rate)
    for variable in filter(os.environ.get, CLUSTER_VARIABLES):
        # Its nodes would need our work folder, and its gres.conf is not on this machine.
        own, named = queries.config(slurm).get("clustername", ""), os.environ[variable]
        if named.strip().lower() != own.lower():
            raise CouldNotCheck(
                f"{variable}={named} sends your jobs elsewhere, but this machine belongs to {own}. "
                f"Run atf on a login node of that cluster, or unset {variable} to test {own}."
            )
    return slurm


def is_configured() -> bool:
    """Whether this machine is set up to reach a cluster, be that one answering or not."""
    if os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER"):
        return True
    if any(map(os.path.lexists, _USUAL_CONFIGURATIONS)):
        return True
    if not shutil.which("scontrol"):
        return False
    try:
        # With no file anywhere, Slurm's last resort is to look for a controller in DNS.
        return "DNS SRV lookup failed" not in _commands().run(["scontrol", "--version"]).stderr
    except CommandTimeout:
        return True


def client_version() -> Version:
    result = _commands().run(["scontrol", "--version"])
    if not result.ok:
        raise CouldNotCheck(str(result))
    return Version.parse(result.stdout)


def _commands() -> Slurm:
    if not shutil.which("scontrol"):
        raise CouldNotCheck("cannot attach to a cluster: scontrol is not on PATH")
    # Slurm itself would wait a minute for the file to appear.
    if (named := os.environ.get("SLURM_CONF")) and not os.access(named, os.R_OK):
        raise CouldNotCheck(f"cannot attach to a cluster: SLURM_CONF={named} cannot be read")
    return Slurm(scrubbed(os.environ))


@contextlib.contextmanager
def _handling(handler: signal._HANDLER) -> Iterator[None]:
    """Gives Ctrl-C, SIGTERM and a hang-up to one handler, but for those that are ignored."""
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
