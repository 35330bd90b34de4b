"""scontrol's fields. Whole numbers come as int, and `(null)` as None."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from atf.functions import context
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm
from atf.slurm.gres import parse_ranges

Fields = dict[str, Any]


def get_job(job_id: int | str) -> Fields:
    """Empty if the controller knows no such job."""
    records = queries.jobs(_slurm(), str(job_id)) if job_id else []
    own = [record for record in records if record.id == str(job_id)] or records
    return _typed(own[0].fields) if own else {}


def get_job_parameter(job_id: int | str, name: str, default: Any = None) -> Any:
    return _field(get_job(job_id), name, default)


def get_step_parameter(step_id: str, name: str, default: Any = None) -> Any:
    records = queries.steps(_slurm(), str(step_id))
    return _field(_typed(records[0].fields), name, default) if records else default


def get_nodes() -> dict[str, Fields]:
    """The nodes that the run may use, by name."""
    names = context.current().provider.inventory.nodes
    return {name: _typed(record.fields) for name, record in queries.nodes(_slurm(), names).items()}


def get_node_parameter(node: str, name: str, default: Any = None) -> Any:
    record = queries.nodes(_slurm(), [node]).get(node)
    return _field(_typed(record.fields), name, default) if record else default


def get_config_parameter(name: str, default: Any = None) -> Any:
    """Always as text."""
    return queries.config(_slurm()).get(name.lower(), default)


def range_to_list(text: str) -> list[int]:
    """`1,3-5` as [1, 3, 4, 5]."""
    return parse_ranges(str(text))


def node_range_to_list(text: str) -> list[str]:
    """`n[1-2]` as ["n1", "n2"]."""
    return hostlist.expand(text)


def _slurm() -> Slurm:
    return context.current().provider.slurm


def _typed(fields: Mapping[str, str]) -> Fields:
    return {
        key: int(value) if value.isdecimal() else None if value == "(null)" else value
        for key, value in fields.items()
    }


def _field(fields: Fields, name: str, default: Any) -> Any:
    return next((value for key, value in fields.items() if key.lower() == name.lower()), default)
