"""`atf doctor` and `atf why` on a real controller of 1,000 and of 10,000 nodes: about a minute.

The nodes are cloud nodes with no slurmd, and a filter after scontrol shows them as up. The files
name them by one range, or else each on a line of its own.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from measure import Targets

from atf import NodeShape, Sandbox, Shape
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm

SETTINGS = {
    "SuspendProgram": "/bin/true",
    "ResumeProgram": "/bin/true",
    "SuspendTime": "86400",
    "SelectTypeParameters": "CR_Core_Memory",
    "DefMemPerCPU": "1000",
}
NODE = "Sockets=2 CoresPerSocket=16 RealMemory=500000 Gres=gpu:h200:8 State=CLOUD"
GPUS = "Name=gpu Type=h200 File=/dev/nvidia[0-7]"
AS_IF_UP = '#!/bin/sh\n{} "$@" | sed -E "s/\\+(CLOUD|POWERED_DOWN)//g"\n'


def grow(sandbox, nodes, line_each):
    names = hostlist.expand(nodes) if line_each else [nodes]
    with (sandbox.path / "slurm.conf").open("a") as conf:
        conf.writelines(f"NodeName={name} {NODE}\n" for name in names)
    sandbox.control.restart_controller()
    sandbox.control.wait_until_registered()
    # Only now, since the controller reads the whole file anew for each cloud node.
    with (sandbox.path / "gres.conf").open("a") as conf:
        conf.writelines(f"NodeName={name} {GPUS}\n" for name in names)


def seconds(work):
    begun = time.monotonic()
    work()
    return time.monotonic() - begun


def site_of(count, line_each=False):
    shape = Shape((NodeShape(1, "gpu:h200:8", cpus=8),), SETTINGS)
    with Sandbox(shape) as sandbox, tempfile.TemporaryDirectory() as folder:
        nodes, slurm, env = f"gpu[00000-{count - 1:05}]", sandbox.slurm, sandbox.environment
        grow(sandbox, nodes, line_each)
        keys = f"nodes={nodes} users=nobody start=now duration=60"
        slurm.query("scontrol", "create", "reservation=r", *keys.split())
        job = slurm.query("sbatch", "--parsable", "--gres=gpu:8", "-c16", "--wrap=true").strip()
        wrapper = Path(folder, "scontrol")
        wrapper.write_text(AS_IF_UP.format(shutil.which("scontrol", path=env["PATH"])))
        wrapper.chmod(0o700)
        env["PATH"] = f"{folder}:{env['PATH']}"

        def atf(*words, saying):
            argv = [sys.executable, "-m", "atf", *words]
            done = subprocess.run(argv, env=env, capture_output=True, text=True)
            assert (done.returncode, saying in done.stdout) == (0, True), done

        found = SimpleNamespace(
            reading=min(seconds(lambda: queries.nodes(Slurm(env))) for _ in range(3)),
            doctor=seconds(lambda: atf("doctor", saying="Healthy")),
            why=seconds(lambda: atf("why", job, saying="is in reservation r")),
        )
    print(f"{count} nodes:", *(f"{what} {took:.1f} s" for what, took in vars(found).items()))
    return found


def main():
    targets, few, many = Targets(), site_of(1_000), site_of(10_000)
    targets.at_most("atf why, 10,000 nodes over 1,000", many.why / few.why, 12, "x")
    targets.at_most("atf doctor, over reading 10,000 nodes", many.doctor / many.reading, 5, "x")
    each = site_of(10_000, line_each=True)
    targets.at_most("the same, with a line for each node", each.doctor / each.reading, 5, "x")
    return targets.missed


if __name__ == "__main__":
    sys.exit(bool(main()))
