"""Makes text from clusters and tests safe to keep and to show."""

from __future__ import annotations

import enum
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec import Struct

_T = TypeVar("_T")

HIDDEN = "[hidden]"

# Control characters, what reorders text on a screen, and what UTF-8 or XML cannot carry.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|JWT|API_?KEY|[_-]KEY(?![A-Z])", re.I)
_RELATED_NAME = re.compile(r"(SLURMD?|CUDA|ROCR|ZE|GPU)_")
_SETTING = re.compile(r"(?<![\w-])([\w-]{1,80})(=|': ')((?:(?!\\n)[^\s'\"])+)")
_QUOTED_SETTING = re.compile(r"""(?<![\w-])([\w-]{1,80})(=|['"]: )(['"])(?:\\.|(?!\3)[^\\])*\3""")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*-----|\Z)", re.S)
# What Python, JSON, pprint and pytest put between the words and the lines of a value.
_GAP = r"""(?:\\{1,4}[nrt]|[\s'"]|(?<=\s)[E+-](?= ))+"""
_WEB_TOKEN = re.compile(r"eyJ[\w-]{5,2000}\.[\w-]{5,}\.[\w-]*")
_CUT_WORD = re.compile(r"(?<=\.\.\.)[\w+/-]{6,}|(?<![\w+/-])[\w+/-]{6,}(?=\.\.\.)")
_SHORTEST_SECRET = 8
_SHORTEST_LINE = 6


def plain(text: str) -> str:
    """With everything that a terminal would act upon, or a file not hold, spelled out."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, width: int) -> str:
    line = " ".join(plain(text).split())
    return line if len(line) <= width else line[: width - 3] + "..."


def cleaned(part: _T, clean: Callable[[str], str]) -> _T:
    """Passes all text in a part of a report through `clean`, in place."""
    clean = functools.lru_cache(4096)(clean)

    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return value if isinstance(value, enum.Enum) else clean(value)
        if isinstance(value, list | tuple):
            return [walk(each) for each in value]
        if isinstance(value, dict):
            return {clean(key): walk(each) for key, each in value.items()}
        for name in value.__struct_fields__ if isinstance(value, Struct) else ():
            # An id must stay the same in every environment, and apart from all others.
            setattr(value, name, (plain if name == "id" else walk)(getattr(value, name)))
        return value

    result: _T = walk(part)
    return result


class Censor:
    """Hides secrets and unrelated variables. atf reads none, but a test's message may quote any."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._secrets = [
            value
            for name, value in sorted(environ.items(), key=lambda item: -len(item[1]))
            if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST_SECRET
        ]
        # A message may quote just one line of several.
        lines = (line.strip() for secret in self._secrets for line in secret.splitlines())
        parts = [*self._secrets, *(line for line in lines if len(line) >= _SHORTEST_LINE)]
        self._secret = re.compile("|".join(map(_spellings, dict.fromkeys(parts))) or "(?!)")
        self._unrelated = {
            name: value
            for name, value in environ.items()
            if value.strip() and not _RELATED_NAME.match(name)
        }

    def without_secrets(self, text: str) -> str:
        return self._secret.sub(HIDDEN, text)

    def __call__(self, text: str) -> str:
        text = _PRIVATE_KEY.sub(HIDDEN, self.without_secrets(text))
        if "=" in text or ": " in text:
            for name, value in self._unrelated.items():
                if name in text:  # as `env` prints them, and as Python and JSON do
                    start = rf"""(?:(?<!\w)|(?<=\\n))({re.escape(name)}(?:=|['"]: ['"]))"""
                    whole = rf"{start}(?:{_GAP})?{_spellings(value)}(?!\w)"
                    text = re.sub(whole, rf"\1{HIDDEN}", text)
            text = _SETTING.sub(_hide_if_secret, _QUOTED_SETTING.sub(_hide_quoted_secret, text))
        if "..." in text:  # pytest shortens long values, and leaves their two ends
            text = _CUT_WORD.sub(self._hide_if_part_of_secret, text)
        return plain(_WEB_TOKEN.sub(HIDDEN, text))

    def _hide_if_part_of_secret(self, word: re.Match[str]) -> str:
        return HIDDEN if any(word[0] in secret for secret in self._secrets) else word[0]


def _spellings(value: str) -> str:
    """A pattern for a value, however it was quoted, indented or wrapped."""
    forms = ({word, repr(word)[1:-1], json.dumps(word)[1:-1]} for word in value.split())
    return _GAP.join(f"(?:{'|'.join(map(re.escape, each))})" for each in forms)


def _hide_quoted_secret(setting: re.Match[str]) -> str:
    name, sign, quote = setting.groups()
    return f"{name}{sign}{quote}{HIDDEN}{quote}" if _SECRET_NAME.search(name) else setting[0]


def _hide_if_secret(setting: re.Match[str]) -> str:
    name, sign, value = setting.groups()
    if _SECRET_NAME.search(name):
        return f"{name}{sign}{HIDDEN}"
    return f"{name}{sign}{_SETTING.sub(_hide_if_secret, value) if len(value) < 500 else value}"
