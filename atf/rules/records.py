"""The controller's record of a job shows what was requested."""

from __future__ import annotations

import re
from collections.abc import Iterator

from atf.rules.hold import Hold
from atf.rules.violation import Rule, Violation
from atf.slurm.gres import Gres, parse_gres
from atf.slurm.records import JobRecord


def as_requested(job: Hold, record: JobRecord) -> Iterator[Violation]:
    request = job.request
    due = {
        "TresPerNode": request.per_node,
        "TresPerJob": request.per_job,
        "TresPerSocket": request.per_socket,
        "TresPerTask": request.per_task,
        "CpusPerTres": [Gres("gpu", count=request.number("cpus-per-gpu"))],
        "MemPerTres": [Gres("gpu", count=request.number("mem-per-gpu"))],
    }
    for field, items in due.items():
        shown = record.fields.get(field, "")
        # Before 23.11 a record may say `gres:gres:gpu`.
        has = parse_gres(re.sub(r"(?<![^,])(gres[:/])+", "", shown))
        if any(item.count and item.name != "none" and item not in has for item in items):
            text = f"asked with {request}, and its record has {field}={shown}"
            yield _lacks(job, text, f"{field}={shown}")
    if request.has_flag("enforce-binding") and "GresEnforceBind=Yes" not in record.text:
        yield _lacks(job, "asked for enforce-binding, and its record lacks it", "GresEnforceBind=")
    for option, field in (("gpu-bind", "TresBind"), ("gpu-freq", "TresFreq")):
        value, shown = request.options.get(option), record.fields.get(field, "")
        if value and f"gpu:{value}" not in shown:
            text = f"asked for {value}, and its record has {field}={shown}"
            yield _lacks(job, text, f"{field}={shown}")


def _lacks(job: Hold, text: str, field: str) -> Violation:
    return Violation(Rule.RECORD, f"{job} {text}", (job,), answer=field)
