"""The `[[script]]` tables of site.toml: what users' scripts get, and must go on getting."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from atf.cluster.request import Request
from atf.cluster.site import Site
from atf.conf.expectations import ExpectedScript
from atf.errors import CouldNotCheck
from atf.scripts import script
from atf.scripts.bench import OnCluster
from atf.scripts.footprint import Footprint
from atf.scripts.trial import Fate, Trial
from atf.scripts.trying import Tester


def entry(path: Path) -> dict[str, Any]:
    """The table for a script as the cluster treats it now, less what is left to chance."""
    with Tester(OnCluster(Site())) as tester:
        trial = tester.try_(script.read(path))
    values, request = _values(trial), Request(trial.script.request)
    gres = request.per_node + request.per_job + request.per_task + request.per_socket
    if not any(item.type for item in gres):
        values.pop("gpu_types", None)
    is_spread_freely = request.has("gpus", "gpus-per-task", "ntasks-per-gpu", "ntasks")
    if is_spread_freely and not request.number("nodes"):
        values.pop("nodes", None)
    if request.has("gpus") and request.number("nodes") != 1 and values.get("gpus") != 1:
        values.pop("gpus_per_rank", None)
    return {"path": str(path), **{key: value for key, value in values.items() if value != 0}}


def differences(expected: ExpectedScript, trial: Trial) -> Iterator[str]:
    values = _values(trial)
    if values["outcome"] != expected.outcome:
        yield f'its outcome is "{values["outcome"]}", and should be "{expected.outcome}"'
        return
    for key, value in values.items():
        due = getattr(expected, key)
        if key in ("gpu_types", "warnings", "gpus_per_rank", "cpus_per_rank") and due:
            due = sorted(due) if isinstance(due[0], str) else [sorted(each) for each in due]
        if due not in (None, value):
            yield f"it has {key} = {value}, and should have {due}"


def _values(trial: Trial) -> dict[str, Any]:
    if trial.fate is Fate.UNKNOWN:
        raise CouldNotCheck(f"{trial.script.name}: {' '.join(trial.causes)}")
    got = Footprint.of(trial)
    if got.fate is not Fate.WORKS:
        return {"outcome": got.fate.value}
    return {
        "outcome": got.fate.value,
        "nodes": len(got.cpus),
        "gpus": sum(got.gpus),
        "shares": sum(got.shares),
        "cpus": sum(got.cpus),
        "memory": sum(got.memory),
        "gpu_types": list(got.gpu_types),
        "ranks": [len(step) for step in got.gpus_per_rank],
        "gpus_per_rank": [sorted(set(step)) for step in got.gpus_per_rank],
        "cpus_per_rank": [sorted(set(step)) for step in got.cpus_per_rank],
        "warnings": list(got.warnings),
    }
