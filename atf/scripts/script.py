"""A job as a user submits it: a script's #SBATCH lines and its commands, or a command line."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from atf.errors import BadInput, CouldNotCheck
from atf.scripts import options as slurm_options

MAX_BYTES = 4 * 2**20
"""Slurm's own default for a script."""
COMMANDS = ("sbatch", "srun", "salloc")

_SHELL = re.compile(r"#!\s*\S*?(?:/env\s+(?:-\S+\s+)*)?\b(?:ba|da|k|z|a)?sh\b(?![./])")
_DIRECTIVE = re.compile(r"#(?:SBATCH|SLURM)(.*)")
_MISTYPED = re.compile(r"\s+#SBATCH\s+-|\s*#(?!SBATCH)(?i:sbatch)\s+-|\s*#(!|\$)SBATCH\s+-")
_OF_OTHER_SCHEDULERS = re.compile(r"#(PBS|BSUB)\s+-")
_PLAIN_STEP = "srun program"
# Such as SBATCH_ACCOUNT, which overrules a script.
_BY_VARIABLE = ("partition", "account", "qos", "reservation")


class CannotTell(CouldNotCheck):
    """Only running something of the script would tell what it asks for."""

    def __init__(self, line: int, why: str) -> None:
        super().__init__(f"line {line}: {why}" if line else why)
        self.line = line


@dataclass(frozen=True)
class Trap:
    """A way in which a job runs, but not as it was meant to."""

    id: str
    text: str
    fix: str
    line: int = 0


class Flaw(NamedTuple):
    """Why sbatch turns a file down before it reads the request."""

    cause: str
    fix: str
    sample: str
    """A script with no command and this one flaw, to get Slurm's own words for it."""


class StepChange(NamedTuple):
    options: Mapping[str, str | None]
    """None takes an option out."""
    unset: tuple[str, ...] = ()


@dataclass(frozen=True)
class Script:
    name: str
    command: str = "sbatch"
    options: Mapping[str, str] = field(default_factory=dict)
    foreign: tuple[str, ...] = ()
    body: str = ""
    """The shell's part: a whole file, or what --wrap or salloc is given."""
    arguments: tuple[str, ...] = ()
    """The script's own, or srun's program."""
    folder: Path | None = None
    flaws: tuple[Flaw, ...] = ()
    traps: tuple[Trap, ...] = ()
    notes: tuple[str, ...] = ()
    step_changes: Mapping[int, StepChange] = field(default_factory=dict)
    """By the line of their srun. For a request that is tried in place of the script's."""

    @property
    def request(self) -> dict[str, str]:
        return slurm_options.only(self.options, slurm_options.REQUEST)

    def asking(self, changes: Mapping[str, str | None]) -> Script:
        return replace(self, options=changed(self.options, changes))


def changed(options: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**options, **changes}.items() if value is not None}


def read(path: Path) -> Script:
    try:
        if not path.is_file():
            raise BadInput(f"{path} is {'no plain file' if path.exists() else 'not there'}")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path}: a script may have up to {MAX_BYTES >> 20} MiB")
    return replace(of_text(str(path), data.decode(errors="replace")), folder=path.parent)


def of_text(name: str, text: str) -> Script:
    text, flaws = _mended(text)
    script = _with_directives(Script(name, body=text, flaws=flaws))
    first = text.partition("\n")[0]
    if _SHELL.match(first) or not first.startswith("#!"):
        return script
    if at := re.search(r"\bsrun\b", re.sub(r"(?m)^#.*", "", text)):
        line = at.string.count("\n", 0, at.start()) + 1
        raise CannotTell(line, f"it calls srun, and atf reads only the shell's language: {first}")
    return replace(script, body="")


def of_command(
    words: Sequence[str], folder: Path = Path(), environ: Mapping[str, str] = {}, name: str = ""
) -> Script:
    """`sbatch`, `srun` or `salloc` with its options. A script is looked for in `folder`."""
    command = Path(words[0]).name
    if command not in COMMANDS:
        raise BadInput(f"{words[0]!r} is none of {', '.join(COMMANDS)}")
    parsed = slurm_options.parse(command, words[1:])
    script, rest = Script(name or shlex.join(words), command, folder=folder), parsed.rest
    if rest[:1] == [":"]:
        raise CannotTell(0, "atf does not try heterogeneous jobs")
    if command == "srun":
        script = replace(script, arguments=tuple(rest))
    elif command == "salloc" and rest:
        script = replace(script, body=shlex.join(rest))
    elif rest:
        script = replace(read(folder / rest[0]), name=script.name, arguments=tuple(rest[1:]))
    elif "wrap" in parsed.options:
        script = replace(script, body=parsed.options["wrap"])
    else:
        note = "it names no script, so a plain srun stands for one"
        script = replace(script, body=_PLAIN_STEP, notes=(note,))
    # The command line wins, also over the script's other ways to ask for memory.
    overruled = slurm_options.MEMORY if parsed.options.keys() & slurm_options.MEMORY else ()
    prefix = "SLURM" if command == "srun" else command.upper()
    chosen = {key: environ.get(f"{prefix}_{key.upper()}") for key in _BY_VARIABLE}
    script = script.asking({key: value for key, value in chosen.items() if value})
    script = script.asking({**dict.fromkeys(overruled), **parsed.options})
    return replace(script, foreign=(*script.foreign, *parsed.foreign))


