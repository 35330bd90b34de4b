"""Defects in released Slurm, as data. docs/known-defects.md shows how to see each."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from atf.errors import BadInput, Wrong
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
    LINKS = "Links= in gres.conf"
    LINKS_WITHOUT_CORES = "Links= but no Cores= in gres.conf"
    CR_SOCKET = "CR_Socket or CR_Socket_Memory"


@dataclass(frozen=True)
class Defect:
    id: str
    description: str
    seen_on: tuple[str, ...]
    """The releases on which it was reproduced. In their series a sandbox must show it."""
    traits: tuple[Trait, ...] | None
    """A node is exposed if it has all of these. None where `atf doctor` has a check of its own."""
    workaround: str
    fixed_in: str | None = None
    """The release that fixes it, if known."""
    gone_by: str | None = None
    """Where that is not known: the first release that was seen not to have it."""
    since: str | None = None
    """The first release that may have it, if an older one was seen not to."""

    def affects(self, version: Version) -> bool:
        end = self.fixed_in or self.gone_by
        too_old = self.since and version < Version.parse(self.since)
        return not too_old and not (end and version >= Version.parse(end))

    def is_certain_on(self, version: Version) -> bool:
        series = {Version.parse(release)[:2] for release in self.seen_on}
        return self.affects(version) and version[:2] in series

    @property
    def way_out(self) -> str:
        release = self.fixed_in or self.gone_by
        upgrade = f"Upgrade to {release} or later." if release else "No fix is known."
        return f"{upgrade} {self.workaround}"


class KnownDefect(Wrong):
    """A test saw the very symptom of a known defect, on a version that has it."""

    def __init__(self, defect: Defect) -> None:
        super().__init__(
            f"known Slurm defect {defect.id}: {defect.description} {defect.way_out} "
            f"To live with it, give --atf-accept-defect={defect.id}."
        )
        self.defect = defect


def find(defect_id: str) -> Defect:
    if defect_id not in DEFECTS:
        raise BadInput(f"no known defect has the id {defect_id!r}; they are {', '.join(DEFECTS)}")
    return DEFECTS[defect_id]


_ALL = ("22.05.8", "24.11.5", "26.05.5")
_DEFECTS = (
    Defect(
        "shared-gpu-granted-whole",
        "An untyped GPU that MPS or shard jobs are using is also granted whole to another job.",
        seen_on=("22.05.8",),
        fixed_in="23.11.5",
        traits=(Trait.UNTYPED, Trait.SHARED),
        workaround="Keeping shared and whole use on separate nodes avoids it.",
    ),
    Defect(
        "step-gpus-ignored",
        "In a job of --gpus-per-node, a step that asks for fewer with --gpus gets all of them.",
        seen_on=("22.05.8",),
        fixed_in="24.11.0",
        traits=(Trait.SEVERAL_GPUS,),
        workaround="Steps can ask with --gpus-per-node instead.",
    ),
    Defect(
        "step-gres-none-refused",
        "In a job of --gpus-per-node, a step with --gres=none is refused.",
        seen_on=("22.05.8",),
        fixed_in="23.02.5",
        traits=(Trait.GPUS,),
        workaround="Jobs can ask with --gres instead.",
    ),
    Defect(
        "step-loses-gpu-of-other-socket",
        "Under CR_Socket, a step does not get all of its job's GPUs if they have different Cores=.",
        seen_on=("24.11.5",),
        since="23.02.0",
        fixed_in="26.05.3",
        traits=(Trait.CR_SOCKET, Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Jobs can ask for CPUs on every socket that their GPUs belong to.",
    ),
    Defect(
        "enforce-binding-wrong-socket",
        "With --cpus-per-gpu and enforce-binding, a job gets CPUs away from its GPUs' socket.",
        seen_on=("22.05.8", "24.11.5"),
        fixed_in="25.11.0",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Jobs can ask with --cpus-per-task instead.",
    ),
    Defect(
        "enforce-binding-takes-whole-socket",
        "With enforce-binding and no CPU count, a job is given every CPU of its GPU's socket.",
        seen_on=("24.11.5", "26.05.5"),
        since="23.02.0",
        traits=(Trait.CORES,),
        workaround="Jobs can give --ntasks and --cpus-per-task.",
    ),
    Defect(
        "cpus-per-gpu-refuses-several-types",
        "A job of several GPU types never runs with --cpus-per-gpu, or under DefCpuPerGPU.",
        seen_on=("24.11.5", "26.05.5"),
        since="23.02.0",
        traits=(Trait.SEVERAL_TYPES,),
        workaround="Jobs can ask with --cpus-per-task instead.",
    ),
    Defect(
        "share-exceeds-gpu",
        "Where untyped GPUs have different share counts, a request lands on one that is too small.",
        seen_on=_ALL,
        traits=(Trait.UNTYPED, Trait.UNEVEN_SHARES),
        workaround="Giving the GPUs a Type avoids it.",
    ),
    Defect(
        "share-on-gpu-without-shares",
        "Shares are granted on an untyped GPU that gres.conf gives none, with a percentage of 0.",
        seen_on=_ALL,
        traits=None,
        workaround="Giving the shared GPUs a Type of their own avoids it.",
    ),
    Defect(
        "typed-share-step-refused",
        "In a job of typed shares, as in --gres=shard:a100:2, a step that inherits is refused.",
        seen_on=_ALL,
        traits=(Trait.TYPED, Trait.SHARED),
        workaround="Steps can ask for their shares without the type.",
    ),
    Defect(
        "first-sharer-frees-gpu",
        "Once one of the jobs that share a typed GPU ends, the GPU is granted whole to another.",
        seen_on=("22.05.8",),
        gone_by="24.11.5",
        traits=(Trait.TYPED, Trait.SHARED),
        workaround="Keeping shared and whole use on separate nodes avoids it.",
    ),
    Defect(
        "share-of-gpu-held-whole",
        "When no CPU is free among its Cores=, a GPU that a job holds whole is also shared.",
        seen_on=("22.05.8",),
        gone_by="24.11.5",
        traits=(Trait.SHARED, Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Keeping shared and whole use on separate nodes avoids it.",
    ),
    Defect(
        "restart-forgets-shared-gpu",
        "After a restart of the controller, or from 24.11 a reconfigure, shares in use on GPUs "
        "with neither Type nor Cores= count as free.",
        seen_on=_ALL,
        traits=(Trait.UNTYPED, Trait.SHARED),
        workaround="Giving the GPUs a Type or Cores= avoids it.",
    ),
    Defect(
        "share-of-larger-gpu-refused",
        "Where untyped GPUs have different share counts, more than their average never starts.",
        seen_on=_ALL,
        traits=(Trait.UNTYPED, Trait.UNEVEN_SHARES),
        workaround="Giving the GPUs a Type avoids it.",
    ),
    Defect(
        "exclusive-share-never-starts",
        "On a node of several GPUs, an exclusive job that asks for MPS or shards never starts.",
        seen_on=_ALL,
        traits=(Trait.SHARED, Trait.SEVERAL_GPUS),
        workaround="Exclusive jobs can ask for whole GPUs.",
    ),
    Defect(
        "split-share-over-100-percent",
        "With MULTIPLE_SHARING_GRES_PJ, an MPS job on several GPUs gets a percentage over 100.",
        seen_on=("24.11.5", "26.05.5"),
        since="23.11.0",
        traits=None,
        workaround="Jobs can ask for no more than one GPU has.",
    ),
    Defect(
        "one-node-job-short-of-gpus",
        "A job of one node that asks with --gpus for more untyped GPUs than a node has starts "
        "with fewer.",
        seen_on=("26.05.5",),
        since="25.05.0",
        traits=(Trait.UNTYPED,),
        workaround="Jobs can ask with --gres instead.",
    ),
    Defect(
        "overlap-step-loses-remote-gpu",
        "A step of --overlap lacks those of its job's GPUs on whose socket the job has no CPU.",
        seen_on=("22.05.8", "24.11.5"),
        gone_by="26.05.5",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Jobs can ask for CPUs on every socket that their GPUs belong to.",
    ),
    Defect(
        "overlap-step-loses-remote-type",
        "A step of --overlap lacks its job's GPUs of another type, where the job has no CPU on "
        "their socket.",
        seen_on=_ALL,
        traits=(Trait.CORES, Trait.SEVERAL_TYPES),
        workaround="Jobs can ask for CPUs on every socket that their GPUs belong to.",
    ),
    Defect(
        "overlap-step-refused-under-cores",
        "Where GPUs have Cores=, a step of --overlap on several nodes that asks with --gpus for "
        "all of its job's GPUs is refused.",
        seen_on=_ALL,
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Such steps can ask with --gres instead.",
    ),
    Defect(
        "overlap-step-short-of-gpus",
        "A step of --overlap and --gpus on several nodes gets one GPU of the first, however many "
        "it needs.",
        seen_on=_ALL,
        traits=(Trait.SEVERAL_GPUS,),
        workaround="Such steps can ask with --gres instead.",
    ),
    Defect(
        "overlap-step-gpus-refused",
        "A step of --overlap on several nodes is refused if its --gpus are fewer than its job has "
        "on one node.",
        seen_on=("22.05.8", "24.11.5"),
        gone_by="26.05.5",
        traits=(Trait.SEVERAL_GPUS,),
        workaround="Such steps can ask with --gres instead.",
    ),
    Defect(
        "gpu-bind-none-hides-devices",
        "With --gpu-bind=none, the tasks of a step of several see no GPU at all.",
        seen_on=("22.05.8",),
        gone_by="24.11.5",
        traits=(Trait.GPUS,),
        workaround="Jobs can leave --gpu-bind out, and ask with --gres or --gpus-per-node.",
    ),
    Defect(
        "typed-gpus-per-task-hides-devices",
        "With a type in --gpus-per-task, the tasks of a step of several see no GPU at all.",
        seen_on=("22.05.8",),
        gone_by="24.11.5",
        traits=(Trait.TYPED, Trait.SEVERAL_GPUS),
        workaround="Jobs can add --gpu-bind=per_task:N.",
    ),
    Defect(
        "single-task-binding-ignored",
        "--gpu-bind is ignored in a step of one task, which the manual no longer says.",
        seen_on=("24.11.5",),
        since="23.11.0",
        gone_by="26.05.5",
        traits=(Trait.SEVERAL_GPUS,),
        workaround="Such a step can ask for just the GPUs that it is to see.",
    ),
    Defect(
        "links-ignored-without-cores",
        "Links= does not affect which GPUs a job gets unless their lines also have Cores=.",
        seen_on=_ALL,
        traits=(Trait.LINKS_WITHOUT_CORES,),
        workaround="Adding Cores= to the lines avoids it.",
    ),
    Defect(
        "links-ignored-per-node",
        "Links= does not affect which GPUs a job gets if it asks per node, as with --gres.",
        seen_on=("24.11.5", "26.05.5"),
        since="23.02.0",
        traits=(Trait.LINKS, Trait.CORES),
        workaround="Jobs can ask with --gpus instead.",
    ),
    Defect(
        "flags-hide-device-variables",
        "A gpu line whose Flags= names no *_env flag gives jobs no CUDA_VISIBLE_DEVICES.",
        seen_on=("24.11.5",),
        since="23.02.0",
        gone_by="26.05.5",
        traits=None,
        workaround="Adding nvidia_gpu_env to the flags avoids it.",
    ),
    Defect(
        "mps-and-shard-hide-devices",
        "With both mps and shard in GresTypes, jobs of the first get no CUDA_VISIBLE_DEVICES, and "
        "MPS jobs get a percentage of 0 if mps is second.",
        seen_on=_ALL,
        traits=None,
        workaround="Listing only one of them avoids it.",
    ),
)
DEFECTS = {defect.id: defect for defect in _DEFECTS}
