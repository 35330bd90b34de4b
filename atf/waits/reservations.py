"""Which reservations keep a job off a node."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

from atf.slurm import hostlist

Reservation = Mapping[str, str]
Reservations = Mapping[str, Reservation]


def keeping(
    node: str, reservations: Reservations, user: str = "", account: str = ""
) -> Iterator[tuple[str, Reservation]]:
    """Those on this node, running or still to come, that a job must name to get in.

    A magnetic one draws in the jobs of its own users and accounts, and keeps out all others.
    """
    for name, fields in reservations.items():
        is_drawn = has_flag(fields, "MAGNETIC") and _admits(fields, user, account)
        if has_node(fields, node) and not is_drawn:
            yield name, fields


def has_node(reservation: Reservation, node: str) -> bool:
    return node in _names(reservation.get("Nodes", "(null)"))


def has_flag(reservation: Reservation, *flags: str) -> bool:
    return not set(flags).isdisjoint(reservation.get("Flags", "").split(","))


@functools.lru_cache(maxsize=1024)
def _names(nodes: str) -> frozenset[str]:
    return frozenset(hostlist.expand(nodes.replace("(null)", "")))


def _admits(reservation: Reservation, user: str, account: str) -> bool:
    """A list that begins with `-` names those who are kept out."""
    for key, name in (("Users", user), ("Accounts", account)):
        listed = reservation.get(key, "(null)")
        is_named = name in (each.lstrip("-") for each in listed.split(","))
        if listed != "(null)" and is_named == listed.startswith("-"):
            return False
    return True
