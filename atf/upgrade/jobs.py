"""The jobs that an upgrade is tried on: a site's own, or else those that common launchers write."""

from __future__ import annotations

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from atf.errors import AtfError, BadInput
from atf.scripts import options, script, shell
from atf.scripts.script import CannotTell, Script
from atf.scripts.words import Variables

MAX_BYTES = 2**28
MAX_SHAPES = 1000
_COMMAND = r"\b(?:sbatch|srun|salloc)\b"
_LINE = re.compile(rf"\s*(?:(\d[\w+\[\],%-]*)(\.\w+)?\s*\|?\s*)?([^\s|]*{_COMMAND}.*)")
_OTHER_HEADING = re.compile(r"(?!\s*(JobID\w*\s*\|?\s*)?SubmitLine[\s|]*$).*\bSubmitLine\b")
_OF_NO_CONSEQUENCE = ("account", "qos", "reservation", "wckey", "time-min", "exclude")

# The options of the job, and its steps. {nodes} and {gpus}, for each node, suit the site.
LAUNCHERS = {
    "torchrun": ("-N{nodes} --ntasks-per-node=1 --gpus-per-node={gpus} -c2", "srun torchrun"),
    "Lightning": ("-N{nodes} --ntasks-per-node={gpus} --gres=gpu:{gpus}", "srun python"),
    "JAX": (
        "-N{nodes} --ntasks-per-node={gpus} --gpus-per-task=1",
        "srun --gpu-bind=none python",
    ),
    "Ray": (
        "-N{nodes} --exclusive --tasks-per-node=1 -c2 --gpus-per-task={gpus}",
        "for node in {each}; do srun -N1 -n1 ray start & done; python",
    ),
    "submitit": (
        "-N{nodes} --ntasks-per-node={gpus} --gpus-per-node={gpus} -c1 --signal=USR2@90",
        "srun --unbuffered python",
    ),
    "Snakemake": (
        "--gpus=1 --ntasks-per-gpu=1 -c2 --mem=1000",
        "srun -n1 --cpu-bind=q --cpus-per-task=2 python",
    ),
    "Nextflow": ("-c2 --mem=1000M --gres=gpu:1 --no-requeue --signal=B:USR2@30", "python"),
    "Parsl": (
        "-N{nodes} --ntasks-per-node=1 --exclusive --gpus-per-node={gpus}",
        "srun --ntasks={nodes} -l python",
    ),
}


@dataclass
class Jobs:
    shapes: dict[Hashable, list[Script]] = field(default_factory=lambda: defaultdict(list))
    """Jobs that ask for the same, in the job and in each step."""
    unread: list[str] = field(default_factory=list)
    """Each that cannot be tried, and why."""
    without_script: int = 0
    """How many command lines name a script that is not here."""

    def add(self, job: Script) -> None:
        changes = dict.fromkeys(_OF_NO_CONSEQUENCE)
        job = job.asking({**changes, "time": "5" if "time" in job.options else None})
        self.shapes[_shape(job)].append(job)
        if len(self.shapes) > MAX_SHAPES:
            raise BadInput(
                f"--jobs has more than {MAX_SHAPES} different requests, which is the limit"
            )


def of_launchers(partition: str, nodes: int, gpus: int) -> Jobs:
    jobs, each = Jobs(), " ".join(map(str, range(nodes)))
    for name, parts in LAUNCHERS.items():
        asked, body = (part.format(nodes=nodes, gpus=gpus, each=each) for part in parts)
        words = ["sbatch", f"--partition={partition}", *asked.split(), f"--wrap={body}"]
        jobs.add(script.of_command(words, name=f"a job like {name}'s (`{asked}`, then `{body}`)"))
    return jobs


def read(paths: Iterable[Path]) -> Jobs:
    """Each path is a script, a folder of scripts, or a list of command lines."""
    jobs = Jobs()
    for path in paths:
        before = len(jobs.unread) + sum(map(len, jobs.shapes.values()))
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        for file in filter(Path.is_file, files):
            try:
                _read_file(file, jobs, is_named=file == path)
            except OSError as error:
                raise BadInput(f"cannot read {file}: {error.strerror}") from None
        if before == len(jobs.unread) + sum(map(len, jobs.shapes.values())):
            raise BadInput(f"{path} has no job script, and no line of sbatch, srun or salloc")
    return jobs


