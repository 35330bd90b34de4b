"""Where and how a run may submit jobs on somebody's cluster."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atf.errors import BadInput
from atf.slurm import hostlist
from atf.slurm.environment import submit_default
from atf.slurm.options import parse_options

if TYPE_CHECKING:
    from atf.conf.expectations import Expectations

_SUBMIT_SETTINGS = ("partition", "account", "qos", "reservation")
# What the run must know to choose its nodes, and to find its jobs again.
_OWN_OPTIONS = {
    **{name: f"use --atf-{name}" for name in _SUBMIT_SETTINGS},
    **dict.fromkeys(("nodelist", "exclude"), "use --atf-nodes"),
    **dict.fromkeys(("job-name", "chdir", "output", "wrap", "array"), "atf sets it itself"),
    **dict.fromkeys(("clusters", "cluster"), "run atf on a login node of that cluster"),
}


@dataclass(frozen=True)
class Site:
    """The `--atf-*` options of an attached run."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    reservation: str | None = None
    nodes: str | None = None
    """A host list. Jobs run nowhere else."""
    workdir: Path | None = None
    """A folder that the nodes can read and write. The default is the current one."""
    queue_wait: float = 300.0
    """Seconds that a job may wait behind other people's."""
    query_rate: float = 5.0
    """The most status queries in a second."""
    job_options: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Long options that the site demands of every job, by name."""
    expect: Expectations | None = field(default=None, hash=False)
    free_gpus: bool = False
    """Whether the visit to every node takes only the GPUs that are free now."""
    takes_what_is_free: bool = False
    """Whether a check that finds too little free is left out, as long as any GPU is free."""
    may_preempt: bool = False
    """Whether jobs may go through a partition or QOS that preempts other people's."""

    def __post_init__(self) -> None:
        for name in self.job_options.keys() & _OWN_OPTIONS.keys():
            raise BadInput(f"--atf-job-option cannot give --{name}: {_OWN_OPTIONS[name]}")
        for name in ("queue_wait", "query_rate"):
            if not 0 < getattr(self, name) < 1e6:
                option = f"--atf-{name.replace('_', '-')}"
                raise BadInput(f"{option} must be above 0 and below a million")

    def with_defaults_from(self, environ: Mapping[str, str]) -> Site:
        """Fills the gaps from variables such as SBATCH_ACCOUNT, which users set on purpose."""
        partition, account, qos, reservation = (
            getattr(self, name) or submit_default(environ, name) for name in _SUBMIT_SETTINGS
        )
        return replace(self, partition=partition, account=account, qos=qos, reservation=reservation)

    @property
    def container(self) -> dict[str, str]:
        """The job options that are for srun alone: a script in a container could start no step."""
        return {name: value for name, value in self.job_options.items() if "container" in name}

    def options(self) -> dict[str, str]:
        """The options that every submission carries."""
        chosen = {name: value for name in _SUBMIT_SETTINGS if (value := getattr(self, name))}
        return {**chosen, **self.job_options}

    def batch_options(self) -> dict[str, str]:
        return {name: value for name, value in self.options().items() if name not in self.container}


def read_site(setting: Callable[[str], Any], workdir: Path, expect: Path | None) -> Site:
    """From the options as they were typed, each by the name of its field."""

    def number(name: str) -> float:
        try:
            return float(setting(name) or getattr(Site, name))
        except ValueError:
            option = f"--atf-{name.replace('_', '-')}"
            raise BadInput(f"{option} takes a plain number, not {setting(name)!r}") from None

    hostlist.expand(setting("nodes"))
    job_options = map(parse_options, setting("job_option"))
    named: dict[str, Any] = {name: setting(name) or None for name in (*_SUBMIT_SETTINGS, "nodes")}
    return Site(
        **named,
        workdir=workdir,
        queue_wait=number("queue_wait"),
        query_rate=number("query_rate"),
        job_options={name: value for each in job_options for name, value in each.items()},
        expect=_expectations(expect) if expect else None,
        free_gpus=setting("free_gpus"),
        may_preempt=setting("may_preempt"),
    )


def _expectations(path: Path) -> Expectations:
    from atf.conf.expectations import read

    return read(path)
