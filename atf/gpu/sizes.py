"""Amounts of memory, as people type and read them."""

import re

from atf.errors import BadInput

MIB = 1 << 20
GIB = 1 << 30

_UNITS = {"k": 1 << 10, "m": MIB, "g": GIB, "t": 1 << 40}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(?:i?b)?)?", re.ASCII | re.IGNORECASE)


def parse_size(text: str, unit: int) -> int:
    """The bytes in `512M`, `1.5 GiB` or a bare number of `unit`. All units are powers of two."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise BadInput(f"{text!r} is not an amount of memory such as 512MiB or 2GiB")
    number, letter = match.groups()
    return int(float(number) * (_UNITS[letter.lower()] if letter else unit))


def show_size(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"
