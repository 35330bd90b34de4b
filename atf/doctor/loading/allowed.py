"""Which of a site's words a real daemon may see. These are allow-lists: they judge nothing.

A key that is not named here may hold a path, a host, a script or a plugin, now or in a later Slurm.
Its name is shown only to a daemon that stops before it acts, and its value to none.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from atf.conf import conffile
from atf.conf.conffile import Line
from atf.conf.slurmconf import SlurmConf
from atf.sandbox.twin_settings import fits

STAND_IN = "atf_stand_in"

PLUGINS = {
    "gres": ("gpu", "mps", "nic", "shard"),
    "mpi": ("none", "pmi2"),
    "preempt": ("none", "partition_prio", "qos"),
    "priority": ("basic", "multifactor"),
    "sched": ("backfill", "builtin"),
    "select": ("cons_res", "cons_tres", "linear"),
    "topology": ("block", "default", "flat", "none", "tree"),
}
"""Of these kinds, a copy can find no other plugin. It names none of any other kind."""
_PLUGIN_KEYS = {
    "preempttype": "preempt",
    "prioritytype": "priority",
    "schedulertype": "sched",
    "selecttype": "select",
    "topologyplugin": "topology",
}

_SIZES = "DefCpuPerGPU DefMemPerCPU DefMemPerGPU DefMemPerNode MaxMemPerCPU MaxMemPerNode"
_CLUSTER = f"""{_SIZES}
    AccountingStorageEnforce AccountingStorageTRES AccountingStoreFlags ClusterName CpuFreqDef
    CpuFreqGovernors DebugFlags EnforcePartLimits FirstJobId GresTypes HealthCheckNodeState Licenses
    LogTimeFormat MaxArraySize MaxJobCount MaxJobId MaxNodeCount MaxStepCount MaxTasksPerNode
    PreemptExemptTime PreemptMode PriorityCalcPeriod PriorityDecayHalfLife PriorityFlags
    PriorityMaxAge PriorityUsageResetPeriod PriorityWeightTRES PrivateData PrologFlags
    PropagatePrioProcess PropagateResourceLimits PropagateResourceLimitsExcept ReconfigFlags
    RequeueExit RequeueExitHold ReturnToService SchedulerTimeSlice SelectTypeParameters
    SlurmctldDebug SlurmdDebug SrunPortRange TaskPluginParam TreeWidth"""
_RECORDS = {
    "nodename": """NodeName Boards CoreSpecCount CoresPerSocket CPUs CPUSpecList CpuBind Feature
        Features Gres MemSpecLimit Procs RealMemory RestrictedCoresPerGPU Sockets SocketsPerBoard
        State ThreadsPerCore TmpDisk Weight""",
    "partitionname": f"""PartitionName {_SIZES} Alternate CpuBind Default DefaultTime Exclusive
        ExclusiveUser GraceTime Hidden LLN MaxCPUsPerNode MaxCPUsPerSocket MaxNodes MaxTime MinNodes
        Nodes OverSubscribe OverTimeLimit PreemptMode Priority PriorityJobFactor PriorityTier QOS
        SelectTypeParameters Shared State TRESBillingWeights""",
    "nodeset": "NodeSet Feature Nodes",
    "downnodes": "DownNodes State",
    "switchname": "SwitchName LinkSpeed Nodes Switches",
    "blockname": "BlockName Nodes",
    "blocksizes": "BlockSizes",
}
_KEYS = {kind: set(keys.lower().split()) for kind, keys in {"": _CLUSTER, **_RECORDS}.items()}
_NEED_A_DATABASE = (
    "accountingstorageenforce",
    "accountingstoragetres",
    "priorityflags",
    "qos",
)
_JUDGED_BY_NAME = ("accounting_storage/mysql", "job_container/tmpfs", "namespace/tmpfs")

_PLAIN = r"[\w.,:=+@/\[\]() -]+"
_NUMBER = r"[0-9.]+[kmgt]?|unlimited|infinite"
_YES_OR_NO = r"yes|no|true|false|up|down"
_LIST_OF_OPTIONS = r"\w+(parameters|params?|flags)"


def to_be_parsed(lines: Iterable[Line]) -> list[Line]:
    """Every key, with values that say no more than their type and the names of options."""
    return [
        Line(tuple((key, _neutral(line, key, value)) for key, value in line.pairs), line.place)
        for line in lines
    ]


def to_be_run(lines: Iterable[Line], conf: SlurmConf) -> list[Line]:
    """The allowed keys alone, and every node at this machine's loopback address."""
    kept = []
    for line in lines:
        values = ((key, _runnable(line, key, value, conf)) for key, value in line.pairs)
        pairs = tuple((key, value) for key, value in values if value)
        if pairs and pairs[0][0] == line.pairs[0][0]:
            kept.append(dataclasses.replace(line, pairs=(*pairs, *_addresses(line))))
    return kept


def needs_their_database(key: str, conf: SlurmConf) -> bool:
    """Whether only the daemon that parses gets to see this key's value."""
    return conf.has_database and key.lower() in _NEED_A_DATABASE


def _is_allowed(line: Line, key: str, value: str) -> bool:
    if kind := _PLUGIN_KEYS.get(key.lower()):
        return value in (f"{kind}/{name}" for name in PLUGINS[kind])
    if key.lower() in ("clustername", "grestypes"):  # these become parts of files' names
        return fits(r"[\w,.+-]+", value)
    return key.lower() in _KEYS.get(line.kind, _KEYS[""]) and fits(_PLAIN, value)


def _neutral(line: Line, key: str, value: str) -> str:
    if _is_allowed(line, key, value):
        return value
    if value in _JUDGED_BY_NAME:
        return value
    if fits(_YES_OR_NO, value):
        return "no"
    if fits(_NUMBER, value):
        return value if key.lower() == "fastschedule" else "1"  # there the value decides
    options = [word for word in value.split(",") if fits(r"[a-z_]+", word)]
    if options and fits(_LIST_OF_OPTIONS, key):
        return ",".join(options)
    return f"{STAND_IN}{line.place.line}"  # Slurm reads no further if two controllers are one


def _runnable(line: Line, key: str, value: str, conf: SlurmConf) -> str:
    """The value, less what holds only beside a plugin or a database that the copy lacks."""
    if not _is_allowed(line, key, value):
        return STAND_IN if key.lower() == "clustername" else ""
    preemption = conf.value("PreemptType")
    members, key = value.split(","), key.lower()
    if key == "preemptmode" and preemption and not _is_allowed(line, "PreemptType", preemption):
        members = []
    elif key == "taskpluginparam":
        members = [word for word in members if word.lower() != "oomkillstep"]
    elif needs_their_database(key, conf):
        members = []
    elif conf.has_database and key in ("priorityweighttres", "tresbillingweights"):
        tracked = [name.lower() for name in conf.members("AccountingStorageTRES")]
        tracked += [name.partition(":")[0] for name in tracked]
        tracked += ["gres/gpumem", "gres/gpuutil"] * ("gres/gpu" in tracked)
        members = [
            word for word in members if word.partition("=")[0].strip().lower() not in tracked
        ]
    return ",".join(members)


def _addresses(line: Line) -> Iterator[tuple[str, str]]:
    """Without NodeAddr, slurmctld would call each node by its name."""
    if line.kind == "nodename" and line.pairs[0][1].upper() != "DEFAULT":
        # As many as the site has, since Slurm may stop on too few.
        given = {key.lower(): value for key, value in line.pairs}
        names = conffile.names(given.get("nodeaddr") or given["nodename"], line.place)
        yield "NodeAddr", ",".join("127.0.0.1" for _ in names)
