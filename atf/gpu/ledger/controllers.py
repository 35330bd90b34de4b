"""Whether the process behind a claim still lives, here or on another host. In doubt, it does."""

from __future__ import annotations

import os
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from atf.gpu.ledger.claims import Birth, Claim, same_host, this_host

SSH_SECONDS = 5.0

_CLOCK_SKEW = 300.0
_BOOT_ID = "/proc/sys/kernel/random/boot_id"

# Needs only sh there. `kill -0` finds a process that hidepid keeps out of /proc.
_SCRIPT = rf"""
export LC_ALL=C
echo
echo "atf host $(cat {_BOOT_ID}) $(readlink /proc/self/ns/pid) $(getconf CLK_TCK) \
$(cat /proc/uptime)"
for pid do
    if stat=$(cat "/proc/$pid/stat"); then echo "atf stat $pid ${{stat##*) }}"
    else case $(kill -0 "$pid" 2>&1) in *"o such process"*) echo "atf gone $pid"; esac
    fi
done
"""


@dataclass
class Sighting:
    """What a controller said of some processes. Of those in neither collection it cannot tell."""

    boot: str
    namespace: str
    ticks_per_second: int
    uptime: float
    started: dict[int, int] = field(default_factory=dict)
    gone: set[int] = field(default_factory=set)
    taken: float = field(default_factory=time.time)

    def note(self, pid: int, stat: Sequence[str]) -> None:
        """`stat` is /proc/PID/stat from the field after the name."""
        state, threads, ticks = stat[0], int(stat[17]), int(stat[19])
        if state in ("Z", "X") and threads <= 1:
            self.gone.add(pid)
        else:
            self.started[pid] = ticks

    def birth(self, pid: int) -> Birth | None:
        ticks = self.started.get(pid)
        return None if ticks is None else Birth(self.boot, self.namespace, ticks)

    def shows_dead(self, claim: Claim) -> bool:
        birth = claim.birth
        if birth and birth.boot != self.boot:
            return True
        if birth and birth.namespace != self.namespace:
            return False  # made in a container, where that id means another process
        if claim.pid not in self.started:
            return claim.pid in self.gone
        if birth:
            return birth.ticks != self.started[claim.pid]
        age = self.uptime - self.started[claim.pid] / self.ticks_per_second
        return self.taken - age > claim.since + _CLOCK_SKEW


def look(controller: str, pids: Collection[int], timeout: float) -> Sighting | str:
    """A sighting, or why there is none."""
    if same_host(controller, this_host()):
        return _look_here(pids)
    return _look_over_ssh(controller, pids, timeout)


def find_dead(claims: Sequence[Claim], timeout: float) -> tuple[set[Claim], dict[str, str]]:
    """The claims of dead processes, and the reason for each controller that did not answer."""
    theirs = defaultdict(list)
    for claim in claims:
        theirs[claim.controller].append(claim)
    dead: set[Claim] = set()
    silent = {}

    def ask(controller: str) -> None:
        answer = look(controller, {claim.pid for claim in theirs[controller]}, timeout)
        if isinstance(answer, str):
            silent[controller] = answer
        else:
            dead.update(list(filter(answer.shows_dead, theirs[controller])))

    # All at once, so that many silent controllers cost one time limit.
    threads = [threading.Thread(target=ask, args=[name], daemon=True) for name in theirs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return dead, silent


def _look_here(pids: Collection[int]) -> Sighting:
    sighting = Sighting(
        Path(_BOOT_ID).read_text().strip(),
        str(Path("/proc/self/ns/pid").readlink()),
        os.sysconf("SC_CLK_TCK"),
        time.clock_gettime(time.CLOCK_BOOTTIME),
    )
    for pid in pids:
        try:
            stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
            sighting.note(pid, stat.rpartition(") ")[2].split())
        except OSError:
            if not _exists(pid):
                sighting.gone.add(pid)
    return sighting


def _exists(pid: int) -> bool:
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _look_over_ssh(controller: str, pids: Collection[int], timeout: float) -> Sighting | str:
    options = ["-Tax", "-oBatchMode=yes", "-oClearAllForwardings=yes"]
    try:
        done = subprocess.run(
            ["ssh", *options, "--", controller, "sh", "-s", *map(str, pids)],
            input=_SCRIPT,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return f"no answer over ssh in {timeout:g} s"
    except OSError as error:
        return f"cannot run ssh: {error.strerror}"
    if done.returncode:
        return (done.stderr.strip().splitlines() or [f"ssh exited with {done.returncode}"])[-1]
    lines = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("atf ")]
    try:
        (_, boot, namespace, ticks_per_second, uptime, _), *processes = lines
        sighting = Sighting(boot, namespace, int(ticks_per_second), float(uptime))
        for kind, pid, *stat in processes:
            if kind == "gone":
                sighting.gone.add(int(pid))
            else:
                sighting.note(int(pid), stat)
    except (ValueError, IndexError):
        return "its answer was not understood"
    return sighting
