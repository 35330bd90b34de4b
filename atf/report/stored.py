"""A report as JSON. Every later release must open every earlier format.

Any change to the fields of `model` raises FORMAT_VERSION. A new field has a default, for older
files. tests/report/samples has a file of each version.
"""

from __future__ import annotations

import stat
from collections.abc import Iterator
from pathlib import Path

import msgspec

from atf.errors import BadInput
from atf.report.model import Mark, Report
from atf.report.text import one_line

FORMAT = "slurm-atf report"
FORMAT_VERSION = 3
FILE_NAME = "report.json"
SET_ASIDE_NAME = "report.earlier.json"
"""An earlier run's report.json that could not be replaced. It still knows the GPUs' ages."""
MAX_BYTES = 2**30

_LAST_FIELD = {1: "checks", 2: "past", 3: Report.__struct_fields__[-1]}
"""By format. A file must have each field of `Report` up to that one."""
_MOST_BYTES_INDENTED = 2**20


def encode(report: Report) -> Iterator[bytes]:
    """In pieces, so that a large report is never held twice."""
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, "verdict": report.verdict}
    before = b"{"
    for name, value in {**head, **msgspec.structs.asdict(report)}.items():
        data = msgspec.json.encode(value)
        if len(data) <= _MOST_BYTES_INDENTED:
            data = msgspec.json.format(data, indent=1).replace(b"\n", b"\n ")
        yield from (before, f'\n "{name}": '.encode(), data)
        before = b","
    yield b"\n}\n"


def load(path: Path) -> Report:
    """Reads a report's folder, or its JSON file."""
    try:
        file = path / FILE_NAME if path.is_dir() else path
        data = _bytes_of(file)
        parts = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    except OSError as error:
        raise BadInput(f"cannot read {error.filename or path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadInput(f"{file} is damaged, or is not a report's {FILE_NAME}: {error}") from None
    if parts.get("format") != msgspec.Raw(msgspec.json.encode(FORMAT)):
        raise BadInput(f"{file} is not a report that --atf-report wrote")
    try:
        head = msgspec.json.decode(data, type=_Head)
        if head.format_version > FORMAT_VERSION:
            raise BadInput(
                f"{file} has format version {head.format_version}, and this atf reads up to "
                f"{FORMAT_VERSION}. Upgrade slurm-atf to open it."
            )
        report = msgspec.json.decode(data, type=Report)
        damage = _damage(report, head, set(parts))
    except (msgspec.DecodeError, UnicodeError) as error:
        damage = str(error)
    if damage:
        raise BadInput(f"{file} is damaged: {one_line(damage, 200)}")
    # Before format 3, only the node told that its GPUs were out.
    for node in (node for shape in report.shapes for node in shape.nodes if node.unusable):
        for gpu in node.gpus:
            gpu.mark = Mark.OUT if gpu.mark is Mark.NOT_SAMPLED else gpu.mark
    return report


class _Head(msgspec.Struct):
    format_version: int
    verdict: object = None


def _bytes_of(file: Path) -> bytes:
    """A pipe will do, as in `atf compare <(ssh ...) new`. A device may never end."""
    status = file.stat()
    if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
        raise BadInput(f"{file} is a device, not a report")
    with file.open("rb") as stream:
        if status.st_size <= MAX_BYTES:
            if not stream.peek().lstrip().startswith(b"{"):
                raise BadInput(f"{file} is damaged, or is not a report's {FILE_NAME}")
            if len(data := stream.read((status.st_size or MAX_BYTES) + 1)) <= MAX_BYTES:
                return data
    raise BadInput(f"{file} is larger than any report: the limit is {MAX_BYTES >> 30} GiB")


def _damage(report: Report, head: _Head, keys: set[str]) -> str | None:
    if head.format_version not in _LAST_FIELD:
        return f"there is no format version {head.format_version}"
    fields = Report.__struct_fields__
    for name in fields[: fields.index(_LAST_FIELD[head.format_version]) + 1]:
        if name not in keys:
            return f"it has no {name}"
    if len({check.id for check in report.checks}) < len(report.checks):
        return "it lists a check twice"
    if head.verdict != report.verdict.value:
        return "its verdict does not follow from its checks"
    return None
