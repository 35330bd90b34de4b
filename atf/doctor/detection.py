"""Why a node that detects its GPUs has reported fewer than slurm.conf gives it."""

from __future__ import annotations

import re

from atf.rules.cards.names import names_a_slice
from atf.slurm.gres import total
from atf.slurm.records import NodeRecord

_COUNTS = re.compile(
    r"gres/gpu(?::\S+)? count (?:reported lower than configured|too low) \((\d+) <"
)
_AFTERWARDS = "Then restart slurmd and run `scontrol update NodeName=... State=RESUME`."


def shortfall(record: NodeRecord, method: str | None) -> tuple[str, str] | None:
    """The cause and the fix. `method` is the node's AutoDetect=, where its gres.conf is known."""
    gpus = [item for item in record.gres if item.name == "gpu"]
    profiles = [str(item.type) for item in gpus if names_a_slice(item.type)]
    counts = _COUNTS.search(record.fields.get("Reason", ""))
    if not (counts and (method or profiles)):
        return None
    found = f"{counts[1]} of the {total(gpus, 'gpu')} GPUs in slurm.conf"
    if profiles and method == "nvidia":
        return (
            f"AutoDetect=nvidia does not see MIG slices, and found {found}.",
            f"Set AutoDetect=nvml. {_AFTERWARDS}",
        )
    if profiles:
        return (
            f"slurmd found {found}. A MIG slice counts only if its name contains its type "
            f"({', '.join(profiles)}). Names change when a card is partitioned anew, and did in "
            "Slurm 23.02.6 (3g.39gb became 3g.40gb). A reboot removes all slices.",
            "Compare the profiles that `nvidia-smi -L` lists on the node with its Gres=, and "
            f"partition the cards again or correct the types. {_AFTERWARDS}",
        )
    if counts[1] == "0":
        return (
            f"AutoDetect={method} found no GPU that slurm.conf names. Either the driver was not "
            "loaded when slurmd started, slurmd lacks the vendor's library, or the type in Gres= "
            "is no part of the cards' name.",
            "Have the vendor's tool (nvidia-smi -L, rocm-smi) list the cards on the node, start "
            f"slurmd after the driver, and take the type from their name. {_AFTERWARDS}",
        )
    return (
        f"AutoDetect={method} found {found}: a card is gone, or is not of its type in Gres=.",
        "Have the vendor's tool (nvidia-smi -L, rocm-smi) list the cards on the node, and mend "
        f"the card or the type. {_AFTERWARDS}",
    )
