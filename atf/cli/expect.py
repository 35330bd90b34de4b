"""`atf expect`: the cluster as it is, as a first site.toml."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

import click

from atf.cluster import attached
from atf.conf.expectations import FORMAT_VERSION, gpus_by_type
from atf.errors import CouldNotCheck
from atf.slurm import hostlist, queries
from atf.slurm.gres import SHARED, total
from atf.slurm.records import NodeRecord

_EXAMPLES = """
# A group of nodes may also demand: real_cards = true, model = "H200", min_driver = "550.54",
# confinement = true, mps_enforced = true. A policy is a request, and what must become of it:
#
# [[policy]]
# request = "--gres=gpu:1"
# cpus = 8
# memory = "64G"
#
# [[policy]]
# request = "--exclusive"
# refused = "exclusive jobs are not allowed\""""


@click.command("expect")
def command() -> None:
    """Print the cluster's GPU nodes as a file for --atf-expect.

    Submits no job and changes nothing. Check it against what you bought, and keep it in git.
    """
    slurm = attached.connect()
    name = queries.config(slurm).get("clustername", "")
    records = [record for record in queries.nodes(slurm).values() if total(record.gres, "gpu")]
    if not records:
        raise CouldNotCheck(f"no node of the cluster {name} has GPUs; `atf doctor` may tell why")
    lines = [f"version = {FORMAT_VERSION}", f"cluster = {_quoted(name)}", *_groups(records)]
    if out := [record for record in records if record.trouble]:
        lines += [
            "",
            "# These take no jobs, and that is known. Remove each once it is back.",
            "[out]",
        ]
        lines += [f"{_quoted(each.name)} = {_quoted(str(each.trouble))}" for each in out]
    click.echo("\n".join([*lines, _EXAMPLES]))


def _groups(records: Iterable[NodeRecord]) -> Iterator[str]:
    alike: dict[tuple[str, ...], list[str]] = {}
    for record in records:
        counts = ", ".join(f"{_key(t)} = {n}" for t, n in gpus_by_type(record.gres).items())
        lines = (
            f"gpus = {{ {counts} }}",
            *(f"{kind} = {n}" for kind in SHARED if (n := total(record.gres, kind))),
            f"partitions = [{', '.join(map(_quoted, sorted(record.members('Partitions'))))}]",
        )
        alike.setdefault(lines, []).append(record.name)
    for lines, names in alike.items():
        yield from ("", "[[nodes]]", f"names = {_quoted(hostlist.compress(names))}", *lines)


def _key(text: str) -> str:
    return text if text.isascii() and text.replace("_", "").isalnum() else _quoted(text)


def _quoted(text: str) -> str:
    """JSON's strings are TOML's too, once nothing unprintable is left."""
    return json.dumps("".join(c if c.isprintable() else " " for c in text), ensure_ascii=False)
