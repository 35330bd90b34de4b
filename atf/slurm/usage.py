"""The limits that the controller enforces and how much of each is in use, and its licences."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from atf.slurm.commands import Slurm

_LIMIT = re.compile(r"\b((?:Grp|Max|Min)(?:TRES|Jobs|Wall)\w*)=(\S+)")
_VALUE = re.compile(r"(?:([^=,]+)=)?(\d+)(?:\(([\d.]+)\))?")
_HEADING = re.compile(r" {4}(Account|User) Limits| {6}([^\s(]+)(?:\(\d+\))?")


@dataclass(frozen=True)
class Owner:
    """A QOS or an association. With a QOS, `account` or `user` is the one that it counts for."""

    qos: str = ""
    account: str = ""
    user: str = ""
    partition: str = ""


@dataclass(frozen=True)
class Limit:
    owner: Owner
    name: str
    """As scontrol spells it, such as `MaxTRESPU`."""
    tres: str
    """Empty for a limit on jobs or on time."""
    value: int
    used: int


def of_job(
    slurm: Slurm, user_id: str, account: str, qos: Sequence[str], partition: str
) -> list[Limit]:
    """The limits on a user's jobs in these QOS, and then from their association up to the root.

    `user_id` is as in a job's record: `user1(1000)`.
    """
    user, _, number = user_id.removesuffix(")").partition("(")
    limits: list[Limit] = []
    for name in qos:
        for record in _records(slurm, "qos", f"qos={name}"):
            record = record.replace(f" {number}\n", f" {user}\n")  # 22.05 has only the number
            limits += (
                each
                for each in _of_qos(record)
                if each.owner.qos == name
                and each.owner.user in ("", user)
                and each.owner.account in ("", account)
            )
    accounts: list[str] = []
    while account and account not in accounts:
        accounts.append(account)
        records = {_owner(it): it for it in _records(slurm, "assoc", f"accounts={account}")}
        shared = Owner(account=account)
        own = (replace(shared, user=user, partition=each) for each in (partition, ""))
        users = [owner for owner in own if owner in records and len(accounts) == 1][:1]
        for owner in (*users, shared):
            limits += _limits(owner, records.get(owner, ""))
        account = _field(records.get(shared, ""), "ParentAccount")
    return limits


def accounts_below(slurm: Slurm, account: str) -> set[str]:
    """The account, and all of its descendants."""
    records = _records(slurm, "assoc")
    parents = [(_field(it, "Account"), _field(it, "ParentAccount")) for it in records]
    found = {account}
    while more := {child for child, parent in parents if parent in found} - found:
        found |= more
    return found


def licences(slurm: Slurm) -> dict[str, dict[str, int]]:
    """`Total`, `Used`, `Free` and `Reserved`, by the licence's name."""
    text = slurm.query("scontrol", "--oneliner", "show", "licenses", absent="No licenses")
    return {
        name: {key: int(number) for key, number in re.findall(r"(\w+)=(\d+)", rest)}
        for name, rest in re.findall(r"^LicenseName=(\S+)(.*)", text, re.MULTILINE)
    }


def _records(slurm: Slurm, kind: str, *filters: str) -> list[str]:
    text = slurm.query("scontrol", "show", "assoc_mgr", f"flags={kind}", *filters)
    return re.split(r"^(?=ClusterName=|QOS=)", text, flags=re.MULTILINE)[1:]


def _field(record: str, key: str) -> str:
    match = re.search(rf"\b{key}=([^\s(]*)", record)
    return match[1] if match else ""


def _owner(record: str) -> Owner:
    return Owner("", *(_field(record, key) for key in ("Account", "UserName", "Partition")))


def _of_qos(record: str) -> Iterator[Limit]:
    owner = whole = Owner(qos=_field(record, "QOS"))
    section = ""
    for line in record.splitlines():
        if not (heading := _HEADING.fullmatch(line.rstrip())):
            yield from _limits(owner, line)
        elif heading[1]:
            section = heading[1].lower()
        else:
            owner = replace(whole, **{section: heading[2]})


def _limits(owner: Owner, text: str) -> Iterator[Limit]:
    for name, values in _LIMIT.findall(text):
        for match in filter(None, map(_VALUE.fullmatch, values.split(","))):
            yield Limit(owner, name, match[1] or "", int(match[2]), int(float(match[3] or 0)))
