"""The site.toml that `atf nightly` keeps: the cluster as `atf expect` sees it."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from atf.cluster import attached
from atf.conf import expectations
from atf.errors import CouldNotCheck
from atf.report import files, grid, words
from atf.slurm import hostlist, queries

_FACTS = ("names", "gpus", "mps", "shard", "partitions")
"""The keys of a group that say what its nodes have. The others are the site's demands."""
_HEADING = "# Written by `atf nightly`. With --accept it rewrites the nodes and [out].\n\n"
# `python -m` would let any file of the current folder stand in for a module.
_ATF = "import sys; sys.path[0] = sys.argv.pop(1); from atf.cli import main; main()"


def write_down(file: Path, *, accept: bool) -> list[str]:
    """Keeps the file's policies and demands. Returns what to tell of it.

    A node that Slurm has rejected, or that is in no partition, is listed as out only to `accept`.
    """
    argv = [sys.executable, "-c", _ATF, sys.path[0], "expect"]
    result = subprocess.run(argv, capture_output=True, encoding="utf-8", errors="replace")
    if result.returncode:
        raise CouldNotCheck(result.stderr.strip().removeprefix("Error: "))
    site = tomli.loads(result.stdout)
    names = [name for group in site["nodes"] for name in _names(group["names"])]
    out = {}
    for name, record in queries.nodes(attached.connect(), names).items():
        state, is_fault = grid.outage(record) or ("", False)
        if not record.members("Partitions"):
            state, is_fault = state or "in no partition", True
        if state and (accept or not is_fault):
            out[name] = words.without_time(state)
    site["out"] = out
    news = [f"The site is written down in {file}: {hostlist.compress(names)}."]
    if file.exists():
        expectations.read(file)  # which names any mistake in it
        before = file.read_bytes()
        _keep_own(site, tomli.loads(before.decode("utf-8-sig")))
        files.replace(copy := file.with_name(f"{file.name}.old"), [before])
        news.append(f"The file as it was is now {copy.name}.")
    if out:
        news.append(f"{hostlist.compress([*out])} takes no jobs, and is listed there under [out].")
    files.replace(file, [(_HEADING + tomli_w.dumps(site)).encode()])
    return news


def _keep_own(site: dict[str, Any], old: dict[str, Any]) -> None:
    demands = {
        name: tuple((key, value) for key, value in group.items() if key not in _FACTS)
        for group in old.get("nodes", ())
        for name in _names(group["names"])
    }
    groups = []
    for group in site["nodes"]:
        parts: dict[str, list[str]] = {}
        for name in _names(group["names"]):
            parts.setdefault(repr(demands.get(name, ())), []).append(name)
        for names in parts.values():
            groups.append(
                {**group, "names": hostlist.compress(names), **dict(demands.get(names[0], ()))}
            )
    site["nodes"] = groups
    for names, reason in old.get("out", {}).items():
        site["out"].update({name: reason for name in _names(names) if name in site["out"]})
    site.update({key: value for key, value in old.items() if key not in site})


def _names(value: str | list[str]) -> list[str]:
    lists = [value] if isinstance(value, str) else value
    return [name for each in lists for name in hostlist.expand(each)]
