"""A report as metrics, for node_exporter's textfile collector."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

from atf.errors import BadInput
from atf.report.model import Mark, Outcome, Report, Verdict, tally


def write(report: Report, file: Path) -> None:
    registry, site = CollectorRegistry(), report.site
    nodes = site.nodes if site else []

    def gauge(name: str, text: str, values: Mapping[Any, float]) -> None:
        name, *labels = name.split()
        metric = Gauge(f"atf_{name}", text, ["cluster", *labels], registry=registry)
        for key, value in values.items():
            metric.labels(site.cluster_name if site else "", *key).set(value)

    counts = tally(report.checks)
    gauge("run_timestamp_seconds", "When the run began.", {(): _seconds(report.started)})
    gauge("run_duration_seconds", "How long it took.", {(): report.seconds})
    verdicts = {(each.value,): each is report.verdict for each in Verdict}
    gauge("verdict verdict", "1 for the run's verdict.", verdicts)
    gauge("checks outcome", "Checks by outcome.", {(each.value,): counts[each] for each in Outcome})
    gauge("warnings", "Risks that fail nothing.", {(): len(report.warnings)})
    gauge(
        "gpus node mark",
        "A node's GPUs by what the run found.",
        {(n.name, m.value): sum(gpu.mark is m for gpu in n.gpus) for n in nodes for m in Mark},
    )
    gauge(
        "node_out node acknowledged",
        "1 if the node takes no jobs.",
        {(n.name, "yes" if n.acknowledged else "no"): bool(n.unusable) for n in nodes},
    )
    names = {node.name for node in nodes}
    gauge(
        "gpu_last_right_timestamp_seconds node gpu",
        "When the GPU was last right, or 0.",
        {(p.node, p.gpu): _seconds(p.last_right) for p in report.past if p.node in names},
    )
    try:
        write_to_textfile(str(file), registry)
    except OSError as error:
        raise BadInput(f"cannot write the metrics in {file}: {error.strerror}") from None


def _seconds(moment: str | None) -> float:
    return datetime.datetime.fromisoformat(moment).timestamp() if moment else 0
