"""The example of a policy in docs/writing-tests.md holds on the site that it describes."""

import re

from atf import NodeShape, Sandbox, Shape
from tests import harness
from tests.harness import ATTACH, PYTEST, ROOT
from tests.sites.matrix import filtered, refusing


def test_documented_example_passes(tmp_path):
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/writing-tests.md").read_text(), re.S
    )
    (tmp_path / "test_it.py").write_text(next(each for each in examples if "preempted" in each))
    site = filtered(refusing("job.partition == 'urgent' and not job.wckey", "name a wckey"))
    shape = Shape(
        (NodeShape(1, "gpu:2"),),
        {**site["settings"], "PreemptType": "preempt/partition_prio", "PreemptMode": "REQUEUE"},
        partitions=(
            "PartitionName=main Nodes=ALL Default=YES",
            "PartitionName=urgent Nodes=ALL PriorityTier=9",
        ),
        files=site["files"],
    )

    with Sandbox(shape) as sandbox:
        barred = harness.run([*PYTEST, *ATTACH], tmp_path, sandbox.environment)
        argv = [*PYTEST, *ATTACH, "--atf-may-preempt"]
        status, output = harness.run(argv, tmp_path, sandbox.environment)

    assert (barred[0], "urgent preempts jobs of main" in barred[1]) == (1, True), barred[1]
    assert (status, "1 passed" in output) == (0, True), output
