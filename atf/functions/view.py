"""A sandbox's files where `atf.properties` says they are, at paths that hold before it starts."""

from __future__ import annotations

from pathlib import Path

from atf.sandbox.provider import Sandbox


class View:
    def __init__(self, folder: Path) -> None:
        self.config, self.logs, self._early = folder / "etc", folder / "log", folder / "early"
        self.logs.mkdir()
        self._early.mkdir()
        self.config.symlink_to(self._early)

    def files_made_early(self) -> dict[str, str]:
        """Those that a test wrote into `config` before there was a sandbox."""
        return {file.name: file.read_text() for file in self._early.iterdir() if file.is_file()}

    def show(self, sandbox: Sandbox) -> None:
        logs = {f"slurmd.{node}.log": node for node in sandbox.shape.named_nodes()}
        logs |= {f"{daemon}.log": daemon for daemon in ("slurmctld", "slurmdbd")}
        links = {self.logs / name: sandbox.path / "log" / f"{of}.log" for name, of in logs.items()}
        for link, target in {self.config: sandbox.path, **links}.items():
            link.unlink(missing_ok=True)
            link.symlink_to(target)
