"""What the doctor reports."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from atf.conf.conffile import Place
from atf.slurm.version import Version

FORMAT_VERSION = 1
TOO_FEW = 'The node becomes invalid: "count reported lower than configured".'

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong or risky. One without nodes concerns the whole cluster."""

    id: str
    severity: Severity
    cause: str
    fix: str
    place: Place | None = None
    nodes: tuple[str, ...] = ()
    slurm_says: str | None = None
    stops_node: bool = False
    """Whether the nodes cannot serve with this fault. In a warning the fault is only suspected."""

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "severity": self.severity,
            "cause": self.cause,
            "fix": self.fix,
            "file": str(self.place.path) if self.place else None,
            "line": self.place.line if self.place else None,
            "nodes": list(self.nodes),
            "slurm_says": self.slurm_says,
        }


def error(id: str, place: Place | None, cause: str, fix: str) -> Finding:
    """A fault that leaves the nodes in service, so that nobody may have noticed it."""
    return Finding(id, "error", cause, fix, place)


def warning(id: str, place: Place | None, cause: str, fix: str) -> Finding:
    return Finding(id, "warning", cause, fix, place)


def stopper(id: str, place: Place | None, cause: str, fix: str, *, sure: bool = True) -> Finding:
    """A fault that kills a daemon or makes a node invalid."""
    return Finding(id, "error" if sure else "warning", cause, fix, place, stops_node=True)


def merged(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Errors first, and findings that differ only in their nodes as one."""
    nodes: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        key = dataclasses.replace(finding, nodes=())
        nodes.setdefault(key, {}).update(dict.fromkeys(finding.nodes))
    joined = (dataclasses.replace(key, nodes=tuple(names)) for key, names in nodes.items())
    return tuple(sorted(joined, key=lambda finding: finding.severity != "error"))


def series(number: tuple[int, int]) -> str:
    """`(22, 5)` as `22.05`."""
    return f"{number[0]}.{number[1]:02}"


@dataclass(frozen=True)
class Diagnosis:
    """All that the doctor found out."""

    subject: str
    version: Version | None
    """The Slurm that the findings are for."""
    findings: tuple[Finding, ...] = ()
    unchecked: tuple[str, ...] = ()
    """What kept the doctor from a verdict."""
    notes: tuple[str, ...] = ()
    """What the verdict assumes."""

    @property
    def verdict(self) -> Literal["healthy", "errors", "could-not-check"]:
        if any(finding.severity == "error" for finding in self.findings):
            return "errors"
        return "could-not-check" if self.unchecked else "healthy"

    @property
    def exit_code(self) -> int:
        return {"healthy": 0, "errors": 1, "could-not-check": 2}[self.verdict]

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "subject": self.subject,
            "slurm_version": str(self.version) if self.version else None,
            "verdict": self.verdict,
            "findings": [finding.as_json() for finding in self.findings],
            "unchecked": list(self.unchecked),
            "notes": list(self.notes),
        }
