"""Every option and marker, the tools' too. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `atf test` reads the table too, and should not wait for pytest to load
    import pytest

# By name: what it takes, if anything, and its help. One that ends in "..." can be repeated.
OPTIONS = {
    "cluster": ("KIND", "attach, sandbox, or auto: attach where Slurm is set up"),
    "like": ("DIR", "test a private twin of the site whose files are here"),
    "slurm": ("RELEASE", "the Slurm of a sandbox or twin: 24.11, or a folder"),
    "partition": ("NAME", "submit to this partition"),
    "account": ("NAME", "charge this account"),
    "qos": ("NAME", "submit with this QOS"),
    "reservation": ("NAME", "run inside this reservation"),
    "nodes": ("HOSTLIST", "run on these nodes only, as in gpu[01-04]"),
    "job_option": ("OPT...", "give every job this option, as in --wckey=gpu"),
    "workdir": ("DIR", "a folder that the nodes share (default: this one)"),
    "queue_wait": ("SECONDS", "how long to wait for busy nodes"),
    "query_rate": ("N", "the most status queries in a second"),
    "expect": ("FILE", "fail where the cluster differs from this site.toml"),
    "every_node": ("", "also check each GPU of each selected node"),
    "free_gpus": ("", "check just the GPUs that are free now, by short jobs"),
    "may_preempt": ("", "allow jobs that could preempt other people's"),
    "dry_run": ("", "print the plan, and start no job"),
    "real_gpus": ("", "insist on real cards; a sandbox takes this machine's"),
    "accept_defect": ("ID...", "known defects that fail nothing: ids, all or none"),
    "report": ("DIR", "write report.html, report.json and junit.xml here"),
    "note": ("TEXT", "put this in the report, such as a ticket's number"),
    "earlier": ("DIR...", "earlier reports, to tell when each GPU was last right"),
    "max_age": ("AGE", "fail if that is longer ago than this, as in 7d or 36h"),
    "metrics": ("FILE", "write metrics for node_exporter's textfile collector"),
    "detailed_status": ("", "exit with 3, not 1, where nothing is known to be wrong"),
}
_MARKERS = (
    "atf: uses a Slurm cluster (set by itself)",
    "atf_needs(...): what a test needs of the cluster; write it as atf.needs(...)",
    "atf_every_node: runs exactly if --atf-every-node is given",
    "atf_expect: runs exactly if --atf-expect is given",
    "atf_reads_only: starts no job, so it also runs with --atf-free-gpus",
    "atf_real_gpus: needs real GPUs, not a sandbox's stand-ins",
    "slow: takes long; tests that were written for Slurm's own library use it",
    "smoke: the quick acceptance of any GPU site",
)


def flag(name: str) -> str:
    return f"--atf-{name.replace('_', '-')}"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("atf", "Slurm acceptance tests")
    for name, (takes, text) in OPTIONS.items():
        if not takes:
            group.addoption(flag(name), action="store_true", default=None, help=text)
            parser.addini(f"atf_{name}", text, type="bool", default=False)
        else:
            many = takes.endswith("...")
            action = "append" if many else "store"
            group.addoption(flag(name), metavar=takes.rstrip("."), action=action, help=text)
            ini_type: Any = "linelist" if many else "string"
            parser.addini(f"atf_{name}", text, ini_type)
    group.addoption("--atf-command", action="store_true", help=argparse.SUPPRESS)  # `atf test`
    group.addoption("--atf-accepted", help=argparse.SUPPRESS)  # `atf nightly`


def pytest_cmdline_main(config: pytest.Config) -> None:
    if setting(config, "dry_run"):  # one process makes the plan
        vars(config.option).update(numprocesses=0, dist="no", tx=[])


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


def setting(config: pytest.Config, name: str) -> Any:
    """As typed, or else from the ini file. A repeatable one adds up. What is not set is false."""
    typed, stored = config.getoption(f"atf_{name}"), config.getini(f"atf_{name}")
    if isinstance(stored, list):
        return [*stored, *(typed or ())]
    return (typed or stored).strip() if isinstance(stored, str) else typed or stored


def refuse_empty(config: pytest.Config) -> None:
    """An unset shell variable must not widen a run, or turn one of its checks off."""
    for name, (takes, _) in OPTIONS.items():
        typed = config.getoption(f"atf_{name}") if takes and name != "note" else None
        if any(text is not None and not text.strip() for text in _listed(typed)):
            import pytest

            what = {"DIR": "folder", "FILE": "file"}.get(takes.rstrip("."), "value")
            raise pytest.UsageError(f"{flag(name)} needs a {what}. Is a shell variable unset?")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def paths(config: pytest.Config, name: str) -> list[Path]:
    """A path in an ini file counts from that file, and a typed one from where it was typed."""
    here, typed = config.invocation_params.dir, config.getoption(f"atf_{name}")
    beside_ini = config.inipath.parent if config.inipath and config.inipath.is_file() else here
    return [
        (here if typed and text in typed else beside_ini) / Path(text).expanduser()
        for text in _listed(setting(config, name))
        if text
    ]


def path(config: pytest.Config, name: str) -> Path | None:
    return next(iter(paths(config, name)), None)
