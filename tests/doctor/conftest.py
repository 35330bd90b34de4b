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
        (tmp_path / "slurm.conf").write_text(
            f"ClusterName=c\nGresTypes={types}\n{select}\nNodeName=g[1-2] {layout} {node}\n{more}\n"
        )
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
