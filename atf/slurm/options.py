"""The options of sbatch, srun and salloc, as people type them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping

from atf.errors import BadInput

GRES_COUNTS = ("gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task")
_LONG_OF = {
    "A": "account", "c": "cpus-per-task", "C": "constraint", "G": "gpus", "J": "job-name",
    "L": "licenses", "m": "distribution", "M": "clusters", "n": "ntasks", "N": "nodes",
    "p": "partition", "q": "qos", "t": "time", "w": "nodelist", "x": "exclude",
}  # fmt: skip
_OPTION = re.compile(r"--(?P<long>[a-z][a-z0-9-]*)(?:=(.*))?|-(?P<short>[A-Za-z])(.+)?", re.DOTALL)


def parse_options(text: str) -> dict[str, str]:
    """`-N 2 --exclusive` as {"nodes": "2", "exclusive": ""}."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise BadInput(f"cannot read the options {text!r}: {str(error).lower()}") from None
    options: dict[str, str] = {}
    while words:
        match = _OPTION.fullmatch(word := words.pop(0))
        name = match and (match["long"] or _LONG_OF.get(match["short"]))
        if not (match and name):
            raise BadInput(f"cannot read {word!r}: write a long option, as in --constraint=a100")
        value = match[2] if match["long"] else match[4]
        if value is None and words and not words[0].startswith("-"):
            value = words.pop(0)
        options[name] = value or ""
    return options


def as_words(options: Mapping[str, str]) -> list[str]:
    return [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]
