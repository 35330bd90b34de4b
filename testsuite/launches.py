"""Finds a Prolog that is slower than srun waits for a launch.

A batch job of one node waits for any Prolog. In a job of several, the script begins on the first
node, and its first srun gives up on a node whose Prolog still runs.
"""

import time
from datetime import datetime

from atf.slurm.releases import launch_timeout

_CLOCKS_GRAIN = 1  # of the controller's records, in seconds


class Launches:
    """How long each node took from a job's start to its script, at least."""

    def __init__(self):
        self._sent, self._silent, self._seconds = {}, {}, {}

    def sent(self, job):
        self._sent[job] = self._silent[job] = time.monotonic()

    def has_reported(self, job):
        before = time.monotonic()
        if not (has_run := job.has_run):
            self._silent[job] = before
        return has_run

    def begun(self, node, job):
        """Each difference is by one clock, ours or the controller's."""
        times = [job.last_record.fields[key] for key in ("EligibleTime", "StartTime")]
        if not node.record.is_asleep and all(each[:1].isdecimal() for each in times):
            eligible, start = map(datetime.fromisoformat, times)
            queued = (start - eligible).total_seconds() + _CLOCKS_GRAIN
            seconds = max(0, self._silent[job] - self._sent[job] - queued)
            self._seconds[node] = max(seconds, self._seconds.get(node, 0))

    def complaints(self):
        """By node."""
        quickest, found = min(self._seconds.values(), default=0), {}
        for node, seconds in self._seconds.items():
            if not _runs_prolog(node) or node.has_setting("PrologFlags", "DeferBatch"):
                continue
            # What delays the first node's script as well is not waited for by its srun.
            is_common = node.has_setting("PrologFlags", "Alloc") or _has(node, "prologslurmctld")
            head_start = quickest + 2 * _CLOCKS_GRAIN if is_common else 0
            limit, setting = launch_timeout(node.version, node.config)
            if seconds - head_start > limit:
                found[node] = (
                    f"a job took over {seconds:.0f} s to begin there, most likely for the Prolog. "
                    f"srun waits only {limit} s for a launch ({setting}), so jobs of several nodes "
                    "die. Make that Prolog quicker, or raise BatchStartTimeout."
                )
        return found


def _has(node, script):
    return any(key.partition("[")[0] == script for key in node.config)


def _runs_prolog(node):
    return _has(node, "prolog") and node.config.get("maxnodes") != "1"
