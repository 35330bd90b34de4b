"""`atf explore`: its options, what it prints and its exit status."""

import pytest
from click.testing import CliRunner

from atf.cli import main
from atf.errors import CouldNotCheck
from atf.explore import driver, generate
from atf.explore.generate import Round
from atf.explore.layout import Generated
from atf.explore.moves import Move
from atf.explore.operations import Verb

WHOLE_GPU, HALF_OF_THE_LARGER = Move(Verb.ALLOCATE, 0, 4, 0, 0), Move(Verb.ALLOCATE, 0, 0, 6, 0)


@pytest.fixture
def explore(tmp_path, monkeypatch):
    """Runs the command on one given move, instead of generated ones for some seconds."""
    monkeypatch.chdir(tmp_path)

    def explore(*arguments, move=WHOLE_GPU):
        def rounds(seed, version, gres, fixed, against):
            return [Round(fixed or Generated(gres), [[move]])]

        monkeypatch.setattr(generate, "rounds", rounds)
        return CliRunner().invoke(main, ["explore", "--seconds=3600", *arguments])

    return explore


def test_nothing_found_is_0_and_writes_nothing(explore, tmp_path):
    result = explore("--seed=5", "--gres", "gpu:a:2, mps:200")

    assert result.exit_code == 0, result.output
    assert "with --seed 5" in result.output
    assert "1 scenario, 2 operations" in result.output
    assert list(tmp_path.iterdir()) == []


def test_finding_in_a_twin_is_1_and_is_written_out(explore, tmp_path):
    (tmp_path / "slurm.conf").write_text(
        "ClusterName=site\nSlurmctldHost=head\nGresTypes=gpu,mps\nSelectType=select/cons_tres\n"
        "NodeName=g[1-8] CPUs=8 RealMemory=1000 Gres=gpu:2,mps:400\n"
        "PartitionName=gpu Nodes=ALL Default=YES\n"
    )
    (tmp_path / "gres.conf").write_text(
        "Name=gpu File=/dev/nvidia[0-1]\n"
        "Name=mps File=/dev/nvidia0 Count=100\nName=mps File=/dev/nvidia1 Count=300\n"
    )

    result = explore("--like", ".", move=HALF_OF_THE_LARGER)

    assert result.exit_code == 1, result.output
    assert "share-exceeds-gpu (like a known defect)" in result.output
    written = {path.name for path in (tmp_path / "atf-findings/share-exceeds-gpu").iterdir()}
    assert written == {"repeat.sh", "slurm.conf", "gres.conf", "timeline.txt"}


@pytest.mark.parametrize("error", [CouldNotCheck("the node is gone"), KeyError("a slip")])
def test_search_that_could_not_run_is_2(explore, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(driver.Driver, "perform", fail)
    result = explore("--gres=gpu:1")

    assert (result.exit_code, error.args[0] in result.output) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--gres="], "has no GPU"),
        (["--gres=mps:100"], "need GPUs"),
        (["--gres=gpu:1,mps:2,shard:2"], "not both"),
        (["--gres=gpu:a:b:2"], "cannot read"),
        (["--gres=gpu:1", "--like=."], "drop --gres"),
        (["--like=."], "slurm.conf"),
        (["--seconds=0"], "--seconds"),
        (["--out=/dev/null/findings"], "--out"),
    ],
)
def test_bad_input_is_2_and_names_the_cause(explore, arguments, words):
    result = explore(*arguments)
    assert (result.exit_code, words in result.output) == (2, True), result.output
