import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from atf.cli import main


@pytest.fixture
def site(tmp_path):
    """A copy of the sample site, which is healthy."""
    return shutil.copytree(Path(__file__).parent / "samples/site", tmp_path / "site")


@pytest.fixture
def write(tmp_path):
    """Writes a small site. Its node line is line 4 of slurm.conf."""

    def write(node, gres, types="gpu,mps", select="SelectType=select/cons_tres", more=""):
        layout = "" if "CPUs" in node else "Sockets=2 CoresPerSocket=4 ThreadsPerCore=2"
        layout += " RealMemory=1000"
        (tmp_path / "slurm.conf").write_text(
            f"ClusterName=c\nGresTypes={types}\n{select}\nNodeName=g[1-2] {layout} {node}\n{more}\n"
            "SlurmctldHost=head.invalid\nTaskPlugin=task/cgroup\nDefMemPerCPU=1\n"
            + "PartitionName=all Nodes=ALL\n"
            * ("PartitionName" not in more)
        )
        (tmp_path / "cgroup.conf").write_text("ConstrainDevices=yes\n")
        if gres is not None:
            (tmp_path / "gres.conf").write_text(gres + "\n")
        return tmp_path

    return write


@pytest.fixture
def doctor():
    def doctor(*arguments, environment=None):
        argv = ["doctor", *map(str, arguments)]
        return CliRunner().invoke(main, argv, env=environment, catch_exceptions=False)

    return doctor


SOUND = {
    "slurm.conf": """\
ClusterName=birch
SlurmctldHost=head.invalid
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
GresTypes=gpu
NodeName=b[1-3] Sockets=2 CoresPerSocket=3 ThreadsPerCore=2 RealMemory=24000 Gres=gpu:3
PartitionName=main Nodes=b[1-3] Default=YES
""",
    "gres.conf": "Name=gpu File=/dev/nvidia[0-2]\n",
    "cgroup.conf": "ConstrainDevices=yes\n",
}


@pytest.fixture
def edited(tmp_path):
    """A whole, sound site after edits: `old -> new`, or `file: a line to add`."""

    def edited(*edits):
        texts = dict(SOUND)
        for edit in edits:
            old, arrow, new = edit.partition(" -> ")
            if arrow:
                (name,) = (name for name, text in texts.items() if old in text)
                texts[name] = texts[name].replace(old, new)
            else:
                name, _, line = edit.partition(": ")
                texts[name] = f"{texts.get(name, '')}{line}\n"
        for name, text in texts.items():
            if text.strip():
                (tmp_path / "edited" / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / "edited" / name).write_text(text)
        return tmp_path / "edited"

    return edited


def listed(diagnosis):
    """As in `error syntax slurm.conf:3`, without Slurm's known defects."""
    return [
        f"{f.severity} {f.id}" + (f" {f.place.path.name}:{f.place.line}" if f.place else "")
        for f in diagnosis.findings
        if not f.id.startswith("defect:")
    ]