def _read_file(path: Path, jobs: Jobs, *, is_named: bool) -> None:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.read(2**16)
    is_script = bool(re.search(r"(?m)^#SBATCH", start)) or (is_named and start.startswith("#!"))
    if is_script:
        try:
            jobs.add(script.read(path))
        except CannotTell as error:
            jobs.unread.append(f"{path}: {error}")
    elif is_named or (not start.startswith("#!") and _LINE.match(start.rpartition("---\n")[2])):
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"{path}: a list of jobs may have up to {MAX_BYTES >> 20} MiB")
        _read_list(path, jobs)


def _read_list(path: Path, jobs: Jobs) -> None:
    """With sacct's JobID in front, the line of a step joins that of its job."""
    found: dict[object, tuple[int, str, dict[str, None]]] = {}
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if match := _LINE.fullmatch(line):
            job, step, command = match[1], match[2], match[3].rstrip().removesuffix("|")
            if not step:
                found[job or command] = number, command, {}
            elif job in found and command != found[job][1]:
                found[job][2][command] = None
        elif _OTHER_HEADING.match(line):
            raise BadInput(f"{path}:{number}: make it by `sacct -P -o JobID,SubmitLine`")
        elif re.search(_COMMAND, line) and not line.lstrip().startswith("#"):
            jobs.unread.append(f"{path}:{number}: only a job's id may stand before the command")
    known: dict[tuple[str, ...], Script] = {}
    for number, command, steps in found.values():
        try:
            if (key := (command, *steps)) not in known:
                known[key] = _of_line(command, list(steps), path.parent, jobs)
        except AtfError as error:
            jobs.unread.append(f"{path}:{number}: {error}")
        else:
            jobs.add(known[key])


def _of_line(command: str, steps: list[str], folder: Path, jobs: Jobs) -> Script:
    if any(each.endswith("+") for each in (command, *steps)):
        raise BadInput("sacct has cut this line short; run it with -P")
    name, *words = _words(command)
    parsed = options.parse(Path(name).name, words)
    if wrap := re.search(r"\s--wrap[= ]([^'\"].*)", command):  # sacct keeps no quotes
        name, *words = _words(command[: wrap.start()])
        inner, _, later = wrap[1].partition(" --") if "srun" not in wrap[1] else (wrap[1], "", "")
        words += [f"--wrap={inner}", *_options_of(_words(f"--{later}") if later else [])]
    elif (
        name.endswith("sbatch") and parsed.rest and not os.access(folder / parsed.rest[0], os.R_OK)
    ):
        words = words[: len(words) - len(parsed.rest)]
        jobs.without_script += 1
    job = script.of_command([name, *words], folder, name=f"`{command}`")
    if steps and job.command != "srun":
        job = replace(job, body="\n".join(shlex.join(_words(step)) for step in steps))
    return job


def _options_of(words: list[str]) -> list[str]:
    """Those that are sbatch's, where it is unknown at which word a wrapped command ends."""
    found: dict[str, str] = {}
    while words:
        parsed = options.parse("sbatch", words)
        found.update(options.only(parsed.options, options.REQUEST))
        words = parsed.rest[1:]
    return options.words_of(found)


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:  # a quote of the user's, which sacct prints as it stands
        return command.split()


class _Named(dict[str, str]):
    """Slurm's variables, each standing for itself."""

    def get(self, name: str, _: object = None) -> str:
        return f"<{name}>"


def _shape(job: Script) -> Hashable:
    steps: Hashable = job.body, job.arguments
    try:
        calls = shell.follow(job.body, Variables(_Named(), arguments=job.arguments)).calls
        known = tuple(
            (
                *options.only(options.parse("srun", it.words[1:]).options, options.REQUEST).items(),
                *(
                    change
                    for change in it.changes.items()
                    if change[0].startswith(("SLURM", "SRUN"))
                ),
                it.is_background,
            )
            for it in calls
            if it.name == "srun"
        )
        is_plain = "\\x00" not in repr(known) and all(it.is_certain for it in calls)
        steps = known if is_plain else steps
    except CannotTell:
        pass
    return job.command, tuple(sorted(job.request.items())), job.foreign, job.flaws, steps
