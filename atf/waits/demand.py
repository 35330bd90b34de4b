"""What a waiting job needs of one node, by its record and the site's defaults."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from atf.cluster import limits
from atf.cluster.node import Node
from atf.slurm import hostlist
from atf.slurm.gres import SHARED, parse_gres, total
from atf.slurm.records import JobRecord


@dataclass(frozen=True)
class Demand:
    gpus: Mapping[str | None, int]
    """By type; None is any."""
    kind: str | None
    shares: int
    cpus: int
    memory: int

    @staticmethod
    def among(job: JobRecord, nodes: Sequence[Node]) -> list[Node]:
        """The nodes that the job's lists and constraint leave."""
        excluded = hostlist.expand(job.fields.get("ExcNodeList", ""))
        named = job.requested_nodes if len(job.requested_nodes) >= _least(job, "NumNodes") else []
        return [
            node
            for node in nodes
            if node.name not in excluded
            and (node.name in named or not named)
            and node.meets(job.fields.get("Features", ""))
        ]

    @staticmethod
    def nodes_of(job: JobRecord, nodes: Sequence[Node]) -> int:
        """The fewest that can hold it."""
        in_all = total(parse_gres(job.fields.get("TresPerJob", "")), "gpu")
        spread = -(-in_all // max([1, *(len(node.gpus) for node in nodes)]))
        most = job.fields.get("NumNodes", "").partition("-")[2]
        return max(_least(job, "NumNodes"), min(spread, int(most) if most.isdecimal() else spread))

    @classmethod
    def of(cls, job: JobRecord, node: Node, count: int) -> Demand:
        """`count` is the number of the job's nodes."""
        fields = job.fields
        tasks = -(-_least(job, "NumTasks") // count)
        asked: Counter[tuple[str, str | None]] = Counter()
        scales = {"Node": (1, 1), "Socket": (1, 1), "Task": (tasks, 1), "Job": (1, count)}
        for unit, (times, over) in scales.items():
            for item in parse_gres(fields.get(f"TresPer{unit}", "")):
                key = item.name, item.type
                asked[key] = max(asked[key], item.count * times // over)
        gpus = {type_: number for (name, type_), number in asked.items() if name == "gpu"}
        kind, shares = next(((k[0], n) for k, n in asked.items() if k[0] in SHARED), (None, 0))

        def for_gpus(key: str) -> int:
            return total(parse_gres(fields.get(key, "")), "gpu") * sum(gpus.values())

        cpus = max(_least(job, "MinCPUsNode"), _least(job, "NumCPUs") // count)
        if cpus == 1 or node.is_given_whole:
            cpus = limits.default_cpus(node, sum(gpus.values())).amount
        # 26.05 has a field for --exclusive. Before, that showed as not being oversubscribed.
        is_exclusive = fields.get("Exclusive", fields.get("OverSubscribe") == "NO") in (
            "NODE",
            True,
        )
        cpus = node.cpus if is_exclusive else max(cpus, for_gpus("CpusPerTres"))
        memory = (
            for_gpus("MemPerTres")
            or _megabytes(fields.get("MinMemoryCPU", "")) * cpus
            or _megabytes(fields.get("MinMemoryNode", ""))
            or limits.amount(node, "DefMemPerGPU") * sum(gpus.values())
            or node.memory
        )
        return cls(gpus, kind, shares, cpus, memory)

    def beyond(self, node: Node) -> str | None:
        """What the node would lack even if it were idle."""
        spans = node.has_setting("SelectTypeParameters", "MULTIPLE_SHARING_GRES_PJ")
        shares = (0, *node.shares) if node.sharing == self.kind else (0,)
        amounts = [
            (f"{type_ or ''} GPUs".strip(), sum(type_ in (None, g.type) for g in node.gpus), count)
            for type_, count in self.gpus.items()
        ]
        amounts += [
            (f"{self.kind} on one GPU", sum(shares) if spans else max(shares), self.shares),
            ("CPUs", node.cpus, self.cpus),
            ("MB of memory", node.memory, self.memory * node.tracks_memory),
        ]
        lacks = (f"has {has} {what}, and the job needs {n}" for what, has, n in amounts if has < n)
        return next(lacks, None)


def _least(job: JobRecord, key: str) -> int:
    number = job.fields.get(key, "").partition("-")[0]
    return int(number) if number.isdecimal() else 1


def _megabytes(size: str) -> int:
    match = re.fullmatch(r"([0-9.]+)([MGT]?)", size)
    return int(float(match[1]) * 1024 ** "MGT".index(match[2] or "M")) if match else 0
