"""scontrol's fields. Whole numbers come as int, and `(null)` as None."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from atf.errors import Wrong
from atf.functions import context
from atf.sandbox.files import node_keys
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm
from atf.slurm.gres import parse_ranges
from atf.slurm.records import NodeRecord, parse_fields

Fields = dict[str, Any]
# The keys of `scontrol --json`, which older releases lack, and the text's keys for the same.
_JSON_KEYS = {
    "name": "NodeName", "gres": "Gres", "gres_used": "GresUsed", "cpus": "CPUTot",
    "sockets": "Sockets", "cores": "CoresPerSocket", "threads": "ThreadsPerCore",
    "real_memory": "RealMemory",
}  # fmt: skip


def get_job(job_id: int | str, quiet: bool = False) -> Fields:
    """Empty if the controller knows no such job. Of a key for each node, the last counts."""
    records = queries.jobs(_slurm(), str(job_id)) if job_id else []
    if not records:
        return {}
    record = next((record for record in records if record.id == str(job_id)), records[0])
    per_node = re.findall(r"^ +Nodes=\S+ CPU_IDs=.*", record.text, re.MULTILINE)
    return _typed({**record.fields, **parse_fields("".join(per_node[-1:]))})


def get_job_parameter(
    job_id: int | str, name: str, default: Any = None, quiet: bool = False, fatal: bool = False
) -> Any:
    if not (fields := get_job(job_id)) and fatal:
        raise Wrong(f"the controller knows no job {job_id}")
    return _field(fields, name, default)


def get_step_parameter(step_id: str, name: str, default: Any = None) -> Any:
    records = queries.steps(_slurm(), str(step_id))
    return _field(_typed(records[0].fields), name, default) if records else default


def get_nodes(live: bool = True, quiet: bool = False, fatal: bool = False) -> dict[str, Fields]:
    """The nodes that the run may use, by name. Unless `live`, a sandbox's lines of slurm.conf."""
    module = context.current()
    if not live and module.session.builds_shapes:
        nodes = module.required.shape(module.view.files_made_early()).named_nodes()
        return {name: {"NodeName": name, **node_keys(node)} for name, node in nodes.items()}
    records = queries.nodes(_slurm(), module.provider.inventory.nodes)
    return {name: _node_fields(record) for name, record in records.items()}


def get_node_parameter(node: str, name: str, default: Any = None) -> Any:
    record = queries.nodes(_slurm(), [node]).get(node)
    return _field(_node_fields(record), name, default) if record else default


def get_reservation_parameter(resv_name: str, parameter_name: str, default: Any = None) -> Any:
    if not (fields := queries.reservations(_slurm()).get(resv_name)):
        raise Wrong(f"the controller knows no reservation {resv_name!r}")
    return _field(_typed(fields), parameter_name, default)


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


def _node_fields(record: NodeRecord) -> Fields:
    text = _typed(record.fields)
    as_json = {key: text.get(shown) or "" for key, shown in _JSON_KEYS.items()}
    state = sorted(record.states, key=lambda word: not text["State"].startswith(word))
    return {**text, **as_json, "state": state}


def _typed(fields: Mapping[str, str]) -> Fields:
    return {
        key: int(value) if value.isdecimal() else None if value == "(null)" else value
        for key, value in fields.items()
    }


def _field(fields: Fields, name: str, default: Any) -> Any:
    alike = (value for key, value in fields.items() if key.lower() == name.lower())
    return fields[name] if name in fields else next(alike, default)
