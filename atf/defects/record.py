"""All that is known of one defect of released Slurm."""

from __future__ import annotations

import enum
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from atf.cluster.shape import NodeShape, Shape
from atf.defects.case import Case
from atf.errors import Wrong
from atf.slurm.releases import NEWEST, OLDEST, RELEASES, named, series
from atf.slurm.version import Version


class Trait(enum.Enum):
    """Something about a node that exposes it to a defect."""

    GPUS = "GPUs"
    SEVERAL_GPUS = "more than one GPU"
    UNTYPED = "GPUs without a type"
    TYPED = "GPUs with a type"
    SEVERAL_TYPES = "GPUs of more than one type"
    SHARED = "MPS or shards"
    MPS = "MPS"
    SHARD = "shards"
    UNEVEN_SHARES = "GPUs with different numbers of shares"
    CORES = "Cores= in gres.conf"
    NO_CORES = "no Cores= in gres.conf"
    LINKS = "Links= in gres.conf"
    CR_SOCKET = "CR_Socket or CR_Socket_Memory"
    SEVERAL_NODES = "more than one GPU node"
    UNLIKE_NODES = "nodes with different numbers of GPUs"
    THREADS = "several threads in a core"
    MAX_MEM_PER_CPU = "MaxMemPerCPU"
    DEF_CPU_PER_GPU = "DefCpuPerGPU"
    DEF_MEM_PER_GPU = "DefMemPerGPU"
    RESTRICTED_CORES = "RestrictedCoresPerGPU"
    OTHER_GRES = "a GRES other than GPUs and their shares"
    PREEMPTION = "preemption"
    ACCOUNTING = "accounting"
    MULTIPLE_SHARING = "MULTIPLE_SHARING_GRES_PJ"
    LINEAR = "select/linear"


class Harm(enum.Enum):
    """What a defect does to jobs other than the one that meets it."""

    GIVEN_TWICE = "a GPU or share is given twice"
    SHOWN_ALL = "tasks see every GPU of their node, unless devices are confined"


@dataclass(frozen=True)
class Example:
    """Plain Slurm commands. The last line that they print is `right` or `wrong`."""

    site: Shape
    commands: str
    right: str
    wrong: str
    needs: str | None = None
    """A feature from `atf.slurm.releases`, without which the commands mean nothing."""

    @property
    def script(self) -> str:
        return textwrap.dedent(self.commands).strip()


@dataclass(frozen=True, eq=False, kw_only=True)
class Defect:
    id: str
    description: str
    proof: str
    """The manual's promise that it breaks, or the changelog's entry that calls it a bug."""
    first: str
    """The first series in the table of releases on which the example shows it."""
    last: str | None = None
    """The last such series, or release of one, unless the newest still has it."""
    spared: tuple[str, ...] = ()
    """Series in between that do not show it."""
    fixed_in: str | None = None
    """The release that fixes it, where the changelog tells."""
    traits: tuple[Trait, ...] | None
    """A node is exposed if it has all of these. None where `atf doctor` can name the very line."""
    harm: Harm | None = None
    workaround: str
    symptom: Callable[[Case], bool] | None = None
    """Knows the violations that it causes. It excuses them only in a test that names the defect;
    a generated request is excused by `seen.csv` alone."""
    words: tuple[str, ...] = ()
    """What Slurm says, in a test that puts a refusal or a wait down to it."""
    by_default: Callable[[Case], bool] | None = None
    """Where a site's default makes any test's job the request that it was seen on: knows that
    request, and the very amount that is wrongly granted."""
    example: Example | str
    """Or the name of the test that shows it, if that takes an administrator and it is fixed."""

    @cached_property
    def seen_on(self) -> list[Version]:
        first, last = named(self.first), named(self.last) if self.last else NEWEST
        between = (each.latest for each in RELEASES if first <= each.latest < last)
        return [*(each for each in between if series(each) not in self.spared), last]

    @cached_property
    def gone_by(self) -> Version | None:
        """The release with the fix, or else the first that was seen without the defect."""
        later = (each.latest for each in RELEASES if each.latest > self.seen_on[-1])
        return Version.parse(self.fixed_in) if self.fixed_in else next(later, None)

    def affects(self, version: Version) -> bool:
        """Whether this release may have it."""
        is_too_old = self.seen_on[0] != OLDEST and version[:2] < self.seen_on[0][:2]
        is_gone = self.gone_by and version >= self.gone_by
        return not (is_too_old or is_gone or series(version) in self.spared)

    def was_seen_on(self, version: Version) -> bool:
        """Whether it affects this release, in a series where it was seen or that has its fix."""
        known = [*self.seen_on, *([Version.parse(self.fixed_in)] if self.fixed_in else [])]
        return self.affects(version) and version[:2] in (each[:2] for each in known)

    def shows_in(self, case: Case) -> bool:
        try:
            return bool(case.violation.holds and self.symptom and self.symptom(case))
        except Wrong:  # variables that make no sense are the symptom of none
            return False

    def is_expected_on(self, version: Version) -> bool:
        """Whether to warn of it unseen: not in a series whose latest release was without it."""
        is_unproven = self.last and not self.fixed_in and version[:2] > self.seen_on[-1][:2]
        return self.affects(version) and not is_unproven

    def is_certain_on(self, version: Version) -> bool:
        """Whether a sandbox of this release must show it. Defects come and go within a series."""
        is_between = self.seen_on[0] <= version <= self.seen_on[-1]
        is_of_series = version[:2] in (each[:2] for each in self.seen_on)
        return is_between and is_of_series and self.affects(version)

    def is_harmful(self, *, is_confined: bool) -> bool:
        """Whether it lets jobs get at each other's GPUs, on nodes that are exposed to it."""
        return self.harm is Harm.GIVEN_TWICE or (self.harm is Harm.SHOWN_ALL and not is_confined)

    @property
    def way_out(self) -> str:
        upgrade = f"Upgrade to {self.gone_by} or later." if self.gone_by else "No fix is known."
        confine = " ConstrainDevices=yes keeps it harmless." * (self.harm is Harm.SHOWN_ALL)
        return f"{upgrade} {self.workaround}{confine}"


def site(
    gres: str,
    *gres_conf: str,
    nodes: int = 1,
    cpus: int = 8,
    sockets: int = 1,
    threads: int = 1,
    **settings: str,
) -> Shape:
    """The cluster of an example."""
    node = NodeShape(nodes, gres, cpus, sockets, threads, gres_conf=gres_conf or None)
    return Shape((node,), {"SelectTypeParameters": "CR_Core", **settings})


def bound(each: int, nodes: int = 1, threads: int = 1, **settings: str) -> Shape:
    """Nodes with two sockets of four cores, and `each` GPUs on either."""
    files = [f"[{n * each}-{n * each + each - 1}]" if each > 1 else n for n in (0, 1)]
    return site(
        f"gpu:{2 * each}",
        f"Name=gpu File={{dev}}/gpu{files[0]} Cores=0-3",
        f"Name=gpu File={{dev}}/gpu{files[1]} Cores=4-7",
        nodes=nodes,
        cpus=8 * threads,
        sockets=2,
        threads=threads,
        **settings,
    )


TWO_TYPES = site(
    "gpu:a:2,gpu:b:2",
    *(
        f"Name=gpu Type={type_} File={{dev}}/gpu{index} Cores={'4-7' if index % 2 else '0-3'}"
        for index, type_ in enumerate("aabb")
    ),
    sockets=2,
)
"""A GPU of either type on each socket."""
