"""testsuite/test_confinement.py must fail, and not skip, where gres.conf names no files."""

from atf import NodeShape, Sandbox, Shape
from tests import harness

CLAIM = (
    'case "$*" in *"show config") "$real" "$@"; '
    'echo "TaskPlugin = task/cgroup"; echo "ConstrainDevices = yes"; exit ;; esac'
)


def test_detected_gpus_that_are_not_confined_are_wrong(tmp_path):
    detected = "".join(f"a100|6|(null)|(null)|{{dev}}/gpu{index}\n" for index in range(2))
    nodes = NodeShape(count=1, gres="gpu:a100:2", gres_conf=[])
    with Sandbox(Shape((nodes,), files={"fake_gpus.conf": detected})) as site:
        env = harness.write_wrappers(tmp_path / "bin", {"scontrol": CLAIM}, site.environment)
        module = harness.ROOT / "testsuite/test_confinement.py"
        argv = [*harness.PYTEST, *harness.ATTACH, module, "-k", "batch_script or without_a_gpu"]
        status, output = harness.run(argv, tmp_path, env)

    assert (status, "2 failed" in output) == (1, True), output
    assert f"on n1 opens ['{site.path}/dev/gpu0', '{site.path}/dev/gpu1']" in output
