"""A report as JSON. Every later release must open every earlier format.

Any change to the fields of `model` raises FORMAT_VERSION. A new field names the format that added
it, and has a default for older files. tests/report/samples has a file of each version.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import math
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from atf.errors import BadInput
from atf.report.model import Report
from atf.report.text import one_line, plain

FORMAT = "slurm-atf report"
FORMAT_VERSION = 2
FILE_NAME = "report.json"

_T = TypeVar("_T")
_hints = functools.cache(get_type_hints)


def dumps(report: Report) -> str:
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, "verdict": report.verdict.value}
    return json.dumps({**head, **to_data(report)}, indent=1) + "\n"


def load(path: Path) -> Report:
    """Reads a report's folder, or its JSON file."""
    try:
        file = path / FILE_NAME if path.is_dir() else path
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise BadInput(f"cannot read {error.filename or path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file} is damaged, or is not a report's {FILE_NAME}: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise BadInput(f"{file} is not a report that --atf-report wrote")
    try:
        version = _read(int, data.get("format_version"), "format_version")
        if version > FORMAT_VERSION:
            raise BadInput(
                f"{file} has format version {version}, and this atf reads up to "
                f"{FORMAT_VERSION}. Upgrade slurm-atf to open it."
            )
        if version < 1:
            raise _Damage(f"there is no format version {version}")
        report: Report = _read(Report, data, "report", version)
        if len({check.id for check in report.checks}) < len(report.checks):
            raise _Damage("it lists a check twice")
        if data.get("verdict") != report.verdict.value:
            raise _Damage("its verdict does not follow from its checks")
    except _Damage as damage:
        raise BadInput(f"{file} is damaged: {damage}") from None
    return report


def to_data(value: Any, clean: Callable[[str], str] = plain) -> Any:
    """Part of a report as lists and dictionaries, with all of its text passed through `clean`."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, list):
        return [to_data(each, clean) for each in value]
    if dataclasses.is_dataclass(value):
        # An id must stay the same in every environment, and apart from all others.
        fields = vars(value).items()
        return {name: to_data(each, plain if name == "id" else clean) for name, each in fields}
    if isinstance(value, dict):
        return {clean(key): to_data(each, clean) for key, each in value.items()}
    return value


def from_data(kind: type[_T], data: object) -> _T:
    return cast(_T, _read(kind, data, "report"))


class _Damage(Exception):
    pass


def _read(kind: Any, data: object, place: str, version: int = FORMAT_VERSION) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return None if data is None else _read(parts[0], data, place, version)
    if origin is list and isinstance(data, list):
        return [_read(parts[0], each, f"{place}[{at}]", version) for at, each in enumerate(data)]
    if origin is dict and isinstance(data, dict):
        return {plain(key): _read(parts[1], each, place, version) for key, each in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        known = (
            each for each in dataclasses.fields(kind) if each.metadata.get("since", 1) <= version
        )
        hints = {each.name: _hints(kind)[each.name] for each in known}
        if missing := [name for name in hints if name not in data]:
            raise _Damage(f"{place} has no {missing[0]}")
        return kind(
            **{
                name: _read(of, data[name], f"{place}.{name}", version)
                for name, of in hints.items()
            }
        )
    if isinstance(kind, enum.EnumMeta) and isinstance(data, str):
        try:
            return kind(data)
        except ValueError:
            pass
    if kind is str and isinstance(data, str):
        return plain(data)
    if kind is float and (type(data) is int or (type(data) is float and math.isfinite(data))):
        return data
    if kind in (int, bool) and type(data) is kind:
        return data
    raise _Damage(f"{place} cannot be {one_line(json.dumps(data), 60)}")
