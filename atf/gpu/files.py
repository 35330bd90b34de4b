"""A node's GPU device files as a job finds them, which tell real NVIDIA cards from all else."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from atf.cluster.node import Node
from atf.slurm.environment import DEVICE_VARIABLES

_NVIDIA, _DRM = 195, 226  # Linux's major numbers
_NVIDIA_FILES, _OTHER_FILES = "/dev/nvidia[0-9]*", "/dev/dri/renderD*"
# Where gres.conf names no files, they are those that AutoDetect finds, or is told to pretend to.
_STAT = """
pretended=${SLURM_CONF%/*}/fake_gpus.conf
if [ $# = 0 ] && [ -r "$pretended" ]; then
    while IFS='|' read -r type _ _ _ file _ || [ -n "$file" ]; do
        case $type in '#'* | '') ;; *) set -- "$@" "${file%%,*}" ;; esac
    done <"$pretended"
fi
for pattern in PATTERNS; do [ $# != 0 ] || { set -- $pattern; [ -e "$1" ] || shift; }; done
[ $# = 0 ] || exec stat -L -c '%t %n' -- "$@"
"""
# In a subshell, since sh exits when a redirection of `:` fails.
_OPEN = 'for file; do if (: <"$file") 2>/dev/null; then echo "$file"; fi; done'


def survey_command(node: Node) -> list[str]:
    """Lists the node's GPU files, for `parse_survey`."""
    is_other = node.device_variables and DEVICE_VARIABLES[0] not in node.device_variables
    patterns = [_OTHER_FILES] if is_other else [_NVIDIA_FILES, _OTHER_FILES]
    script = _STAT.replace("PATTERNS", " ".join(f"'{pattern}'" for pattern in patterns))
    return ["sh", "-c", script, "sh", *_named(node)]


def parse_survey(output: str) -> dict[str, int]:
    """The major number of each file that is there."""
    return {file: int(major, 16) for major, file in re.findall(r"(?m)^([0-9a-f]+) (.+)$", output)}


def opening_command(files: Iterable[str]) -> list[str]:
    """Prints those of the files that open."""
    return ["sh", "-c", _OPEN, "sh", *files]


def why_no_card(node: Node, majors: Mapping[str, int]) -> str | None:
    """Ends the words "no card was asked on nodes"; None if the node's GPUs are NVIDIA's.

    What else the machine has does not count: real cards beside stand-ins are not Slurm's to give.
    """
    # A container may lack a card's file. That is a fault, and no reason to look away.
    hidden = [file for file in _named(node) if file not in majors]
    if (
        _NVIDIA in majors.values()
        or any(file.startswith("/dev/nvidia") for file in hidden)
        or any(file.startswith("/dev/nvidia-caps/") for file in majors)
    ):
        return None
    if _DRM in majors.values():
        return "whose GPUs are AMD's or Intel's"
    if majors:
        return "whose GPUs are stand-in devices"
    return "where jobs find no device file of a GPU, and so no driver"


def _named(node: Node) -> list[str]:
    lines = node.gres_lines("gpu") or ()
    return list(dict.fromkeys(f for line in lines for f in line.files or line.multiple_files[:1]))
