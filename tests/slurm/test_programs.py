"""Finding the programs of a sandbox. The README's test command covers fetching them."""

import pytest

from atf import CouldNotCheck
from atf.sandbox import fetch, programs

COMMANDS = "munged slurmctld slurmd slurmstepd salloc sbatch scancel scontrol sinfo squeue srun"


@pytest.mark.parametrize(
    ("present", "words"),
    [(COMMANDS.replace(" squeue", ""), "lacks squeue"), (COMMANDS, "lacks Slurm's MUNGE plugin")],
)
def test_incomplete_prefix_is_named(tmp_path, monkeypatch, present, words):
    (tmp_path / "bin").mkdir()
    for name in present.split():
        (tmp_path / "bin" / name).symlink_to("/bin/true")
    monkeypatch.setenv("ATF_SLURM_PREFIX", str(tmp_path))

    with pytest.raises(CouldNotCheck, match=words):
        programs.find()


def test_machine_without_apt_is_told_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    with pytest.raises(CouldNotCheck, match="Install Slurm and MUNGE"):
        fetch.fetch()
