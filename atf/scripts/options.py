"""The options of sbatch, srun and salloc as getopt reads them, and which of them atf passes on.

In these lists `=` marks an option that needs a value, and `?` one that may have one.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

_REQUEST = """
    accel-bind= account= batch= consolidate-segments constraint= contiguous core-spec=
    cores-per-socket= cpu-bind= cpus-per-gpu= cpus-per-task= distribution= exact exclude=
    exclusive? extra-node-info= gpu-bind= gpus= gpus-per-node= gpus-per-socket= gpus-per-task= gres=
    gres-flags= hint= licenses= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus= mpi=
    network= nodefile= nodelist= nodes= ntasks= ntasks-per-core= ntasks-per-gpu= ntasks-per-node=
    ntasks-per-socket= overcommit overlap oversubscribe partition= prefer= qos= relative=
    reservation= resources= segment= sockets-per-node= spread-job spread-segments switches=
    thread-spec= threads-per-core= time= time-min= tmp= tres-bind= tres-per-task= use-min-nodes
    wckey= whole
"""
_CHECKED = """
    acctg-freq= array= cpu-freq= gpu-freq= kill-on-bad-exit? label mail-type= nice? no-kill?
    no-requeue oom-kill-step? open-mode= priority= pty? requeue? signal= unbuffered
"""
_LEFT_OUT = """
    async bb= bbf= bcast? bcast-exclude= begin= bell chdir= cluster-constraint= clusters= comment=
    compress? container= container-env= container-id= container-image= container-mounts=
    container-name= container-save= container-type= container-workdir= deadline= delay-boot=
    dependency= disable-status epilog= error= export= export-file= external-launcher extra=
    get-user-env? gid= help het-group= hold ignore-pbs ignore-signals= immediate? input= job-name=
    jobid= kill-command? kill-on-invalid-dep= mail-user= mem-update= msg-timeout= multi-prog
    no-allocate no-bell no-shell output= parsable power= preserve-env profile= prolog= propagate?
    quiet quit-on-interrupt reboot resv-ports? send-libs? slurmd-debug= stepmgr task-epilog=
    task-prolog= test-only threads= treewidth= uid= usage verbose version wait= wait-all-nodes=
    wait-for-children wrap= x11?
"""
_ALIASES = {
    "tasks": "ntasks", "tasks-per-node": "ntasks-per-node", "cluster": "clusters",
    "cpu_bind": "cpu-bind", "mem_bind": "mem-bind",
}  # fmt: skip
_SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint",
    "c": "cpus-per-task", "D": "chdir", "d": "dependency", "E": "preserve-env", "e": "error",
    "F": "nodefile", "G": "gpus", "H": "hold", "h": "help", "I": "immediate", "i": "input",
    "J": "job-name", "K": "kill-on-bad-exit", "k": "no-kill", "L": "licenses", "l": "label",
    "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks", "O": "overcommit",
    "o": "output", "p": "partition", "Q": "quiet", "q": "qos", "r": "relative", "S": "core-spec",
    "s": "oversubscribe", "T": "threads", "t": "time", "u": "unbuffered", "V": "version",
    "v": "verbose", "W": "wait", "w": "nodelist", "X": "disable-status", "x": "exclude",
    "Z": "no-allocate",
}  # fmt: skip

_MARKS = {
    word.rstrip("=?"): word[-1] if word[-1] in "=?" else ""
    for word in (_REQUEST + _CHECKED + _LEFT_OUT).split()
}
REQUEST = frozenset(word.rstrip("=?") for word in _REQUEST.split())
"""They decide what a job gets. No other option reaches a job or step that atf starts."""
CHECKED = frozenset(word.rstrip("=?") for word in _CHECKED.split())
"""Slurm may refuse them, so `sbatch --test-only` is shown them too."""
MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")


@dataclass(frozen=True)
class Parsed:
    options: dict[str, str]
    """By long name. Of a repeated one the last counts."""
    foreign: list[str]
    """As typed: a misspelt option, one of a site's plugin, or one that lacks its value."""
    rest: list[str]
    """From the first word that is no option."""


def parse(command: str, words: Sequence[str]) -> Parsed:
    parsed, at = Parsed({}, [], []), 0
    while at < len(words) and words[at].startswith("-") and words[at] != "-":
        word, at = words[at], at + 1
        if word == "--":
            break
        for name, value in _long(word) if word.startswith("--") else _short(command, word):
            if name and value is None and _mark(command, name) == "=" and at < len(words):
                value, at = words[at], at + 1
            if not name or (value is None and _mark(command, name) == "="):
                parsed.foreign.append(word)
            else:
                parsed.options[name] = value or ""
    parsed.rest.extend(words[at:])
    return parsed


def words_of(options: Mapping[str, str]) -> list[str]:
    return [
        f"--{name}={value}" if value or needs_value(name) else f"--{name}"
        for name, value in options.items()
    ]


def needs_value(name: str) -> bool:
    return _MARKS.get(name) == "="


def only(options: Mapping[str, str], names: frozenset[str]) -> dict[str, str]:
    return {name: value for name, value in options.items() if name in names}


def meant(word: str) -> dict[str, str]:
    """The option that a misspelt one probably stands for; empty if there is none."""
    typed, _, value = word.lstrip("-").partition("=")
    names = difflib.get_close_matches(typed.replace("_", "-").lower(), _MARKS, 1, cutoff=0.8)
    return {name: value for name in names if name != typed}


def _mark(command: str, name: str) -> str:
    return "" if (command, name) == ("sbatch", "wait") else _MARKS[name]


def _long(word: str) -> Iterator[tuple[str | None, str | None]]:
    """getopt takes any beginning of a name that no other name has."""
    typed, is_joined, value = word[2:].partition("=")
    name = _ALIASES.get(typed, typed)
    names = [name] if name in _MARKS else [each for each in _MARKS if each.startswith(name)]
    yield names[0] if len(names) == 1 else None, value if is_joined else None


def _short(command: str, word: str) -> Iterator[tuple[str | None, str | None]]:
    for at, letter in enumerate(word[1:], 2):
        name = _SHORT.get(letter)
        if not name or _mark(command, name):
            yield name, word[at:] or None
            return
        yield name, None
