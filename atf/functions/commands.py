"""Running commands from strings, as bash reads them."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from atf.errors import NotAnswered, NotApplicable, Wrong
from atf.functions import context
from atf.functions.context import Module
from atf.functions.waiting import repeat_until
from atf.sandbox.provider import Sandbox
from atf.slurm.answers import AnswerKind
from atf.slurm.commands import CommandTimeout, Result, Slurm, stop, user_name
from atf.slurm.environment import CONNECTION, scrubbed

Outcome = dict[str, Any]

_TIMED_OUT = 110
_USUAL_TIMEOUT = 60
_PROGRAMS = (
    r"s(acct(mgr)?|alloc|attach|batch|bcast|cancel|control|crontab|diag|info|prio|queue|report|run"
    r"|share|stat|trigger|lurm(ctld|dbd|d))"
)
_NAMES_SLURM = re.compile(rf"\b{_PROGRAMS}\b".encode())
_SUBMITS = re.compile(r"\bs(run|batch|alloc)\b")
_SLURM_COMPLAINS = re.compile(rf"^({_PROGRAMS}|slurm_\w+)\b", re.MULTILINE)


def run_command(
    command: str,
    fatal: bool = False,
    timeout: float = _USUAL_TIMEOUT,
    xfail: bool = False,
    input: str | None = None,
    quiet: bool = False,
    user: str | None = None,
    background: bool = False,
) -> Outcome:
    """`fatal` fails the test on a non-zero exit, or with `xfail` on zero.

    A command that outruns the test's own `timeout` is stopped and has the exit code 110. With
    `fatal` or `xfail` the test could not check instead, as when the controller does not answer.
    """
    module = context.current()
    _require_rights_of(user, module)
    if not quiet:
        print(f"$ {command}")
        module.trial.history.commands.append(command)
    slurm, argv = _runner(module, command), ["bash", "-c", command]
    if background:
        process = _start(module, argv, {**slurm.environment, **module.environment()}, input)
        nothing_yet = {"exit_code": None, "stdout": "", "stderr": "", "duration": 0.0}
        return {"command": command, "process": process, **nothing_yet}
    try:
        result = slurm.run(argv, timeout=timeout, input=input, environment=module.environment())
        exit_code = result.exit_code
    except CommandTimeout as error:
        if fatal or xfail or timeout == _USUAL_TIMEOUT:
            raise
        if _uses_slurm(command):
            slurm.query("scontrol", "show", "partition")  # raises if the controller is the cause
        result, exit_code, module.trial.doubt = error.result, _TIMED_OUT, str(error)
    else:
        _require_an_answer(module, result)
    module.link_files()
    if _SUBMITS.search(command) and not module.trial.doubt:
        module.look()
    if fatal and result.ok == xfail:
        expected = "fail" if xfail else "succeed"
        raise Wrong(f"`{command}` should {expected}, but exited with {exit_code}: {result.stderr}")
    said = {"stdout": result.stdout, "stderr": result.stderr}
    return {"command": command, "exit_code": exit_code, **said, "duration": result.duration}


def run_command_output(command: str, *args: Any, **options: Any) -> str:
    return str(run_command(command, *args, **options)["stdout"])


def run_command_error(command: str, *args: Any, **options: Any) -> str:
    return str(run_command(command, *args, **options)["stderr"])


def run_command_exit(command: str, *args: Any, **options: Any) -> int:
    return int(run_command(command, *args, **options)["exit_code"])


def repeat_command_until(
    command: str,
    condition: Callable[[Outcome], object],
    quiet: bool = True,
    timeout: float = 45,
    fatal: bool = False,
) -> bool:
    return repeat_until(lambda: run_command(command, quiet=quiet), condition, timeout, fatal)


def make_bash_script(path: str | os.PathLike[str], body: str) -> None:
    Path(path).write_text(f"#!/bin/bash\n{body}\n")
    Path(path).chmod(0o755)


def has_timed_out(outcome: Outcome) -> bool:
    return bool(outcome["exit_code"] == _TIMED_OUT)


def _runner(module: Module, command: str) -> Slurm:
    """No sandbox is started for a command that needs none, since `require_*` may follow."""
    _ = module.tmp_path
    is_ready = module.is_running and not module.required.have_changed
    if is_ready or not module.session.builds_shapes or _uses_slurm(command):
        return module.provider.slurm
    environment = {k: v for k, v in scrubbed(os.environ).items() if k not in CONNECTION}
    # An empty file, so that no program finds the machine's own cluster.
    return Slurm({**environment, "SLURM_CONF": os.devnull})


def _uses_slurm(command: str) -> bool:
    """Whether it names one of Slurm's programs, or a script that does."""
    texts = [os.fsencode(command)]
    for word in re.findall(r"[^\s'\";&|<>()]+", command):
        with contextlib.suppress(OSError):
            if Path(word).is_file():
                with Path(word).open("rb") as file:
                    texts.append(file.read(1 << 16))
    return any(map(_NAMES_SLURM.search, texts))


def _require_rights_of(user: str | None, module: Module) -> None:
    # A sandbox's owner is its SlurmUser, and can do all to it that root can.
    ours = [None, user_name(), *(["root"] if module.session.builds_shapes else [])]
    if user not in ours:
        raise NotApplicable(f"needs to run a command as {user}, and atf never changes user")


def _require_an_answer(module: Module, result: Result) -> None:
    answer = result.answer
    if _SLURM_COMPLAINS.search(answer.text):
        if answer.kind is AnswerKind.NOT_ANSWERED:
            raise NotAnswered(f"the controller does not answer: {result}")
        # In a sandbox, the limits are the test's own.
        if answer.kind is AnswerKind.FORBIDDEN and not module.session.builds_shapes:
            raise answer.error(f"`{result.argv[-1]}`")


def _start(
    module: Module, argv: list[str], environment: dict[str, str], input: str | None
) -> subprocess.Popen[str]:
    """A process that ends with the test at the latest, or with the module if a fixture's."""
    stdin = module.cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    stdin.write(input or "")
    stdin.seek(0)
    process = subprocess.Popen(
        argv,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment,
        start_new_session=True,
        encoding="utf-8",
        errors="replace",
    )
    module.cleanup.enter_context(process)
    module.cleanup.callback(stop, process)
    if module.is_running and isinstance(sandbox := module.provider, Sandbox):
        sandbox.keeper.watch(process.pid)
    return process