def _mended(text: str) -> tuple[str, tuple[Flaw, ...]]:
    """The text as sbatch would take it, and what kept it from that, in the order that it looks."""
    flaws = []
    if not text.strip():
        raise BadInput("the script is empty")
    if "\0" in text:
        raise BadInput("the script has NUL bytes, which sbatch refuses: save it as UTF-8 text")
    if text.startswith("\ufeff"):
        cause = "the file begins with a byte-order mark, which hides its #! from sbatch"
        flaws.append(Flaw(cause, "save it as UTF-8 without a BOM", "\ufeff#!/bin/sh\n"))
        text = text[1:]
    if not text.startswith("#!"):
        cause = "the file's first line is not #! and the path of a shell"
        flaws.append(Flaw(cause, "make #!/bin/bash its very first line", "true\n"))
    if "\r\n" in text:
        cause = "the file has Windows line ends (CRLF), which sbatch does not take"
        flaws.append(Flaw(cause, "convert its line ends, as dos2unix does", "#!/bin/sh\r\n"))
    return text.replace("\r\n", "\n"), tuple(flaws)


def _with_directives(script: Script) -> Script:
    """sbatch reads #SBATCH lines up to the first command, and no shell expands them."""
    words: list[str] = []
    late, mistyped, flaws = [], [], list(script.flaws)
    command: tuple[int, str] | None = None
    for number, line in enumerate(script.body.split("\n"), 1):
        directive = _DIRECTIVE.match(line)
        if directive and command:
            late += [number] * ("<<" not in script.body.partition(line)[0])
        elif directive:
            if directive[1].strip().lower() in ("hetjob", "packjob"):
                raise CannotTell(number, "atf does not try heterogeneous jobs")
            try:
                words += shlex.split(directive[1].removesuffix("\\"), comments=True)
            except ValueError:
                words += re.sub("[\"']", "", directive[1]).partition("#")[0].split()
                cause = f"line {number} opens a quote that it does not close"
                flaws.append(
                    Flaw(cause, f"close the quote in line {number}", '#!/bin/sh\n#SBATCH "\n')
                )
        elif command:
            continue
        elif _MISTYPED.match(line):
            mistyped.append(number)
        elif _OF_OTHER_SCHEDULERS.match(line) and "--ignore-pbs" not in script.body:
            raise CannotTell(number, "sbatch translates #PBS and #BSUB lines, and atf does not")
        elif line.strip() and not line.lstrip().startswith("#"):
            command = number, line.strip()
    options, foreign = {}, []
    while words:
        parsed = slurm_options.parse("sbatch", words)
        options.update(parsed.options)
        foreign += parsed.foreign
        for stray in parsed.rest[:1]:
            why = " Its dash is not a plain -." * stray.startswith(("\u2013", "\u2014"))
            cause = f"{stray!r} in an #SBATCH line is no option, nor the value of one.{why}"
            sample = f"#!/bin/sh\n#SBATCH {shlex.quote(stray)}\n"
            mended = re.sub("^[\u2013\u2014]-?", "--", stray)
            fix = f"write {mended}" if why else f"take {stray!r} out"
            flaws.append(Flaw(cause.removesuffix("."), fix, sample))
            parsed.rest[:1] = [mended] * bool(why)
        words = parsed.rest
    traps = [*_late(late, command), *_mistyped(mistyped)]
    return replace(script, options=options, foreign=(*foreign,), flaws=(*flaws,), traps=(*traps,))


def _late(lines: list[int], command: tuple[int, str] | None) -> list[Trap]:
    if not command or not (lines or command[1].startswith("-")):
        return []
    number, text = command
    lost = f"sbatch stops reading at the first command, `{text[:60]}` in line {number}"
    fix = "Move that command below the #SBATCH lines."
    if text.startswith("-"):
        lost += ". A backslash does not continue an #SBATCH line, so those options are lost"
        fix = "Begin each line of options with #SBATCH."
    if lines:
        lost += f". It passes over the #SBATCH in {_numbered(lines)} without a word"
    return [Trap("ignored-directives", f"{lost}.", fix, number)]


def _mistyped(lines: list[int]) -> list[Trap]:
    text = f"sbatch takes {_numbered(lines)} for a comment."
    fix = "Write #SBATCH in capitals, at the very start of the line."
    return [Trap("ignored-directives", text, fix, line) for line in lines[:1]]


def _numbered(lines: list[int]) -> str:
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}"
