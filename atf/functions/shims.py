"""Stand-ins for sbatch, srun and salloc that add the run's options to a test's own command lines.

They come first on PATH, which jobs inherit, so they also reach jobs submitted from inside jobs.
The test's own options come later on the line, and win.
"""

from __future__ import annotations

import functools
import os
import shlex
from pathlib import Path

from atf.cluster.plan.guard import CURES
from atf.cluster.plan.held import has_filter
from atf.cluster.provider import Provider
from atf.errors import CannotRun, CouldNotCheck
from atf.slurm import hostlist
from atf.slurm.options import as_words

_SHORT = {"job-name": "-J", "time": "-t", "comment": "--comment"}
_FIND_REAL = """#!/bin/sh
atf_real=$(
    set -f
    IFS=:
    for folder in $PATH; do
        [ -e "$folder/.atf-shims" ] || [ ! -x "$folder/{command}" ] || {{ echo "$folder"; break; }}
    done
)/{command}
"""
_STEPS_PASS = """case "${SLURM_JOB_ID:+ --jobid} $*" in *" --jobid"*) exec "$atf_real" "$@" ;; esac
"""
# A script's #SBATCH lines would lose against the command line, so it is looked at first.
_DIRECTED = """directed() {
    pattern=$1
    shift
    for word; do
        [ -f "$word" ] && grep -qsE -e "^#SBATCH.*[[:space:]]($pattern)" -- "$word" && return
    done
    return 1
}
"""
# In a refusal's words, so that the test could not check.
_STAYS_ON_ROUTE = """for word; do
    case $word in
    : | -[pqA]* | --part* | --qos* | --acco* | --res[e]*) ;;
    *) [ -f "$word" ] && grep -qsE '^#SBATCH.*(hetjob|--reservation)' -- "$word" || continue ;;
    esac
    echo "{command}: error: Unable to allocate resources: with $word it may reach a partition" \\
        "or QOS that preempts. Give --atf-reservation or --atf-may-preempt" >&2
    exit 1
done
"""


@functools.lru_cache(maxsize=8)
def write(provider: Provider, unsuitable: tuple[str, ...]) -> Path:
    """Their folder. Raises CannotRun if a command would go past them."""
    folder = provider.workspace.new_folder()
    (folder / ".atf-shims").touch()
    options = {**provider.job_options(), "job-name": f"{provider.workspace.name}-{folder.name}"}
    if unsuitable:
        options["exclude"] = hostlist.compress(
            [*hostlist.expand(options.get("exclude", "")), *unsuitable]
        )
    guard = _guard(provider)
    for command, preamble in (("sbatch", _DIRECTED), ("srun", _STEPS_PASS), ("salloc", "")):
        lines = [_FIND_REAL.format(command=command) + preamble + guard.format(command=command)]
        for name, word in zip(options, as_words(options), strict=True):
            yields = command == "sbatch" and name in _SHORT
            unless = f"directed '{_SHORT[name]}|--{name}' \"$@\" || " if yields else ""
            lines.append(f'{unless}set -- {shlex.quote(word)} "$@"')
        (folder / command).write_text("\n".join([*lines, 'exec "$atf_real" "$@"\n']))
        (folder / command).chmod(0o700)
    _require_found(provider, folder)
    return folder


def _guard(provider: Provider) -> str:
    """These commands cannot be held and looked at, so nothing may take them off the route."""
    if not provider.guard or provider.site.reservation:
        return ""
    if has_filter(provider.inventory.config):
        raise CouldNotCheck(
            "a submit filter could move this test's own commands to where they preempt.", cure=CURES
        )
    return _STAYS_ON_ROUTE


def _require_found(provider: Provider, folder: Path) -> None:
    # A colon splits the folder's name on PATH, and noexec or a shell function hides its files.
    path = os.pathsep.join([str(folder), provider.slurm.environment.get("PATH", os.defpath)])
    look = 'for name in sbatch srun salloc; do [ -x "$0/$name" ] && command -v $name; done'
    found = provider.slurm.run(["bash", "-c", look, str(folder)], environment={"PATH": path})
    if found.stdout != "".join(f"{folder / name}\n" for name in ("sbatch", "srun", "salloc")):
        raise CannotRun(
            f"bash does not take sbatch, srun and salloc from {folder}, so a test's own commands "
            "would lack the run's options. Name an --atf-workdir that allows programs and has no "
            "colon in its path, and unset any shell function of those names."
        )
