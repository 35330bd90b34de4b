"""Who has claimed which GPU on which host: a file per user in a shared folder."""

from __future__ import annotations

import json
import os
import random
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from atf.conf.conffile import printable
from atf.errors import AtfError, BadInput, CouldNotCheck
from atf.gpu.ledger.claims import Claim, Gpu, Stored, Time, same_host, this_host
from atf.gpu.ledger.controllers import SSH_SECONDS, find_dead, look
from atf.gpu.ledger.folder import Folder
from atf.gpu.users import user_name

VERSION = 1
DEFAULT_FOLDER = "/var/tmp/atf-gpu-ledger"

_ATTEMPTS = 5


class _NewerFormat(BadInput):
    pass


class _Versioned(msgspec.Struct):
    version: int


class _Document(_Versioned):
    claims: list[Stored]
    made: Time = 0
    """Only in a report."""


def _to_stderr(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


class Ledger:
    """The ledger in `path`, ATF_GPU_LEDGER or DEFAULT_FOLDER. Each warning is given once."""

    def __init__(
        self,
        path: Path | None = None,
        *,
        timeout: float = SSH_SECONDS,
        warn: Callable[[str], None] = _to_stderr,
    ) -> None:
        self.path = path or Path(os.environ.get("ATF_GPU_LEDGER") or DEFAULT_FOLDER)
        self._timeout = timeout
        self._user = user_name(os.geteuid())
        self._tell = warn
        self._told: set[str] = set()

    def add(self, gpus: Sequence[Gpu], controller: str, pid: int) -> list[Claim]:
        """Records the claims, whether or not somebody else has the same."""
        sighting = look(controller, [pid], self._timeout)
        if isinstance(sighting, str):
            self._warn(f"cannot check process {pid} on {controller}: {sighting}")
        elif pid in sighting.gone:
            raise BadInput(f"there is no process {pid} on {controller}")
        birth = None if isinstance(sighting, str) else sighting.birth(pid)
        new = [Claim(gpu, self._user, controller, pid, int(time.time()), birth) for gpu in gpus]
        with self._own_claims() as own:
            own[:] = [claim for claim in own if not _is_among(claim, gpus, controller, pid)] + new
        return new

    def remove(self, gpus: Sequence[Gpu] | None, controller: str, pid: int) -> list[Claim]:
        """Withdraws that process's claims on `gpus`, or all that it has, and returns them."""
        with self._own_claims() as own:
            removed = [claim for claim in own if _is_among(claim, gpus, controller, pid)]
            own[:] = [claim for claim in own if claim not in removed]
        return removed

    def recorded(self) -> list[Claim]:
        """Everybody's claims as they are written down, alive or not."""
        if not os.path.lexists(self.path):
            return []
        claims = []
        with self._folder(create=False) as folder:
            for name in folder.names():
                if name.endswith(".json") and not name.startswith("."):
                    try:
                        claims += _read_claims(folder, name)
                    except FileNotFoundError:
                        continue
                    except (BadInput, OSError) as error:
                        self._warn(f"skipping {self.path / name}: {_cause(error)}")
        return sorted(claims, key=lambda claim: (claim.gpu, claim.since))

    def prune(self, claims: Sequence[Claim]) -> set[Claim]:
        """Returns the dead among `claims`, having dropped from our own file those that are ours."""
        dead, silent = find_dead(claims, self._timeout)
        for controller, reason in sorted(silent.items()):
            self._warn(f"keeping the claims of {controller}, which cannot be reached: {reason}")
        if any(claim.user == self._user for claim in dead):
            with suppress(AtfError), self._own_claims() as own:  # reading needs no right to write
                own[:] = [claim for claim in own if claim not in dead]
        return dead

    def live(self, host: str | None = None) -> list[Claim]:
        """Everybody's claims whose process is not known to be dead; with `host`, on its GPUs."""
        claims = [c for c in self.recorded() if host is None or same_host(c.gpu.host, host)]
        dead = self.prune(claims)
        return [claim for claim in claims if claim not in dead]

    def query(self, max_age: float = 0.0) -> dict[str, Any]:
        """The live claims as a report. This user's last one is reused if it is young enough."""
        name = f".{self._user}.report"
        if max_age:
            with suppress(AtfError), self._folder(create=False) as folder:
                data, owner = folder.read(name)
                last = _parse(data)
                made = last.made
                if owner == os.geteuid() and 0 <= time.time() - made <= max_age:
                    return _document(_claims_in(last), made=made)
        made = time.time()
        report = _document(self.live(), made=made)
        with suppress(AtfError), self._folder(create=False) as folder, self._lock(folder):
            folder.replace(name, _dump(report), 0o600)
        return report

    @contextmanager
    def borrow(self, numbers: Collection[int]) -> Iterator[dict[int, Claim]]:
        """Claims for this process those of this host's GPUs that nobody has. Yields the others."""
        host, pid = this_host(), os.getpid()

        def rivals() -> dict[int, Claim]:
            others = (claim for claim in self.live(host) if not claim.belongs_to(host, pid))
            return {claim.gpu.number: claim for claim in others if claim.gpu.number in numbers}

        # Users share no lock. Each writes, then looks: of two who collide, one at least sees it.
        for attempt in range(_ATTEMPTS):
            taken = rivals()
            mine = [Gpu(host, number) for number in numbers if number not in taken]
            if not mine:
                yield taken
                return
            self.add(mine, host, pid)
            try:
                if rivals().keys() <= taken.keys():
                    yield taken
                    return
            finally:
                self.remove(mine, host, pid)
            time.sleep(random.uniform(0, 0.05 * 2**attempt))
        raise CouldNotCheck(f"others keep claiming the same GPUs in {self.path}")

    @contextmanager
    def _own_claims(self) -> Iterator[list[Claim]]:
        """This user's claims, to be changed in place under the lock."""
        name = f"{self._user}.json"
        with self._folder(create=True) as folder, self._lock(folder):
            folder.require_own(name)
            try:
                before = _read_claims(folder, name)
            except FileNotFoundError:
                before = []
            except _NewerFormat as error:
                raise BadInput(f"not changing {self.path / name}: {error}") from None
            except BadInput as error:
                aside = f"{name}.damaged-{time.time_ns()}"
                folder.rename(name, aside)
                self._warn(f"{self.path / name} is damaged ({error}); it is kept as {aside}")
                before = []
            claims = list(before)
            yield claims
            if claims != before:
                folder.replace(name, _dump(_document(claims)), 0o644)

    @contextmanager
    def _folder(self, *, create: bool) -> Iterator[Folder]:
        try:
            with closing(Folder(self.path, create=create)) as folder:
                yield folder
        except OSError as error:
            raise CouldNotCheck(
                f"cannot use the ledger in {self.path}: {_cause(error)}; "
                "choose another folder with ATF_GPU_LEDGER"
            ) from None

    @contextmanager
    def _lock(self, folder: Folder) -> Iterator[None]:
        with folder.lock(f".{self._user}.lock"):
            yield

    def _warn(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._tell(printable(message))


def _is_among(claim: Claim, gpus: Sequence[Gpu] | None, controller: str, pid: int) -> bool:
    return claim.belongs_to(controller, pid) and (gpus is None or any(map(claim.gpu.is_same, gpus)))


def _read_claims(folder: Folder, name: str) -> list[Claim]:
    data, owner = folder.read(name)
    user = user_name(owner)  # a file cannot speak for anybody but its owner
    return [replace(claim, user=user) for claim in _claims_in(_parse(data))]


def _parse(data: bytes) -> _Document:
    try:
        document = json.loads(data)
        version = msgspec.convert(document, _Versioned).version
        if version <= VERSION:
            return msgspec.convert(document, _Document)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise BadInput(f"it is no ledger: {error}") from None
    raise _NewerFormat(f"its format {version} needs a newer slurm-atf")


def _claims_in(document: _Document) -> list[Claim]:
    return [record.claim() for record in document.claims]


def _document(claims: Sequence[Claim], **more: float) -> dict[str, Any]:
    return {"version": VERSION, **more, "claims": [claim.to_json() for claim in claims]}


def _dump(document: object) -> bytes:
    return (json.dumps(document, indent=1) + "\n").encode()


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
