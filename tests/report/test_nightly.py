"""`atf nightly`, on real Slurm."""

import fcntl
import resource

import pytest
import tomli
from click.testing import CliRunner

from atf import NodeShape, Sandbox, Shape
from atf.cli import main
from atf.report import nights, stored
from tests import harness

DEFAULTS = {"SelectTypeParameters": "CR_Core_Memory", "DefMemPerCPU": "100"}
POLICY = '\n[[policy]]\nrequest = "--gres=gpu:1"\ngpus = 1\n'


def verdict_in(folder):
    lines = (folder / "atf.prom").read_text().splitlines()
    return [line for line in lines if line.startswith("atf_verdict") and line.endswith(" 1.0")]


def test_a_week_of_nights(tmp_path):
    folder = tmp_path / "nights"
    argv = [*harness.ATF, "nightly", "--atf-query-rate", "200", folder]
    with Sandbox(Shape((NodeShape(2, "gpu:2"),), DEFAULTS)) as site:

        def night(*options, after=None, **how):
            assert not after or site.slurm.run(["scontrol", "update", *after.split()]).ok
            return harness.finish(
                harness.start([*argv, *options], tmp_path, site.environment, **how)
            )

        status, output = night(after="node=n2 state=drain reason=fan")
        assert (status, "n2 takes no jobs, and is listed" in output) == (0, True), output
        text = (folder / "site.toml").read_text().replace("\nnames", "\nconfinement = false\nnames")
        (folder / "site.toml").write_text(text + POLICY)
        assert site.slurm.run(["salloc", "--no-shell", "-w", "n1", "--gres=gpu:1"]).ok

        status, output = night(after="partition=main DefMemPerCPU=200")
        assert status == 1, output
        assert "DefMemPerCPU of partition main was not set, and is now 200" in output
        assert "GPUs: 4 in all: 1 right, 1 busy, 2 out" in output

        assert night() == (0, "")
        assert verdict_in(folder) == ['atf_verdict{cluster="atf",verdict="failed"} 1.0']

        status, output = night("--accept", after="node=n2 state=resume")
        written = tomli.loads((folder / "site.toml").read_text())
        assert (status, written["out"], len(written["policy"])) == (0, {}, 1), output
        assert written["nodes"][0]["confinement"] is False
        assert verdict_in(folder) == ['atf_verdict{cluster="atf",verdict="passed"} 1.0']

        full = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # noqa: E731
        site.slurm.environment["PYTHONDONTWRITEBYTECODE"] = "1"  # or it would be cut short too
        status, output = night(preexec_fn=full)
        assert (status, "cannot write the report" in output) == (2, True), output
        assert not (folder / "atf.prom").exists()

    assert stored.load(folder / "last").verdict.value == "passed"


def invoke(*arguments):
    result = CliRunner().invoke(main, ["nightly", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--atf-max-age=", "--atf-max-age needs a value"),
        ("--atf-nodes= ", "--atf-nodes needs a value"),
        ("--atf-max-age=7", "a number and a unit"),
        ("--atf-report=elsewhere", "the reports are kept in FOLDER"),
        ("--atf-cluster=sandbox", "a cluster in service"),
    ],
)
def test_a_bad_option_is_refused_and_leaves_no_pass(tmp_path, option, said):
    (tmp_path / "atf.prom").write_text(
        '# HELP atf_faults x\n# TYPE atf_faults gauge\natf_faults{cluster="orion"} 0\n'
    )
    status, output = invoke(tmp_path, option)

    assert (status, said in output, (tmp_path / "site.toml").exists()) == (2, True, False)
    assert verdict_in(tmp_path) == ['atf_verdict{cluster="orion",verdict="incomplete"} 1.0']


@pytest.mark.parametrize("arguments", [[], [""], ["--atf-partition", "gpu"]])
def test_it_needs_a_folder(arguments):
    status, output = invoke(*arguments)
    assert (status, "Name a FOLDER" in output) == (2, True)


def test_it_does_not_overlap_itself(tmp_path):
    with (tmp_path / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        status, output = invoke(tmp_path)

    assert (status, "still at work" in output) == (2, True)
    assert [each.name for each in tmp_path.iterdir()] == [".lock"]


def test_pruning_spares_the_night_to_go_by_and_what_is_not_ours(tmp_path):
    made = [tmp_path / f"reports/2026-01-01-{number:06}" for number in range(nights.KEPT + 4)]
    for night in made:
        night.mkdir(parents=True)
        for name in ("report.json", nights.LOG_NAME):
            (night / name).touch()
    (made[1] / nights.LOG_NAME).unlink()
    (made[2] / "notes").touch()
    (folder := nights.Nights(tmp_path)).advance(made[0], is_whole=True)

    folder.prune()

    left = [sorted(file.name for file in night.glob("*")) for night in made[:6]]
    whole = [nights.LOG_NAME, "report.json"]
    assert left == [whole, ["report.json"], ["notes"], [], [], whole]


def test_a_lost_or_damaged_night_is_told(tmp_path, sample_file):
    folder = nights.Nights(tmp_path)
    folder.accepted_file.write_bytes(sample_file.read_bytes())
    assert "last is gone" in folder.readable()[1][0]

    (night := folder.new_folder()).joinpath("report.json").write_text("{")
    folder.advance(night, is_whole=True)
    earlier, (trouble,) = folder.readable()
    assert (earlier, "report.json is damaged" in trouble) == ([folder.accepted_file], True)
