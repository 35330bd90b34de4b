"""The waits that Slurm's reason explains by itself, with the values that the job's record adds."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from atf.slurm.records import JobRecord
from atf.waits import limits
from atf.waits.cause import Cause, CauseKind
from atf.waits.reasons import NOT_PERMITTED

_HELD, _LIMIT, _OUT, _LATER = CauseKind.HELD, CauseKind.LIMIT, CauseKind.OUT, CauseKind.LATER
_RELEASE = "`scontrol release {JobId}` lets it start"
_BEYOND = "partition {Partition} allows"
# The first that matches counts. In braces are fields of the job's record, or of its partition's.
_STATED = {
    r"JobHeldUser": (_HELD, f"its owner holds it. {_RELEASE}"),
    r"JobHeldAdmin": (_HELD, "an administrator, or a submit filter, holds it"),
    r"JobHoldMaxRequeue|launch.failure.limit": (
        _HELD,
        f"it was requeued {{Restarts}} times, which is the most. {_RELEASE}",
    ),
    r"launch.failed": (_HELD, f"its launch failed, so Slurm requeued and held it. {_RELEASE}"),
    r"user.env.retrieval": (_HELD, f"Slurm could not load its owner's environment. {_RELEASE}"),
    r".*held|.*special.exit": (_HELD, f"it was requeued and held. {_RELEASE}"),
    r"DependencyNeverSatisfied": (_HELD, "it depends on {Dependency}, which can no longer happen"),
    r"Dependency": (_HELD, "it depends on {Dependency}"),
    r"BeginTime": (_HELD, "it is not to start before {EligibleTime}"),
    r"JobArrayTaskLimit": (_LIMIT, "its array may run only {ArrayTaskThrottle} tasks at once"),
    r"InvalidAccount": (_LIMIT, "its owner cannot use account {Account}, or no longer"),
    r"InvalidQOS": (_LIMIT, "its owner cannot use QOS {QOS} in account {Account}, or no longer"),
    r"Job's.QOS|QOSNotAllowed": (_LIMIT, "partition {Partition} does not admit QOS {QOS}"),
    r"Job's.account|AccountNotAllowed": (
        _LIMIT,
        "partition {Partition} does not admit account {Account}",
    ),
    NOT_PERMITTED: (_LIMIT, "partition {Partition} admits only the groups {AllowGroups}"),
    r"Partition(Down|Inactive)": (_OUT, "partition {Partition} is {State}, and starts no jobs"),
    r"PartitionTimeLimit": (_LIMIT, f"it asks for {{TimeLimit}}, and {_BEYOND} {{MaxTime}}"),
    r"PartitionNodeLimit": (
        _LIMIT,
        f"it asks for {{NumNodes}} nodes, and {_BEYOND} {{MinNodes}} to {{MaxNodes}} of its "
        "{TotalNodes}",
    ),
    r"MaxMemPerLimit": (_LIMIT, f"it asks for more memory than {_BEYOND}"),
    r"QOSUsageThreshold": (_LIMIT, "its fair share is below the UsageThreshold of QOS {QOS}"),
    rf"{limits.REASON.pattern}|Association|QOS\w+Limit": (
        _LIMIT,
        "a limit of account {Account} or QOS {QOS} holds it back",
    ),
    r"Licenses": (_LIMIT, "it waits for the licences {Licenses}"),
    r"MaxPoweredUpNodes": (_LIMIT, "waking its nodes would pass the site's max_powered_nodes"),
    r"Reservation.+(Deleted|Invalid|deleted|invalid|ended)|Reservation(Deleted|Invalid)": (
        _HELD,
        "its reservation is gone",
    ),
    r"BurstBuffer": (_LATER, "its burst buffer is not ready"),
    r"MpiPortsBusy": (_LATER, "other jobs hold the ports that MpiParams reserves"),
    r"NvidiaImexChannels": (_LATER, "other jobs hold all of the IMEX channels"),
    r"FedJobLock": (_LATER, "another cluster of the federation is trying to start it"),
    r"SchedDefer": (
        _LATER,
        "the site defers scheduling, so it waits for the scheduler's next pass",
    ),
    r"Prolog": (_LATER, "its Prolog is still running"),
    r"Cleaning": (_LATER, "it was requeued, and its nodes are still ending the last run"),
}
_IF_NO_NODE_TELLS = {
    r"PartitionConfig": "partition {Partition} has no nodes that could hold it",
    r"BadConstraints": "no set of nodes can meet its request, so Slurm holds it",
    r"Constraints": "the nodes that meet --constraint={Features} cannot be had now",
}


def cause(job: JobRecord, partition: Mapping[str, str]) -> Cause | None:
    for pattern, (kind, text) in _STATED.items():
        if re.match(pattern, job.reason):
            return Cause(kind, _filled(text, job, partition))
    return None


def unfit(job: JobRecord) -> Cause | None:
    """For a reason that says that the job does not fit, and not why."""
    text = _IF_NO_NODE_TELLS.get(job.reason)
    return Cause(CauseKind.UNFIT, _filled(text, job, {})) if text else None


def _filled(text: str, job: JobRecord, partition: Mapping[str, str]) -> str:
    return text.format_map(defaultdict(lambda: "(unknown)", {**partition, **job.fields}))
