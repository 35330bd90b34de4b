"""Which limit of a QOS or an association holds a job back, and which licence it lacks.

Slurm's reason is no sure guide: the scheduler often overwrites a limit's with `Priority`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from atf.cluster.limits import minutes
from atf.slurm.accounts import amounts
from atf.slurm.records import JobRecord
from atf.slurm.usage import Limit
from atf.waits.cause import Cause, CauseKind, named, user_of

REASON = re.compile(r"(Assoc|QOS)(Grp|Max|Min)|Max\w+Per(Account|User)|AccountingPolicy")
_SUFFIXES = {"PU": "PerUser", "PA": "PerAccount", "PJ": "PerJob", "PN": "PerNode"}
_TRES_IN_REASON = {
    "cpu": "cpu", "mem": "mem", "node": "node", "billing": "billing", "gres": "gres",
    "license": "license", "jobs": "", "wall": "",
}  # fmt: skip


def reached(job: JobRecord, limits: Sequence[Limit], *, is_safe: bool) -> list[Limit]:
    """`is_safe` is AccountingStorageEnforce=safe, under which a job must be able to finish."""
    if found := [it for it in _in_force(limits) if _is_reached(job, it, is_safe)]:
        return found
    if not REASON.match(job.reason):
        return []
    # A flag of its QOS changes which limit wins, or the job would get more than it asked for.
    tres = next((v for k, v in _TRES_IN_REASON.items() if k in job.reason.lower()), None)
    alike = [
        limit
        for limit in limits
        if bool(limit.owner.qos) != job.reason.startswith("Assoc")
        and limit.tres.partition("/")[0] == tres
        and limit.name.startswith("Grp") == ("Grp" in job.reason)
        and "Accrue" not in limit.name
    ]
    return [limit for limit in alike if _is_reached(job, limit, is_safe)] or alike


def never_met(job: JobRecord, limits: Sequence[Limit]) -> list[Limit]:
    """Those that would hold the job back even if no other job ran."""
    idle = [it if _is_a_budget(it) else replace(it, used=0) for it in _in_force(limits)]
    return [limit for limit in idle if _is_reached(job, limit, is_safe=False)]


def cause(
    job: JobRecord,
    limit: Limit,
    running: Sequence[JobRecord] = (),
    accounts: Collection[str] = (),
    partition_qos: Mapping[str, str] | None = None,
) -> Cause:
    """`accounts` are those below the limit's own, and `partition_qos` is by partition."""
    owner, need = limit.owner, _takes(job, limit)
    suffix = _SUFFIXES.get(limit.name[-2:])
    name = limit.name[:-2] + suffix if suffix else limit.name
    unit = " minutes" * ("Wall" in name or "Mins" in name) or " MB" * (limit.tres == "mem")
    value = f"{limit.tres}={limit.value}" if limit.tres else str(limit.value)
    if owner.qos:
        whose = f"QOS {owner.qos}"
        whose += (
            f", for {'user' if owner.user else 'account'} {owner.user or owner.account}"
            * bool(owner.user or owner.account)
        )
    else:
        whose = f"user {owner.user} in " * bool(owner.user) + f"account {owner.account}"
    text = f"{name} {value}{unit} of {whose}: "
    if limit.name.endswith(("PJ", "PN")):
        text += f"the job asks for {need}, so waiting will not help"
        return Cause(CauseKind.LIMIT, text)
    text += f"{limit.used} {'spent' if _is_a_budget(limit) else 'in use'}, and the job needs {need}"
    text += ", so waiting will not help" * (need > limit.value)

    def counts(other: JobRecord) -> bool:
        fields = other.fields
        qos = fields.get("QOS"), (partition_qos or {}).get(fields.get("Partition", ""))
        return (
            owner.qos in ("", *qos)
            and owner.user in ("", user_of(other))
            and owner.partition in ("", fields.get("Partition"))
            and (not owner.account or fields.get("Account") in (owner.account, *accounts))
        )

    users = sorted(filter(counts, running), key=lambda other: -_takes(other, limit))
    holders = (
        f"{named(other)} " + (f"holds {limit.tres}={_tres(other, limit)}" if limit.tres else "runs")
        for other in users
        if _takes(other, limit)
    )
    return Cause(CauseKind.LIMIT, text, holders=tuple(holders))


def of_licences(
    job: JobRecord, licences: Mapping[str, Mapping[str, int]], running: Sequence[JobRecord]
) -> Iterator[Cause]:
    asked = _licences(job)
    is_outside = "Reservation" not in job.fields
    free = {
        name: counts["Free"] - counts.get("Reserved", 0) * is_outside * (job.reason == "Licenses")
        for name, counts in licences.items()
    }
    short = [name for name, count in asked.items() if free.get(name, count) < count]
    if "|" in job.fields.get("Licenses", "") and len(short) < len(asked):
        return  # any one of them will do
    for name in short:
        reserved = licences[name].get("Reserved")
        text = f"licence {name}: {max(0, free[name])} of {licences[name]['Total']} are free"
        text += f" ({reserved} are reserved)" * bool(reserved)
        holders = (
            f"{named(other)} holds {_licences(other)[name]}"
            for other in running
            if name in _licences(other)
        )
        yield Cause(CauseKind.LIMIT, f"{text}, and the job needs {asked[name]}", (), (*holders,))


def _licences(job: JobRecord) -> dict[str, int]:
    listed = job.fields.get("Licenses", "").replace("(null)", "")
    pairs = re.findall(r"([^,;|:=*]+)(?:[:=*](\d+))?", listed)
    return {name: int(count or 1) for name, count in pairs}


def _in_force(limits: Sequence[Limit]) -> Iterator[Limit]:
    """The first to set a limit wins, but a group's limit holds at every level of accounts."""
    first: dict[tuple[str, str], Limit] = {}
    for limit in limits:
        winner = first.setdefault((limit.name.replace("JobsPU", "Jobs"), limit.tres), limit)
        is_shared = limit.name.startswith("Grp") and not winner.owner.qos
        is_for_users = limit.owner.qos or limit.owner.user or limit.name.startswith("Grp")
        if (winner is limit or is_shared) and is_for_users and "Accrue" not in limit.name:
            yield limit


def _is_a_budget(limit: Limit) -> bool:
    return limit.name in ("GrpTRESMins", "GrpWall")


def _is_reached(job: JobRecord, limit: Limit, is_safe: bool) -> bool:
    need = _takes(job, limit)
    if limit.name.startswith("Min"):
        return need < limit.value
    if _is_a_budget(limit) and not is_safe:
        return need > 0 and limit.used >= limit.value
    return need > 0 and limit.used + need > limit.value


def _takes(job: JobRecord, limit: Limit) -> int:
    time = minutes(job.fields.get("TimeLimit", "")) or 0
    if not limit.tres:
        return time if "Wall" in limit.name else 1
    if limit.name.endswith("PN"):
        return -(-_tres(job, limit) // max(1, _tres(job, replace(limit, tres="node"))))
    return _tres(job, limit) * (time if "Mins" in limit.name else 1)


def _tres(job: JobRecord, limit: Limit) -> int:
    listed = (job.fields.get(key, "") for key in ("AllocTRES", "ReqTRES", "TRES"))
    return amounts(next((it for it in listed if "=" in it), "")).get(limit.tres.lower(), 0)
