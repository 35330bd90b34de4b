"""A report as metrics, for node_exporter's textfile collector."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from atf.cluster.kind import ClusterKind
from atf.errors import BadInput
from atf.report import files
from atf.report.model import Mark, Outcome, Report, Verdict, tally

_SIGN = b"# HELP atf_"
_AT_ONCE = 2000
"""So many samples are held in memory."""

_Samples = Iterable[tuple[tuple[object, ...], float]]


def require_writable(file: Path) -> None:
    if not os.access(file.parent, os.W_OK):
        raise BadInput(f"--atf-metrics: cannot write in {file.parent}")
    with contextlib.suppress(OSError):  # one that cannot be read is not ours either
        if not files.is_foreign(file, _SIGN):
            return
    raise BadInput(f"--atf-metrics: {file} is not atf's. Move it, or name another file")


def write(report: Report, file: Path) -> None:
    """If that fails, the file is removed: an earlier verdict must not pass for this one."""
    require_writable(file)
    labels = {"cluster": report.site.cluster_name if report.site else "", **report.scope}
    if not report.site and report.kind in (ClusterKind.ATTACHED, None):
        labels = _usual_labels(file, report.scope)
    try:
        # node_exporter runs as another user, whatever our umask.
        files.replace(file, _render(report, labels), mode=0o644)
    except OSError as error:
        with contextlib.suppress(OSError):
            file.unlink()
        raise BadInput(f"cannot write the metrics in {file}: {error.strerror}") from None


def _gauges(report: Report) -> Iterator[tuple[str, str, _Samples]]:
    """Each has its name with its own labels, its help, and its samples."""
    nodes, counts = report.site.nodes if report.site else [], tally(report.checks)
    yield "run_timestamp_seconds", "When the run began.", [((), _seconds(report.started))]
    yield "run_duration_seconds", "How long it took.", [((), report.seconds)]
    verdicts = (((each.value,), each is report.verdict) for each in Verdict)
    yield "verdict verdict", "1 for the run's verdict.", verdicts
    yield "checks outcome", "Checks by outcome.", (((it.value,), counts[it]) for it in Outcome)
    yield "faults", "Faults of the cluster beside the checks.", [((), len(report.faults))]
    yield "warnings", "Risks that fail nothing.", [((), len(report.warnings))]
    yield (
        "gpus node mark",
        "A node's GPUs by what the run found.",
        (((n.name, m.value), sum(gpu.mark is m for gpu in n.gpus)) for n in nodes for m in Mark),
    )
    yield (
        "node_out node acknowledged",
        "1 if the node takes no jobs.",
        (((n.name, "yes" if n.acknowledged else "no"), bool(n.unusable)) for n in nodes),
    )
    names = {node.name for node in nodes}
    yield (
        "gpu_last_right_timestamp_seconds node gpu",
        "When the GPU was last right, or 0.",
        (((p.node, p.gpu), _seconds(p.last_right)) for p in report.past if p.node in names),
    )


def _render(report: Report, common: dict[str, str]) -> Iterator[bytes]:
    for words, text, samples in _gauges(report):
        name, *labels = words.split()
        rest, lines_of_help = iter(samples), 0
        while batch := list(itertools.islice(rest, _AT_ONCE)):
            family = GaugeMetricFamily(f"atf_{name}", text, labels=[*common, *labels])
            for key, value in batch:
                family.add_metric([*common.values(), *map(str, key)], value)
            registry: Any = SimpleNamespace(collect=[family].copy)
            yield generate_latest(registry).split(b"\n", lines_of_help)[-1]
            lines_of_help = 2  # a family's HELP and TYPE may stand only once


def _usual_labels(file: Path, scope: dict[str, str]) -> dict[str, str]:
    """For a run that never reached the controller. Other labels would make other series."""
    with contextlib.suppress(OSError, ValueError, StopIteration, LookupError):
        with file.open(encoding="utf-8") as stream:
            head = "".join(itertools.islice(stream, 3))
        labels = next(iter(text_string_to_metric_families(head))).samples[0].labels
        if labels["cluster"]:
            return dict(labels)
    from atf.conf.siteconf import locate
    from atf.conf.slurmconf import SlurmConf

    with contextlib.suppress(BadInput):
        if conf := locate(os.environ, {}):
            return {"cluster": SlurmConf.read(conf).value("ClusterName").lower(), **scope}
    return {"cluster": "", **scope}


def _seconds(moment: str | None) -> float:
    return datetime.datetime.fromisoformat(moment).timestamp() if moment else 0
