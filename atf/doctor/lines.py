"""Faults in a node's gres.conf lines that need no look at slurm.conf. Most kill slurmd."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from atf.conf.gresconf import ENV_FLAGS, FLAGS, VENDOR_FLAGS, GresLine
from atf.conf.siteconf import NodeGroup
from atf.defects import find
from atf.doctor.finding import Finding, FindingKind
from atf.slurm.gres import SHARED
from atf.slurm.version import Version

FILE_KEYS = FindingKind(
    "file-keys", "`MultipleFiles=` with one file, or beside `File=`: slurmd stops"
)
COUNT_AND_FILES = FindingKind(
    "count-and-files", "`Count=` is not the number of files: slurmd stops"
)
FLAG_CONFLICT = FindingKind("env-flags", "`Flags=` that contradict each other: slurmd stops")
UNKNOWN_FLAG = FindingKind("unknown-flag", "a flag that Slurm passes over")
NO_GPU_VARIABLES = FindingKind(
    "no-gpu-variables", "`Flags=` that leave jobs without `CUDA_VISIBLE_DEVICES`"
)
MIXED_FILES = FindingKind("mixed-files", "only some of a node's lines have `File=`: slurmd stops")
MIXED_TYPES = FindingKind("mixed-types", "only some of a node's GPUs have a type: slurmd stops")
DUPLICATE_LINE = FindingKind(
    "duplicate-line", "two lines with nothing to tell them apart: slurmd stops"
)
DUPLICATE_FILE = FindingKind("duplicate-file", "a device named twice: slurmd stops")
LINKS = FindingKind("links", "`Links=` that does not fit the node's GPUs")
LINE_IGNORED = FindingKind("line-ignored", "a line of gres.conf without effect")

_HIDING = find("flags-hide-device-variables")


def check(group: NodeGroup, name: str, version: Version) -> Iterator[Finding]:
    """Judge the lines of one resource."""
    lines = group.lines_of(name)
    for line in lines:
        yield from _files(line)
        yield from _flags(line, version, detected=bool(group.autodetect))
    yield from _uniform(lines)
    if name == "gpu":
        yield from _env_flags(lines, detected=bool(group.autodetect))
        yield from _repeated_devices(group.used(name))
        yield from _links(lines)


def _files(line: GresLine) -> Iterator[Finding]:
    if line.files and line.multiple_files:
        cause = "The line has both File= and MultipleFiles=, so slurmd stops."
        yield FILE_KEYS.stopper(line.place, cause, "Keep File=, unless this is a MIG slice.")
    elif len(line.multiple_files) == 1:
        cause = "MultipleFiles= names only one file, so slurmd stops."
        yield FILE_KEYS.stopper(line.place, cause, "Write File= instead.")
    elif line.devices and line.name not in SHARED and line.amount != line.devices:
        yield COUNT_AND_FILES.stopper(
            line.place,
            f"Count={line.count}, but the files make {line.devices}, so slurmd stops.",
            "Remove Count=: it follows from the files.",
        )


def _flags(line: GresLine, version: Version, *, detected: bool) -> Iterator[Finding]:
    if "no_gpu_env" in line.flags and line.flags & VENDOR_FLAGS:
        cause = "no_gpu_env stands beside a flag that sets a variable, so slurmd stops."
        yield FLAG_CONFLICT.stopper(line.place, cause, "Keep one or the other.")
    for flag in sorted(line.flags - FLAGS):
        cause = f"Slurm has no flag {flag}, and says nothing about it."
        yield UNKNOWN_FLAG.warning(line.place, cause, "See Flags in gres.conf(5).")
    if line.name != "gpu" or not line.devices:
        return
    if "countonly" in line.flags:
        cause = "CountOnly turns the GPU plugin off, so jobs get no CUDA_VISIBLE_DEVICES."
        yield NO_GPU_VARIABLES.error(line.place, cause, "Remove CountOnly.")
    elif (
        line.flags
        and not line.flags & ENV_FLAGS
        and _HIDING.is_expected_on(version)
        and not detected
    ):
        yield NO_GPU_VARIABLES.error(
            line.place,
            f"On Slurm {version}, Flags= without a *_env flag leaves jobs without "
            "CUDA_VISIBLE_DEVICES.",
            "Add nvidia_gpu_env, or your vendor's flag, to Flags=.",
        ).due_to(_HIDING.id)


def _uniform(lines: list[GresLine]) -> Iterator[Finding]:
    bare = [line for line in lines if not line.devices and not line.type]
    for kind, key, without in (
        (MIXED_FILES, "File", [line for line in lines if not line.devices]),
        (MIXED_TYPES, "Type", [line for line in lines if not line.type]),
    ):
        if 0 < len(without) < len(lines):
            yield kind.stopper(
                without[0].place,
                f"This {without[0].name} line has no {key}= while another has, so slurmd stops.",
                f"Give {key}= on all of the node's {without[0].name} lines.",
            )
    if len(bare) == len(lines) > 1:
        name = bare[1].name
        yield DUPLICATE_LINE.stopper(
            bare[1].place,
            f"Name={name} without File= or Type= is already at {bare[0].place}, so slurmd stops.",
            "Give each line its own File=" + ("." if name == "gpu" else ", or add up the counts."),
        )


def _env_flags(lines: list[GresLine], *, detected: bool) -> Iterator[Finding]:
    if not lines:
        return
    first = lines[0].flags & ENV_FLAGS
    if detected and not first:
        return  # the default then depends on what is detected
    for line in lines[1:]:
        if line.flags & ENV_FLAGS not in (frozenset(), first or VENDOR_FLAGS):
            yield FLAG_CONFLICT.stopper(
                line.place,
                f"The *_env flags differ from those at {lines[0].place}, so slurmd stops.",
                "Give all of a node's GPUs the same *_env flags.",
            )


def _repeated_devices(lines: list[GresLine]) -> Iterator[Finding]:
    seen: Counter[str] = Counter()
    for line in lines:
        seen.update(line.files)
        if repeated := [path for path in line.files if seen[path] > 1]:
            cause = f"{repeated[0]} is named twice, so slurmd stops."
            yield DUPLICATE_FILE.stopper(line.place, cause, "Name each device once.")


def _links(lines: list[GresLine]) -> Iterator[Finding]:
    gpus = sum(line.devices for line in lines)
    for line in lines:
        links = line.link_counts
        if line.links and (line.devices > 1 or links.count(-1) != 1 or len(links) != gpus):
            yield LINKS.warning(
                line.place,
                f"Links={line.links} does not describe one GPU among the node's {gpus}.",
                f"Give each GPU a line of its own with {gpus} numbers, and -1 for itself.",
            )
