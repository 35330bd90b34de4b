"""The owner's side of the process that keeps a sandbox's daemons."""

from __future__ import annotations

import contextlib
import marshal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from atf.cluster.polling import happens
from atf.errors import CouldNotCheck

_LAST_LINES = 15


class Keeper:
    """Starts daemons that cannot outlive this process. Closing it also removes `folder`."""

    PATIENCE = 60
    """In seconds. slurmd waits 19 for a device file that is missing before it says so."""

    def __init__(self, folder: Path) -> None:
        self._logs = folder / "log"
        self._names: dict[str, None] = {}
        script = Path(__file__).with_name("keeper_process.py")
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", str(script), str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            cwd=folder,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, name: str, argv: Sequence[object], environment: Mapping[str, str]) -> None:
        (self._logs / f"{name}.ended").unlink(missing_ok=True)
        self._names[name] = None
        self._order({"start": name, "argv": [*map(str, argv)], "env": dict(environment)})

    def stop(self, name: str) -> None:
        """Asks a daemon to end; `has_ended` tells when it has."""
        self._names.pop(name, None)
        self._order({"stop": name})

    def watch(self, session: int) -> None:
        """Has the keeper end this command of ours too, if it is still there at the end."""
        self._order({"watch": session})

    def has_ended(self, name: str) -> bool:
        return (self._logs / f"{name}.ended").exists()

    def check(self) -> None:
        """Raises, with the end of its log, if a daemon has ended that should be running."""
        if self._process.poll() is not None:
            raise CouldNotCheck("the process that keeps the sandbox's daemons has ended")
        for name in filter(self.has_ended, self._names):
            raise CouldNotCheck(f"the sandbox's daemon {name} ended. {self.last_words(name)}")

    def wait_for(self, name: str, action: str, is_done: Callable[[], object]) -> None:
        """Waits for a daemon to do something. Raises with its log if it does not."""

        def is_done_or_dead() -> object:
            self.check()
            return is_done()

        if not happens(is_done_or_dead, self.PATIENCE):
            raise CouldNotCheck(f"{name} did not {action}. {self.last_words(name)}")

    def last_words(self, name: str) -> str:
        output = self._logs / f"{name}.out"
        lines = output.read_text(errors="replace").splitlines() if output.exists() else []
        return "Its log ends:\n" + "\n".join(f"  {line}" for line in lines[-_LAST_LINES:])

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait(30)

    def _order(self, order: Mapping[str, object]) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `check` tells of a keeper that is gone
            self._process.stdin.write(marshal.dumps(dict(order)))
