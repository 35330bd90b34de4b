"""Runs the probe in a task, and reads what it saw."""

from __future__ import annotations

import json
import os
import re
import shutil
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from atf.cluster.polling import ticks
from atf.errors import BadInput, CouldNotCheck
from atf.slurm.commands import COMMAND_TIMEOUT

if TYPE_CHECKING:
    from atf.jobs.task import Task

PROBE = Path(__file__).parents[1] / "probe" / "probe.py"
SECONDS_VARIABLE = "ATF_PROBE_SECONDS"

_T = TypeVar("_T")
Waiting = Generator[None, None, _T]
"""Work that yields whenever it waits for a node, so that one loop can serve many nodes."""

# Red Hat's systems have a Python of their own where they have no other.
_LAUNCH = """
for python in python3 /usr/libexec/platform-python; do
    "$python" -IS -c 'import ctypes, json; f""' 2>/dev/null && exec "$python" -IS "$@"
done
echo "no python"
read -r version 2>/dev/null </sys/module/nvidia/version && echo "driver $version"
if [ -n "$CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" ]; then
    echo get_default_active_thread_percentage | nvidia-cuda-mps-control >/dev/null 2>&1
    [ $? != 1 ] || echo "no daemon in ${CUDA_MPS_PIPE_DIRECTORY:-/tmp/nvidia-mps}"
fi
exec nvidia-smi -L
"""
_LISTED = re.compile(r"(?m)^(?:GPU \d+: (.+?)|\s+(MIG \S+) +Device +\d+:) \(UUID: (\S+)\)")
_NOT_FOUND = 127


@dataclass(frozen=True)
class Seen:
    """A card or MIG slice. Without Python on the node, only its UUID and name are known."""

    uuid: str
    name: str
    megabytes: int = 0
    multiprocessors: int | None = None
    """As many as the task may use: under MPS, its share of them."""
    is_mps_client: bool | None = None
    near_cpus: str | None = None
    fault: str | None = None
    """Why it did not compute rightly."""

    def __str__(self) -> str:
        return f"{self.name} ({self.uuid})"


@dataclass(frozen=True)
class Sight:
    """What the driver shows one task."""

    cards: Sequence[Seen] = ()
    reach: Sequence[Seen] | None = None
    """What it finds by ignoring its variables and MPS, if that was asked."""
    failure: str | None = None
    driver: str = ""
    cpus: Sequence[int] = ()
    pipes: str = ""
    has_computed: bool = True


def finish(work: Waiting[_T]) -> _T:
    for _ in ticks(float("inf")):
        try:
            next(work)
        except StopIteration as end:
            result: _T = end.value
            return result
    raise AssertionError("unreachable")


def together(works: Sequence[Waiting[_T]]) -> Waiting[list[_T]]:
    results: dict[int, _T] = {}
    while True:
        for index, work in enumerate(works):
            try:
                if index not in results:
                    next(work)
            except StopIteration as end:
                results[index] = end.value
        if len(results) == len(works):
            return [results[index] for index in range(len(works))]
        yield


def output_of(task: Task, argv: Sequence[str]) -> Waiting[str]:
    command, deadline = task.spawn(argv), time.monotonic() + COMMAND_TIMEOUT
    while not command.has_ended:
        if time.monotonic() > deadline:
            raise CouldNotCheck(f"{task} ran no command in {COMMAND_TIMEOUT:.0f} s")
        yield
    return command.stdout


def time_limit() -> float:
    text = os.environ.get(SECONDS_VARIABLE) or "30"
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]+)?", text) or not float(text):
        raise BadInput(f"{SECONDS_VARIABLE}={text} must be seconds, above 0 and below 10000")
    return float(text)


def probe_command(folder: Path, seconds: float, *questions: str) -> list[str]:
    """`folder` is one that the nodes see."""
    copy = folder / PROBE.name
    if not copy.exists():
        shutil.copyfile(PROBE, copy)
    return ["sh", "-c", _LAUNCH, "sh", str(copy), str(seconds), *questions]


def answers(task: Task, folder: Path, *questions: str) -> Waiting[dict[str, Any]]:
    """By question, with `failed` if the driver gave none."""
    seconds = time_limit()
    command = task.spawn(probe_command(folder, seconds, *questions))
    begun, hung = time.monotonic(), f"the driver did not answer in {seconds:g} s"
    while not command.has_ended:
        waited = time.monotonic() - begun
        if waited > seconds and command.stdout.startswith("no python"):  # nvidia-smi has no limit
            command.terminate()
            return {"failed": hung}
        if waited > seconds + COMMAND_TIMEOUT:
            command.terminate()
            raise CouldNotCheck(f"the probe in {task} did not end in {waited:.0f} s")
        yield
    result = command.wait()
    said = (result.stderr.strip() or result.stdout.strip() or "it said nothing").splitlines()[-1]
    if result.stdout.startswith("no python"):
        if result.exit_code == _NOT_FOUND:
            raise NoProbe(f"{task} has neither python3 nor nvidia-smi")
        is_answer = result.ok or "No devices" in result.stdout
        return {"listing": result.stdout} if is_answer else {"failed": f"nvidia-smi says: {said}"}
    found = parse_answers(result.stdout)
    if found.get("hung"):
        return {"failed": hung, **found}
    if "failed" not in found and any(each.partition("=")[0] not in found for each in questions):
        raise CouldNotCheck(f"the probe failed in {task}: {said}")
    return found


class NoProbe(CouldNotCheck):
    """A node has nothing that could ask a card."""


def parse_answers(output: str) -> dict[str, Any]:
    # The driver and libraries that a site preloads may print lines of their own.
    lines = re.findall(r'(?m)^\{".*\}$', output)
    return {key: value for line in lines for key, value in json.loads(line).items()}


def look(task: Task, folder: Path, granted: int, *, reach: bool) -> Waiting[Sight]:
    questions = [f"cards={granted}", "host"] * bool(granted) + ["reach"] * reach
    found = yield from answers(task, folder, *questions)
    if "listing" in found:
        return parse_listing(found["listing"], task.env.get("CUDA_VISIBLE_DEVICES"), reach=reach)
    return Sight(
        [Seen(**card) for card in found.get("cards", ())],
        [Seen(**card) for card in found["reach"]] if "reach" in found else None,
        # Once its own cards have answered, a failure is that of some other card on the node.
        None if "cards" in found else found.get("failed"),
        **found.get("host", {}),
    )


def parse_listing(text: str, mask: str | None, *, reach: bool) -> Sight:
    """`nvidia-smi -L` lists all that the task can open, whatever its variables say."""
    no_daemon = re.search(r"(?m)^no daemon in (.*)", text)
    driver = re.search(r"(?m)^driver (.*)", text)
    is_client = False if no_daemon else None
    whole: list[Seen] = []
    usable: list[Seen] = []
    for name, profile, uuid in _LISTED.findall(text):
        if name:
            whole.append(Seen(uuid, name, is_mps_client=is_client))
            usable.append(whole[-1])
        else:
            usable = [card for card in usable if card is not whole[-1]]
            usable.append(Seen(uuid, f"{whole[-1].name} {profile}", is_mps_client=is_client))
    names = {str(index): card for index, card in enumerate(whole)}
    names |= {card.uuid: card for card in usable}
    return Sight(
        usable if mask is None else [names[name] for name in mask.split(",") if name in names],
        usable if reach else None,
        driver=driver[1] if driver else "",
        pipes=no_daemon[1] if no_daemon else "",
        has_computed=False,
    )
