"""Whether a GRES type, which is any word that a site likes, names another model than a card's."""

from __future__ import annotations

import re

_MODEL = re.compile(
    r"(?<![a-z])(?:g?[hb][1-38]00|a[18]00|[pv]100|h20|a(?:2|10|16|30|40)|l(?:4|20|40)|t4|p40?"
    r"|k[248]0|m[146]0)(?!\d)"
    r"|(?<!\d)(?:[2-6][05]00|[1-5]0[5-9]0)(?!\d)"  # RTX A6000, RTX 4090
)
# What makes another card of the same number. A type may leave it out, as Slurm's matching allows.
_VARIANT = re.compile(
    r"(?<![a-z])(?:l40s|v100s|a10g|t4g)(?![a-z])|(?<![a-z])a[2-6][05]00(?!\d)"
    r"|[2-6][05]00ada|[1-5]0[5-9]0(?:ti|super)"
)
_PROFILE = re.compile(r"(?:(\d+)c\.)?(\d+)g\.(\d+)gb")
_MEMORY = re.compile(r"(?<![\d.])\d+gb")
_GPUS_OF = {"gh200": ("h100", "h200"), "gb200": ("b200",), "gb300": ("b300",)}


def names_a_slice(gres_type: str | None) -> bool:
    return bool(_PROFILE.search((gres_type or "").lower()))


def is_superchip(card_name: str) -> bool:
    """Whether the card and its host have their memory in common."""
    return bool(_GPUS_OF.keys() & set(_MODEL.findall(_plain(card_name))))


def contradicts(gres_type: str, card_name: str) -> bool:
    """Whether a type such as `a100_80gb` names another model than the card's name does."""
    said, real = _plain(gres_type), _plain(card_name)
    claimed, models = set(_MODEL.findall(said)), set(_MODEL.findall(real))
    models.update(*(_GPUS_OF.get(model, ()) for model in list(models)))
    if _differ(claimed, models):
        return True
    if models and not set(_VARIANT.findall(said)) <= set(_VARIANT.findall(real)):
        return True
    profile, its_profile = _PROFILE.search(said), _PROFILE.search(real)
    if profile:
        return not (its_profile and _is_same_profile(profile, its_profile))
    # The name of a superchip counts its host's memory, and that of a slice its parent's.
    if its_profile or is_superchip(card_name):
        return False
    return _differ(set(_MEMORY.findall(said)), set(_MEMORY.findall(real)))


def _plain(text: str) -> str:
    words = re.sub("nvidia|tesla|quadro|geforce|rtx|gtx", " ", text.lower())
    return re.sub(r"(?<=\d)[ _-](?=ada|ti|super)", "", words)


def _differ(claimed: set[str], real: set[str]) -> bool:
    return bool(claimed and real and not claimed & real)


def _is_same_profile(claimed: re.Match[str], real: re.Match[str]) -> bool:
    """Before 23.02.6 Slurm named a slice by its usable memory: 3g.39gb for NVIDIA's 3g.40gb."""
    missing = int(real[3]) - int(claimed[3])
    has_parts = claimed[2] == real[2] and claimed[1] in (None, real[1] or real[2])
    return has_parts and 0 <= missing <= max(1, int(real[3]) // 8)
