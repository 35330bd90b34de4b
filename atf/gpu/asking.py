"""Runs the probe in a task, and reads what it saw."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from atf.errors import BadInput, CouldNotCheck
from atf.jobs.devices import Waiting
from atf.rules.cards.look import Process, Seen, Sight, State
from atf.slurm.commands import COMMAND_TIMEOUT

if TYPE_CHECKING:
    from atf.jobs.task import Task

PROBE = Path(__file__).parents[1] / "probe" / "probe.py"
SECONDS_VARIABLE = "ATF_PROBE_SECONDS"

_T = TypeVar("_T")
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
_NOT_FOUND, _KILLED = 127, 128 + signal.SIGKILL


class NoProbe(CouldNotCheck):
    """A node has nothing that could ask a card."""


def together(works: Sequence[Waiting[_T]], at_once: int | None = None) -> Waiting[list[_T]]:
    results: dict[int, _T] = {}
    while True:
        for index in [index for index in range(len(works)) if index not in results][:at_once]:
            try:
                next(works[index])
            except StopIteration as end:
                results[index] = end.value
        if len(results) == len(works):
            return [results[index] for index in range(len(works))]
        yield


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
    """By question, with `QUESTION failed` where the driver gave none."""
    seconds = time_limit()
    command = task.spawn(probe_command(folder, seconds, *questions))
    begun, hung = time.monotonic(), f"the driver did not answer in {seconds:g} s"
    while not command.has_ended:
        waited = time.monotonic() - begun
        if waited > seconds and command.stdout.startswith("no python"):  # nvidia-smi has no limit
            command.terminate()
            return {"listing failed": hung}
        if waited > seconds + COMMAND_TIMEOUT:
            command.terminate()
            raise CouldNotCheck(f"the probe in {task} did not end in {waited:.0f} s")
        yield
    result = command.wait()
    found = parse_answers(result.stdout)
    if "killed" in found or result.exit_code == _KILLED:
        number = found.get("killed", signal.SIGKILL.value)
        raise CouldNotCheck(
            f"the probe in {task} was killed by signal {number}, "
            "which says nothing about a card. Signal 9 is most often the job's memory limit: "
            "--atf-job-option=--mem=2G raises it."
        )
    said = (result.stderr.strip() or result.stdout.strip() or "it said nothing").splitlines()[-1]
    if result.stdout.startswith("no python"):
        if result.exit_code == _NOT_FOUND:
            raise NoProbe(f"{task} has neither python3 nor nvidia-smi")
        if result.ok or "No devices" in result.stdout:
            return {"listing": result.stdout}
        return {"listing failed": f"nvidia-smi says: {said}"}
    names = [question.partition("=")[0] for question in questions if question != "--no-mps"]
    missing = [name for name in names if not {name, f"{name} failed"} & found.keys()]
    if "hung" in found:
        return {**found, **{f"{name} failed": hung for name in missing}}
    if missing or "done" not in found or "Traceback" in result.stderr:
        raise CouldNotCheck(f"the probe failed in {task}: {said}")
    if found.get("has_address_limit") and "OUT_OF_MEMORY" in result.stdout:
        raise CouldNotCheck(f"{task} has a limit on its address space, and CUDA needs more")
    return found


def parse_answers(output: str) -> dict[str, Any]:
    # The driver and libraries that a site preloads may print lines of their own.
    lines = re.findall(r'(?m)^\{".*\}$', output)
    return {key: value for line in lines for key, value in json.loads(line).items()}


def before_cuda(task: Task, folder: Path, *, reach: bool) -> Waiting[Sight]:
    """What the kernel and NVML show. Without Python on the node, that is all there is."""
    found = yield from answers(task, folder, "host", "states")
    if "listing" in found:
        return parse_listing(found["listing"], task.env.get("CUDA_VISIBLE_DEVICES"), reach=reach)
    if "listing failed" in found:
        return Sight(failure=found["listing failed"], has_computed=False)
    host, states = found.get("host", {}), parse_states(found.get("states"))
    uuids = {int(minor): uuid for minor, uuid in host.get("uuids", {}).items()}
    uuids |= {s.minor: s.uuid for s in states or () if s.minor is not None and not s.is_slice}
    return Sight(
        states=states,
        uuids=uuids,
        nvml_failure=found.get("states failed"),
        driver=found.get("driver") or host.get("driver", ""),
        cpus=host.get("cpus", ()),
        pipes=host.get("pipes", ""),
        has_daemon=host.get("has_daemon", False),
    )


def parse_states(answer: list[dict[str, Any]] | None) -> list[State] | None:
    if answer is None:
        return None
    return [
        State(**{**each, "processes": [Process(**process) for process in each["processes"]]})
        for each in answer
    ]


def through_cuda(
    task: Task,
    folder: Path,
    sight: Sight,
    count: int,
    granted: Sequence[str],
    *,
    reach: bool,
    mps: bool,
) -> Waiting[Sight]:
    """Adds what CUDA shows. Of the cards that are known not to be the task's, none computes.

    Without `mps` it keeps away from any daemon.
    """
    questions = ["=".join(["cards", str(count), *granted])] * bool(count) + ["reach"] * reach
    if not mps:
        questions.insert(0, "--no-mps")
    elif count and (sight.has_daemon or task.percentage):
        questions.append("=".join(["outside_mps", *granted]))
    found = yield from answers(task, folder, *questions)
    return replace(
        sight,
        cards=[Seen(**card) for card in found.get("cards", ())],
        outside_mps=[Seen(**card) for card in found.get("outside_mps", ())],
        reach=[Seen(**card) for card in found["reach"]] if "reach" in found else None,
        is_multiuser=found.get("is_multiuser"),
        failure=None if "cards" in found else found.get("cards failed"),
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
        reach=usable if reach else None,
        driver=driver[1] if driver else "",
        pipes=no_daemon[1] if no_daemon else "",
        has_computed=False,
    )
