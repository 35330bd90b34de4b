"""`atf expect`: the cluster as it is, as a first site.toml."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
import tomli_w

from atf.cluster import attached
from atf.conf.expectations import FORMAT_VERSION, gpus_by_type
from atf.errors import CouldNotCheck
from atf.slurm import hostlist, queries
from atf.slurm.gres import SHARED, total
from atf.slurm.records import NodeRecord

_EXAMPLES = """\
# A group of nodes may also demand: real_cards = true, model = "H200", min_driver = "550.54",
# confinement = true, mps_enforced = true, mps_multiuser = true, health = "dcgmi diag -r 1".
# A policy is a request, and what must become of it:
#
# [[policy]]
# request = "--gres=gpu:1"
# partition = "gpu"
# cpus = 8
# memory = "64G"
# max_gpus = 16
#
# [[policy]]
# request = "--exclusive"
# refused = "exclusive jobs are not allowed\""""


@click.command("expect")
@click.option(
    "--script",
    "scripts",
    multiple=True,
    metavar="PATH",
    type=click.Path(path_type=Path),
    help="Also write down what this job script gets, as `atf try` finds it. Repeatable.",
)
def command(scripts: tuple[Path, ...]) -> None:
    """Print the cluster's GPU nodes as a file for --atf-expect.

    Check it against what you bought, and keep it in git. Without --script it submits no job.
    """
    slurm = attached.connect()
    name = queries.config(slurm).get("clustername", "")
    records = [record for record in queries.nodes(slurm).values() if total(record.gres, "gpu")]
    if not records:
        raise CouldNotCheck(f"no node of the cluster {name} has GPUs; `atf doctor` may tell why")
    parts = [tomli_w.dumps({"version": FORMAT_VERSION, "cluster": name})]
    parts += [_table("nodes", group) for group in _groups(records)]
    if out := {record.name: record.trouble for record in records if record.trouble}:
        remark = "# These take no jobs, and that is known. Remove each once it is back.\n"
        parts.append(remark + tomli_w.dumps({"out": out}))
    if scripts:
        from atf.scripts.guard import entry

        parts += [_table("script", entry(script)) for script in scripts]
    click.echo("\n".join([*parts, _EXAMPLES]))


def _groups(records: Iterable[NodeRecord]) -> Iterator[dict[str, Any]]:
    alike: dict[str, tuple[dict[str, Any], list[str]]] = {}
    for record in records:
        group = {
            **{kind: count for kind in SHARED if (count := total(record.gres, kind))},
            "partitions": sorted(record.members("Partitions")),
            "gpus": gpus_by_type(record.gres),
        }
        alike.setdefault(repr(group), (group, []))[1].append(record.name)
    return ({"names": hostlist.compress(names), **group} for group, names in alike.values())


def _table(name: str, values: dict[str, Any]) -> str:
    """With a line for each key, so that one more can be added at the end."""
    return f"[[{name}]]\n" + "".join(f"{key} = {_inline(each)}\n" for key, each in values.items())


def _inline(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(tomli_w.dumps(value).splitlines())} }}"
    return tomli_w.dumps({"key": value}).partition(" = ")[2].rstrip()
