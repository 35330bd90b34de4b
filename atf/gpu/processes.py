"""Whose a process on a card is: its user and its Slurm job."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass

import psutil

from atf.gpu.nvml import Card
from atf.gpu.users import user_name
from atf.probe import SERVICES

_STEP_DAEMON = re.compile(rb"slurmstepd\S*: \[(\d+)\.")
_JOB_CGROUP = re.compile(rb"slurm\S*/job_(\d+)(?:/|$)", re.MULTILINE)


@dataclass(frozen=True)
class Process:
    """`name` and `user` are None for a process that /proc hides, as a container's does."""

    pid: int
    memory: int | None
    name: str | None = None
    user: str | None = None
    job: int | None = None

    @property
    def is_service(self) -> bool:
        return self.name in SERVICES


def processes_on(card: Card) -> list[Process]:
    return [describe(pid, memory) for pid, memory in sorted(card.processes().items())]


def describe(pid: int, memory: int | None = None) -> Process:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            name, user = process.name(), user_name(process.uids().real)
    except psutil.Error:
        return Process(pid, memory)
    return Process(pid, memory, name, user, _job_of(pid))


def _job_of(pid: int) -> int | None:
    """By descent or by cgroup. Not by SLURM_JOB_ID, which a process keeps after its job is over."""
    with suppress(OSError):
        # An orphan has lost its ancestors, but its process group's leader may have them still.
        for start in dict.fromkeys((pid, os.getpgid(pid))):
            if job := _job_above(start):
                return job
        if match := _JOB_CGROUP.search(_read(pid, "cgroup")):
            return int(match[1])
    return None


def _job_above(pid: int) -> int | None:
    with suppress(OSError):
        while pid > 1:
            if match := _STEP_DAEMON.match(_read(pid, "cmdline")):
                return int(match[1])
            pid = int(_read(pid, "stat").rpartition(b") ")[2].split()[1])
    return None


def _read(pid: int, name: str) -> bytes:
    """Several times cheaper than psutil, which matters to `watch` on a node full of processes."""
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
        return file.readall()
