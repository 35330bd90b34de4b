"""Prints docs/known-defects.md. Given a defect's id, runs its example in a sandbox instead."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Iterator

from atf.cluster.shape import Shape
from atf.defects import SUBJECTS, every, find
from atf.defects.record import Defect, Example
from atf.sandbox.provider import Sandbox
from atf.slurm.commands import Result

_HEAD = """\
# Known defects of Slurm

These are places where a released Slurm breaks [its own contract](contract.md). This page is written
from the records in `atf/defects/`, by `python -m atf.defects > docs/known-defects.md`.

| Where the test runs | A test that sees a defect's own symptom |
|---|---|
| sandbox | is an expected failure, listed in the summary. It fails if the defect does *not* show on a series that is listed with it |
| attached | fails if the defect is harmful on that site, and is listed with its workaround otherwise. `--atf-accept-defect` takes ids, `all` or `none` |

A defect is harmful if it gives a GPU or share twice, or lets a job see a device that it was not
granted. Any other wrong result of the same test fails as usual.

Each example has the lines of slurm.conf and gres.conf that matter, beside `select/cons_tres`, and
plain Slurm commands. It was run on the latest release of every series from 21.08 on that has its
options. "Gone by" names the first of those without the defect, where the changelog names no fix.
`python -m atf.defects ID` runs an example in a sandbox.
"""  # noqa: E501


def page() -> str:
    parts = [_HEAD.rstrip()]
    for subject, heading in SUBJECTS.items():
        parts += [f"## {heading}", *(part for each in every(subject) for part in _entry(each))]
    return "\n\n".join(parts) + "\n"


def run(example: Example) -> Result:
    with Sandbox(example.site) as sandbox:
        return sandbox.slurm.run(["sh", "-c", example.script], cwd=sandbox.path)


def _entry(defect: Defect) -> Iterator[str]:
    first, last = defect.seen_on[0], defect.seen_on[-1]
    end = f"{'fixed in' if defect.fixed_in else 'gone by'} {defect.gone_by}"
    spared = f", but not {' or '.join(defect.spared)}" * bool(defect.spared)
    facts = {
        "Releases": f"{first}{f' to {last}' * (last != first)}{spared}; "
        f"{end if defect.gone_by else 'no fix known'}.",
        "Proof": defect.proof,
        "Harm": defect.harm and f"{defect.harm.value}.",
        "Workaround": defect.workaround,
        "Shown by": isinstance(defect.example, str) and f"`{defect.example}`",
    }
    yield f"### {defect.id}"
    yield textwrap.fill(defect.description, 100, break_on_hyphens=False)
    yield "\n".join(f"- {label}: {text}" for label, text in facts.items() if text)
    if isinstance(example := defect.example, Example):
        marks = [f"# right: {example.right}", f"# wrong: {example.wrong}"]
        yield "\n".join(["```sh", *_configuration(example.site), example.script, *marks, "```"])


def _configuration(shape: Shape) -> Iterator[str]:
    yield "# slurm.conf: " + " ".join(f"{key}={value}" for key, value in shape.settings.items())
    first = 1
    for node in shape.nodes:
        last = first + node.count - 1
        names = f"NodeName=n[{first}-{last}]" if node.count > 1 else f"NodeName=n{first}"
        cores = node.cpus // node.sockets // node.threads
        yield (
            f"# slurm.conf: {names} Sockets={node.sockets} CoresPerSocket={cores} "
            f"ThreadsPerCore={node.threads} RealMemory={node.memory} Gres={node.gres}"
            + "".join(f" {key}={value}" for key, value in node.settings.items())
        )
        for line in node.gres_lines():
            yield f"# gres.conf:  {names} {line.replace('{dev}/gpu', '/dev/nvidia')}"
        first = last + 1
    for name, text in shape.scripts.items():
        yield from (f"# slurm.conf: {name}=./{name.lower()}", f"# {name.lower()}: {text}")
    for name, text in shape.files.items():
        yield from (f"# {name}: {line}" for line in text.splitlines())
    if shape.partitions != Shape().partitions:
        yield from (f"# slurm.conf: {line}" for line in shape.partitions)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(page(), end="")
    elif isinstance(chosen := find(sys.argv[1]).example, Example):
        result = run(chosen)
        print(f"{result.stderr}{result.stdout}right: {chosen.right}\nwrong: {chosen.wrong}")
    else:
        sys.exit(f"{sys.argv[1]} has no example in plain commands")
