"""What the doctor reports."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from atf.conf.conffile import Place
from atf.defects.acceptance import Acceptance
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
    defect: str | None = None
    """The known defect of Slurm's that this comes down to."""
    more_places: tuple[Place, ...] = ()
    """Other lines that have the same fault."""

    @property
    def surely_stops_node(self) -> bool:
        return self.stops_node and self.severity == "error"

    def due_to(self, defect: str) -> Finding:
        cause = f"{self.cause.removesuffix('.')} (known defect {defect})."
        return dataclasses.replace(self, cause=cause, defect=defect)

    def as_json(self) -> dict[str, Any]:
        more = [{"file": str(place.path), "line": place.line} for place in self.more_places]
        return {
            "id": self.id,
            "severity": self.severity,
            "cause": self.cause,
            "fix": self.fix,
            "file": str(self.place.path) if self.place else None,
            "line": self.place.line if self.place else None,
            **({"more_lines": more} if more else {}),
            "nodes": list(self.nodes),
            "slurm_says": self.slurm_says,
        }


@dataclass(frozen=True)
class FindingKind:
    """What a check can find. docs/doctor.md lists those that stand at the top of a module here."""

    id: str
    summary: str

    def error(self, place: Place | None, cause: str, fix: str, *, sure: bool = True) -> Finding:
        """A fault that leaves the nodes in service, so that nobody may have noticed it."""
        return Finding(self.id, "error" if sure else "warning", cause, fix, place)

    def warning(self, place: Place | None, cause: str, fix: str) -> Finding:
        return self.error(place, cause, fix, sure=False)

    def stopper(self, place: Place | None, cause: str, fix: str, *, sure: bool = True) -> Finding:
        """A fault that kills a daemon or makes a node invalid."""
        return dataclasses.replace(self.error(place, cause, fix, sure=sure), stops_node=True)


SYNTAX = FindingKind("syntax", "a line or key that Slurm cannot read: daemons do not start")


def merged(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Errors first, and findings that differ only in their nodes and lines as one."""
    alike: dict[Finding, tuple[dict[str, None], dict[Place, None]]] = {}
    for finding in findings:
        key = dataclasses.replace(finding, nodes=(), place=None, more_places=())
        nodes, places = alike.setdefault(key, ({}, {}))
        nodes.update(dict.fromkeys(finding.nodes))
        places.update(dict.fromkeys(filter(None, (finding.place, *finding.more_places))))
    joined = (
        dataclasses.replace(
            key, nodes=(*nodes,), place=next(iter(places), None), more_places=(*places,)[1:]
        )
        for key, (nodes, places) in alike.items()
    )
    return tuple(sorted(joined, key=lambda finding: finding.severity != "error"))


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
    unread: tuple[str, ...] = ()
    """What only atf's own rules have seen, and not the daemons of that Slurm."""
    defects: tuple[Finding, ...] = ()
    """The known defects that are accepted, or that harm nobody here."""

    @property
    def verdict(self) -> Literal["healthy", "errors", "could-not-check"]:
        if any(finding.severity == "error" for finding in self.findings):
            return "errors"
        return "could-not-check" if self.unchecked else "healthy"

    @property
    def exit_code(self) -> int:
        return {"healthy": 0, "errors": 1, "could-not-check": 2}[self.verdict]

    def accepting(self, acceptance: Acceptance) -> Diagnosis:
        """With the known defects set aside that would fail no run of the suite."""

        def counts(it: Finding) -> bool:
            return not it.defect or acceptance.fails(it.defect, is_harmful=it in self.findings)

        everything = self.findings + self.defects
        return dataclasses.replace(
            self,
            findings=tuple(filter(counts, everything)),
            defects=tuple(it for it in everything if not counts(it)),
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "subject": self.subject,
            "slurm_version": str(self.version) if self.version else None,
            "verdict": self.verdict,
            "findings": [finding.as_json() for finding in self.findings],
            "unchecked": list(self.unchecked),
            "notes": [*self.notes, *self.unread],
            "unread": list(self.unread),
            "defects": [finding.as_json() for finding in self.defects],
        }
