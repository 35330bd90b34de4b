"""Defects in how jobs are placed on switches, blocks and rings."""

from __future__ import annotations

from dataclasses import replace

from atf.cluster.shape import Shape
from atf.defects.case import Case
from atf.defects.placement import GRANTED, is_least_loaded
from atf.defects.record import Defect, Example, site
from atf.rules.violation import Rule


def _with_topology(shape: Shape, plugin: str, *lines: str) -> Shape:
    settings = {**shape.settings, "TopologyPlugin": f"topology/{plugin}"}
    return replace(shape, settings=settings, files={"topology.conf": "\n".join([*lines, ""])})


def _is_under(case: Case, plugin: str) -> bool:
    return case.node.has_setting("TopologyPlugin", f"topology/{plugin}")


DEFECTS = (
    Defect(
        id="least-loaded-crosses-switches",
        description="Under CR_LLN and topology/tree, a job gets nodes that no switch joins.",
        proof="topology.conf(5): a job spans only nodes of one switch fabric. The manuals except "
        "TopoOptional and --spread-job, and not CR_LLN.",
        first="21.08",
        traits=None,
        workaround="A partition for each fabric avoids it.",
        symptom=lambda case: (
            "switch" in case.violation.answer and is_least_loaded(case) and _is_under(case, "tree")
        ),
        example=Example(
            _with_topology(
                site("gpu:1", nodes=2, SelectTypeParameters="CR_Core,CR_LLN"),
                "tree",
                "SwitchName=a Nodes=n1",
                "SwitchName=b Nodes=n2",
            ),
            f"salloc --no-shell -I -N2 --gres=gpu:1 {GRANTED}",
            right="refused",
            wrong="granted",
        ),
    ),
    Defect(
        id="dragonfly-doubles-named-switch",
        description="On a dragonfly, a job of several leaf switches gets a second node on the "
        "switch of its --nodelist, and leaves another switch out.",
        proof="The Topology Guide: such a job is spread over as many leaf switches as possible.",
        first="21.08",
        traits=None,
        workaround="Jobs can name all of their nodes, or none.",
        example=Example(
            _with_topology(
                site("gpu:1", nodes=6, TopologyParam="Dragonfly"),
                "tree",
                *(f"SwitchName=s{n} Nodes=n[{2 * n - 1}-{2 * n}]" for n in (1, 2, 3)),
                "SwitchName=top Switches=s[1-3]",
            ),
            "srun -I -N3 -w n1 --gres=gpu:1 printenv SLURM_TOPOLOGY_ADDR | cut -d. -f2 | sort -u"
            " | wc -l",
            right="3",
            wrong="2",
        ),
    ),
    Defect(
        id="ring-holds-one-segment",
        description="Under topology/ring, no two segments of a job lie on one ring, however idle.",
        proof="srun(1): --segment is the size of the pieces of an allocation. Neither it nor the "
        "Topology Guide wants a ring for each.",
        first="26.05",
        traits=None,
        workaround="Without --segment, the job gets one run of nodes.",
        symptom=lambda case: (
            (case.is_job_refused or case.breaks(Rule.PLAN))
            and case.asks("segment")
            and _is_under(case, "ring")
        ),
        example=Example(
            _with_topology(site("gpu:1", nodes=4), "ring", "RingName=a Nodes=n[1-4]"),
            f"salloc --no-shell -I -N4 --segment=2 --gres=gpu:1 {GRANTED}",
            right="granted",
            wrong="refused",
            needs="topology/ring",
        ),
    ),
    Defect(
        id="segments-refuse-gpus-per-task",
        description="Under topology/block, a job of --gpus-per-task in segments is refused.",
        proof="srun(1): --segment excludes no option for GPUs.",
        first="24.05",
        last="26.05.3",
        traits=None,
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: (
            case.is_job_refused and case.asks("segment") and bool(case.request.per_task)
        ),
        example=Example(
            _with_topology(
                site("gpu:2", nodes=2), "block", "BlockName=a Nodes=n[1-2]", "BlockSizes=2"
            ),
            f"salloc --no-shell -I -N2 -n2 --gpus-per-task=1 --segment=1 {GRANTED}",
            right="granted",
            wrong="refused",
            needs="--segment",
        ),
    ),
    Defect(
        id="segments-exceed-nodes",
        description="Under topology/block, a job of --gpus in segments gets a node more than its "
        "--nodes where a block is partly used, and no GPU on one of them.",
        proof="srun(1): a single number in --nodes is the most, and --gpus puts a GPU on each.",
        first="26.05.3",
        last="26.05.3",
        traits=None,
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: (
            case.asks("segment", "gpus")
            and len(case.violation.holds) > case.request.number("nodes") > 0
        ),
        example=Example(
            _with_topology(
                site("gpu:2", nodes=8),
                "block",
                "BlockName=a Nodes=n[1-4]",
                "BlockName=b Nodes=n[5-8]",
                "BlockSizes=4,8",
            ),
            """
            salloc --no-shell -I -w n[5-7] --gres=gpu:1
            salloc -Q -I -N4 --gpus=4 --segment=2 printenv SLURM_JOB_NUM_NODES |
                grep -qx 5 && echo five || echo not five
            """,
            right="not five",
            wrong="five",
            needs="--segment",
        ),
    ),
)
