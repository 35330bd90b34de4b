"""Each rule, on a history that keeps it and on one that breaks it."""

import pytest

from atf import Allocation, Node
from atf.cluster.request import Request
from atf.rules.history import Hold
from atf.rules.holds import violations
from atf.rules.view import View
from atf.slurm.records import NodeRecord

RECORD = NodeRecord({"NodeName": "n1", "Gres": "gpu:2,mps:200"})
NODE = Node(RECORD)
CONFINED = Node(RECORD, {"taskplugin": "task/cgroup", "constraindevices": "yes"})


def hold(
    gres, granted, sees, percent=None, *, job=None, when=(0, 9), node=NODE, shown=None, **more
):
    env = {"CUDA_VISIBLE_DEVICES": sees if shown is None else shown, "SLURM_STEP_GPUS": sees}
    if percent is not None:
        env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(percent)
    allocation = job.allocation if job else Allocation.parse(granted)
    views = [View(node, 0, env, in_step=True)]
    return Hold(str(id(env)), node, Request.of(gres=gres, **more), views, allocation, job, *when)


def gpu(index, **options):
    return hold("gpu:1", f"gpu:1(IDX:{index})", str(index), **options)


def mps(shares, index=0, **options):
    return hold(f"mps:{shares}", f"mps:{shares}(IDX:{index})", str(index), shares, **options)


def with_steps(job, *steps, **options):
    return [job, *(hold(gres, None, *seen, job=job, **options) for gres, *seen in steps)]


BOTH = ("gpu:2", "gpu:2(IDX:0-1)", "0,1")
SOUND = {
    "different GPUs": [gpu(0), gpu(1)],
    "one after the other": [gpu(0, when=(0, 1)), gpu(0, when=(1, 2))],
    "shares that just fit": [mps(60), mps(40), gpu(1)],
    "steps that just fit": with_steps(mps(100), ("mps:50", "0", 50), ("mps:50", "0", 50)),
    "overlapping steps": with_steps(gpu(0), ("gpu:1", "0"), ("gpu:1", "0"), overlap=True),
    "exclusive shares": [hold("shard:1", "shard:3(0/0,3/3)", "0,1", exclusive=True)],
    "renumbered": [gpu(1, node=CONFINED, shown="0")],
    "by UUID": [gpu(1, shown="MIG-8c2f")],
    "a whole GPU beside a MIG slice": [hold(*BOTH, shown="0,MIG-8c2f")],
    "the same, confined": [hold(*BOTH, shown="0,MIG-8c2f", node=CONFINED)],
}
BROKEN = [
    ("held whole twice", [gpu(0, when=(0, None)), gpu(0, when=(5, 6))]),
    ("held whole twice", with_steps(hold(*BOTH), ("gpu:1", "0"), ("gpu:1", "0"))),
    ("whole and shared", [mps(1), gpu(0, when=(1, 2))]),
    ("over capacity", [mps(60), mps(41)]),
    ("over capacity", with_steps(mps(50), ("mps:30", "0", 30), ("mps:30", "0", 30))),
    ("over capacity", [gpu(2)]),
    ("grant", [hold("gpu:1", *BOTH[1:])]),
    ("grant", [hold(None, "gpu:1(IDX:0)", "0")]),
    ("grant", [hold(None, *BOTH[1:], gpus=1)]),
    ("grant", [hold("gpu:a:1", "gpu:b:1(IDX:0)", "0")]),
    ("grant", [hold("mps:50", "mps:40(IDX:0)", "0", 40)]),
    ("step within job", with_steps(gpu(0), ("gpu:1", "1"))),
    ("variables", [hold("gpu:1", "gpu:1(IDX:0)", "1")]),
    ("variables", [hold("gpu:1", "gpu:1(IDX:0)", "0,0")]),
    ("variables", [hold("gpu:1", "gpu:1(IDX:0)", "")]),
    ("variables", [hold("gpu:1", "gpu:1(IDX:0)", "0", 100)]),
    ("variables", [hold("mps:50", "mps:50(IDX:0)", "0", 51)]),
    ("variables", [hold("mps:50", "mps:50(IDX:0)", "0", "050")]),
    ("variables", [hold("mps:50", "mps:50(IDX:0)", "0")]),
    ("variables", [gpu(1, shown="0")]),
    ("variables", [gpu(1, node=CONFINED)]),
    ("variables", [gpu(1, shown="GPU-1a,GPU-2b")]),
    ("variables", [hold(*BOTH, shown="2,MIG-8c2f")]),
    ("percentage over 100", [mps(150)]),
]


@pytest.mark.parametrize("holds", SOUND.values(), ids=SOUND)
def test_sound_history_breaks_no_rule(holds):
    assert violations(holds) == []


@pytest.mark.parametrize(("rule", "holds"), BROKEN)
def test_broken_history_names_the_rule(rule, holds):
    assert rule in {violation.rule for violation in violations(holds)}
