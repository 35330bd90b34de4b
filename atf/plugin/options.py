"""The `--atf-*` options that say which cluster to test and how. Each is also an ini setting."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import pytest

from atf import defects
from atf.cluster.site import Site
from atf.conf import expectations
from atf.errors import BadInput
from atf.slurm import hostlist
from atf.slurm.options import parse_options

_KINDS = ("auto", "sandbox", "attach")
_SETTINGS = {
    "cluster": ("KIND", "auto (attach where Slurm is configured, else sandbox), sandbox or attach"),
    "partition": ("NAME", "submit to this partition instead of the default one"),
    "account": ("NAME", "charge this account"),
    "qos": ("NAME", "submit with this QOS"),
    "reservation": ("NAME", "run inside this reservation"),
    "nodes": ("HOSTLIST", "run on these nodes only, as in gpu[01-04]"),
    "workdir": ("DIR", "a folder that the nodes can read and write (default: the current one)"),
    "expect": ("FILE", "fail where the cluster differs from this site.toml (see `atf expect`)"),
    "queue_wait": ("SECONDS", f"how long to wait for busy nodes (default: {Site.queue_wait:g})"),
    "query_rate": ("N", f"the most status queries in a second (default: {Site.query_rate:g})"),
}


@dataclass(frozen=True)
class Options:
    cluster: str
    site: Site
    every_node: bool
    accepted_defects: frozenset[str]


_OPTIONS = pytest.StashKey[Options]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("atf", "Slurm acceptance tests")
    for name, (metavar, text) in _SETTINGS.items():
        group.addoption(f"--atf-{name.replace('_', '-')}", metavar=metavar, help=text)
        parser.addini(f"atf_{name}", text)
    text = "also check each GPU of each selected node"
    group.addoption("--atf-every-node", action="store_true", help=text)
    parser.addini("atf_every_node", text, type="bool", default=False)
    text = "check each GPU that is free now, and wait for none (implies --atf-every-node)"
    group.addoption("--atf-free-gpus", action="store_true", help=text)
    parser.addini("atf_free_gpus", text, type="bool", default=False)
    text = "give every job this option, as in --atf-job-option=--wckey=gpu (repeatable)"
    group.addoption("--atf-job-option", metavar="OPTION", action="append", default=[], help=text)
    parser.addini("atf_job_option", text, type="linelist")
    text = "let this known defect of Slurm pass as an expected failure (repeatable)"
    group.addoption("--atf-accept-defect", metavar="ID", action="append", default=[], help=text)
    parser.addini("atf_accept_defect", text, type="args")


def options_of(config: pytest.Config) -> Options:
    if _OPTIONS not in config.stash:
        try:
            config.stash[_OPTIONS] = _read(config)
        except BadInput as error:
            raise pytest.UsageError(str(error)) from None
    return config.stash[_OPTIONS]


def _read(config: pytest.Config) -> Options:
    def setting(name: str) -> str | None:
        return str(config.getoption(f"atf_{name}") or config.getini(f"atf_{name}")).strip() or None

    def number(name: str, default: float) -> float:
        try:
            return float(setting(name) or default)
        except ValueError:
            option = f"--atf-{name.replace('_', '-')}"
            raise BadInput(f"{option} takes a plain number, not {setting(name)!r}") from None

    def path(name: str) -> Path | None:
        """A path in an ini file counts from that file, and a typed one from where it was typed."""
        ini = None if config.getoption(f"atf_{name}") else config.inipath
        base = ini.parent if ini else config.invocation_params.dir
        return base / Path(text).expanduser() if (text := setting(name)) else None

    if config.getoption("atf_expect") == "":  # as from an unset variable
        raise BadInput("--atf-expect needs a file")
    kind = setting("cluster") or "auto"
    if kind not in _KINDS:
        raise BadInput(f"--atf-cluster is one of {', '.join(_KINDS)}, not {kind!r}")
    hostlist.expand(setting("nodes") or "")
    job_options = [*config.getini("atf_job_option"), *config.getoption("atf_job_option")]
    site = Site(
        partition=setting("partition"),
        account=setting("account"),
        qos=setting("qos"),
        reservation=setting("reservation"),
        nodes=setting("nodes"),
        workdir=path("workdir") or config.invocation_params.dir,
        queue_wait=number("queue_wait", Site.queue_wait),
        query_rate=number("query_rate", Site.query_rate),
        job_options={k: v for text in job_options for k, v in parse_options(text).items()},
        expect=expectations.read(file) if (file := path("expect")) else None,
        free_gpus=bool(config.getoption("atf_free_gpus") or config.getini("atf_free_gpus")),
    )
    listed = [*config.getoption("atf_accept_defect"), *config.getini("atf_accept_defect")]
    accepted = (defects.find(each).id for ids in listed for each in ids.split(",") if each)
    every_node = config.getoption("atf_every_node") or config.getini("atf_every_node")
    return Options(kind, site, bool(every_node or site.free_gpus), frozenset(accepted))
