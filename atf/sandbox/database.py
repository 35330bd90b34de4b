"""A sandbox's accounting: its own MariaDB, on a socket in its folder, and its own slurmdbd."""

from __future__ import annotations

import functools
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from atf.errors import CouldNotCheck, NotApplicable
from atf.sandbox import cache, fetch, files, programs
from atf.sandbox.keeper import Keeper
from atf.sandbox.network import Network, entering, is_listening
from atf.sandbox.programs import Programs
from atf.slurm import releases
from atf.slurm.commands import user_name

_PLUGIN = "accounting_storage_mysql.so"
# The data is thrown away, so nothing is spent on keeping it through a crash.
_THROWAWAY = (
    "--debug-no-sync", "--innodb-doublewrite=0", "--innodb-flush-log-at-trx-commit=0",
    "--innodb-flush-method=nosync", "--innodb-file-per-table=0", "--innodb-log-file-size=8M",
    "--innodb-buffer-pool-size=32M", "--innodb-stats-persistent=0", "--innodb-use-native-aio=0",
    "--innodb-autoextend-increment=2", "--aria-pagecache-buffer-size=4M", "--key-buffer-size=1M",
)  # fmt: skip


@dataclass(frozen=True)
class Database:
    """The programs that accounting takes beyond Slurm's usual ones."""

    mariadb: Programs
    slurmdbd: Programs

    def start(self, keeper: Keeper, folder: Path, network: Network, env: Mapping[str, str]) -> None:
        """Returns once slurmdbd listens."""
        socket = folder / "mariadb.socket"
        # The socket's folder is closed to other users, and there is no other way in.
        serving = ["--skip-networking", "--skip-grant-tables", f"--socket={socket}"]
        environment = self.mariadb.environment(env)
        self._make_system_tables(folder, environment)
        keeper.start("mariadbd", [*self._server(folder), *serving], environment)
        files.write_slurmdbd_conf(folder, network, self.slurmdbd.plugin_dir)
        keeper.wait_for("mariadbd", "start", (folder / "mariadb.pid").exists)

        environment = {**self.slurmdbd.environment(env), "MYSQL_UNIX_PORT": str(socket)}
        daemon = self.slurmdbd.by_usual_names(folder).paths["slurmdbd"]
        keeper.start("slurmdbd", [*entering(network), daemon, "-D"], environment)
        address = network.address, network.database_port
        keeper.wait_for("slurmdbd", "start", lambda: is_listening(*address))

    @property
    def mariadbd(self) -> Path:
        return self.mariadb.paths["mariadbd"].resolve()

    def _server(self, folder: Path) -> list[str]:
        places = {
            "basedir": self.mariadbd.parents[1],
            "datadir": folder / "database",
            "tmpdir": folder / "database",
            "pid-file": folder / "mariadb.pid",
            "user": user_name(),
        }
        options = (f"--{name}={value}" for name, value in places.items())
        return [str(self.mariadbd), "--no-defaults", *options, *_THROWAWAY]

    def _make_system_tables(self, folder: Path, environment: Mapping[str, str]) -> None:
        """What mariadb-install-db does, less the users and help texts, which take long."""
        share = self.mariadbd.parents[1] / "share"
        if not (tables := next(share.glob("m*/m*_system_tables.sql"), None)):
            raise CouldNotCheck(f"MariaDB's system tables are not under {share}")
        (folder / "database").mkdir()
        # slurmdbd would make its own, but some client libraries do not recover from its first try.
        databases = f"CREATE DATABASE {files.DATABASE};\nCREATE DATABASE mysql;\nUSE mysql;\n"
        result = subprocess.run(
            [*self._server(folder), "--bootstrap"],
            input=databases + tables.read_text(),
            env=environment,
            capture_output=True,
            text=True,
            timeout=Keeper.PATIENCE,
        )
        if result.returncode:
            raise CouldNotCheck(f"{self.mariadbd} could not make a database: {result.stderr}")


def provide(slurm: Programs) -> Database:
    """The programs that suit this Slurm, fetched first if they are missing."""
    beside = programs.locate([str(slurm.paths["slurmctld"].parent)], ["slurmdbd"])
    series = releases.series(slurm.version) if slurm.is_self_contained else None
    slurmdbd = Programs(beside, slurm.prefix) if beside else _fetched("slurmdbd", series)
    if not beside and slurmdbd.version[:2] != slurm.version[:2]:
        raise NotApplicable(
            f"Slurm {slurm.version} has no slurmdbd, and this system's is {slurmdbd.version}"
        )
    if slurmdbd.plugin_dir and not (slurmdbd.plugin_dir / _PLUGIN).exists():
        raise NotApplicable(f"the Slurm in {slurmdbd.prefix} was built without {_PLUGIN}")
    installed = programs.locate([*programs.usual_folders(), "/usr/libexec"], ["mariadbd"])
    return Database(Programs(installed) if installed else _fetched("mariadbd", series), slurmdbd)


def _fetched(name: str, series: str | None) -> Programs:
    if isinstance(root := _try_to_fetch(series), str):
        raise NotApplicable(f"no accounting in a sandbox here: {root}")
    return Programs(programs.locate([str(root / "usr/sbin")], [name, "slurmd"]), root)


@functools.cache
def _try_to_fetch(series: str | None) -> Path | str:
    """Once only: on a machine without a way out, each try takes long."""
    try:
        return fetch.fetch(cache.ACCOUNTING, series)
    except CouldNotCheck as error:
        return str(error)
