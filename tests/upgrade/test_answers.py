"""Each of an upgrade's answers, from given facts."""

import pytest

from atf.conf.siteconf import SiteConf
from atf.doctor import diagnose
from atf.doctor.finding import Diagnosis, Finding
from atf.errors import BadInput
from atf.scripts.footprint import Footprint
from atf.scripts.trial import Fate
from atf.slurm import releases
from atf.slurm.releases import NEWEST
from atf.upgrade import changes, jobs, rehearsal, users, verdict
from atf.upgrade.verdict import Answer
from tests.doctor.conftest import edited  # noqa: F401


@pytest.mark.parametrize(
    ("old", "new", "is_against", "words"),
    [
        ("22.05", "23.11", False, "Yes."),
        ("22.05", "24.05", True, "Go through 23.11,"),
        ("22.05", "24.11", True, "Go through 23.11,"),
        ("23.02", "24.11", False, "Yes."),
        ("23.02", "25.05", True, "Go through 24.11,"),
        ("24.11", "26.05", False, "Yes."),
        ("21.08", "26.05", True, "Go through 23.02, then 24.11,"),
        ("24.11.1", "24.11.5", False, "Yes."),
        ("24.11", "23.11", True, "no state of a later release"),
        ("20.11", "22.05", False, "Yes."),
        ("20.11", "23.02", True, "Go through 22.05,"),
        ("19.05", "23.02", True, "Go through 20.11, then 22.05,"),
        ("25.05", "26.11", False, "Yes."),
        ("24.11", "26.11", True, "Go through 26.05,"),
        ("26.05", "30.05", False, "Unknown."),
    ],
)
def test_a_hop(old, new, is_against, words):
    answer = rehearsal.of_hop(releases.named(old), releases.named(new))
    assert (answer.is_against, words in answer.summary) == (is_against, True), answer.summary


STOPS = Finding("syntax", "error", "", "", stops_node=True)
REFUSES = Finding("default-too-large", "error", "", "")
DEFUNCT = Finding("defunct", "warning", "", "")


@pytest.mark.parametrize(
    ("before", "after", "unread", "status", "shown"),
    [
        ([], [], (), 0, []),
        ([], [STOPS], (), 1, [STOPS]),
        ([STOPS], [STOPS], (), 1, [STOPS]),
        ([], [REFUSES], (), 1, [REFUSES]),
        ([REFUSES], [REFUSES], (), 0, []),
        ([DEFUNCT], [DEFUNCT], (), 0, [DEFUNCT]),
        ([], [], ("no daemons",), 2, []),
    ],
)
def test_what_counts_against_the_files(before, after, unread, status, shown):
    then, now = (Diagnosis("", None, tuple(it), unread=unread) for it in (before, after))
    answer = rehearsal.of_files(then, now)
    assert (verdict.exit_code([answer]), answer.findings) == (status, shown)


def test_changes_are_one_sentence_for_each_cause():
    def works(gpus=(2,), seen=(), shares=()):
        steps = (seen,) * bool(seen)
        return Footprint(
            Fate.WORKS, gpus, shares, gpus_per_rank=steps, cpus_per_rank=((1,),)[: len(steps)]
        )

    blind, sighted, refused = works(seen=(0, 0)), works(seen=(1, 1)), Footprint(Fate.REFUSED)
    runs = {
        "srun --gpus-per-task=a100:1 --ntasks=2": (blind, sighted),
        "srun --gpus-per-task=a100:1 --ntasks=2 --nodes=1": (blind, sighted),
        "srun --gpus-per-task=1 --ntasks=2 --nodes=1": (sighted, sighted),
        "srun --gpus=4": (works((3, 1)), works((2, 2))),
        "srun --gpus=3": (refused, refused),
        "srun --gres=mps:5": (works((), shares=(5,)), refused),
    }
    answer = Answer("")
    changes.describe(answer, *({typed: it[side] for typed, it in runs.items()} for side in (0, 1)))
    assert answer.summary == "4 of 6 requests came out differently."
    assert answer.details == [
        "Some requests no longer run: `srun --gres=mps:5` is refused, where today it works.",
        "Requests with a type in --gpus-per-task show their tasks other GPUs: `srun "
        "--gpus-per-task=a100:1 --ntasks=2` gets tasks that see 1,1 GPUs, where today it gets "
        "tasks that see 0,0 GPUs (and 1 more).",
        "Some requests are spread differently over nodes: `srun --gpus=4` gets 2+2 GPUs, where "
        "today it gets 3+1 GPUs.",
    ]


def test_accounting_and_spank_plugins_make_a_go_conditional(edited):  # noqa: F811
    plain = list(rehearsal.duties(SiteConf.read(edited("plugstack.conf: # none")), NEWEST))
    database = "slurm.conf: AccountingStorageType=accounting_storage/slurmdbd"
    folder = edited(database, "plugstack.conf: required pyxis.so")
    first, second = rehearsal.duties(SiteConf.read(folder), NEWEST)
    assert (plain, "slurmdbd" in first, "rebuilt for 26.05" in second) == ([], True, True)


@pytest.mark.parametrize(
    ("edits", "is_exposed"), [([], False), (["slurm.conf: MaxMemPerCPU=900"], True)]
)
def test_defects_that_the_new_release_brings_to_this_site_are_named(edited, edits, is_exposed):  # noqa: F811
    sides = (diagnose.of_files(edited(*edits), releases.named(it)) for it in ("23.11", "24.11"))
    news = " ".join(users.of_defects(*sides))
    assert ("memory-limit-drops-gpus-per-task" in news) == is_exposed
    assert "ntasks-per-gpu-step-fatal" not in news  # 23.11 has it already


def test_sacct_lines_and_scripts_become_distinct_shapes(tmp_path):
    (tmp_path / "a.sh").write_text("#!/bin/sh\n#SBATCH -G1 -J one\nsrun -n $SLURM_NTASKS ./x\n")
    (tmp_path / "b.sh").write_text("#!/bin/sh\n#SBATCH --gpus 1\nsrun -n$SLURM_NTASKS ./y 2\n")
    (tmp_path / "list").write_text(
        "JobID|SubmitLine\n1|sbatch a.sh\n1.batch|\n2_[1-9]|/usr/bin/sbatch -o x%j b.sh\n"
        "3|sbatch --gpus-per-node=1 gone.sh\n3.0|srun --gres=gpu:1 python it's.py\n"
        "4|srun -G2 --pty bash\n4.0|srun -G2 --pty bash\n"
        "5|sbatch --wrap python x.py --epochs 3 --mem=4G\n6|sbatch --partition=g+\n"
    )
    found = jobs.read([tmp_path / "list"])
    shapes = [(like[0].request, like[0].body, len(like)) for like in found.shapes.values()]
    assert [(request, count) for request, _, count in shapes] == [
        ({"gpus": "1"}, 2),
        ({"gpus-per-node": "1"}, 1),
        ({"gpus": "2"}, 1),
        ({"mem": "4G"}, 1),
    ]
    assert shapes[1][1].startswith("srun --gres=gpu:1 python")
    assert (found.without_script, len(found.unread)) == (1, 1)


def test_no_line_of_a_job_is_passed_over_in_silence(tmp_path):
    (path := tmp_path / "list").write_text("1|srun -G1 x\n2|user1|srun -G2 x\n# srun -G3\n")
    found = jobs.read([path])
    assert (len(found.shapes), [each.partition(": ")[0] for each in found.unread]) == (
        1,
        [f"{path}:2"],
    )

    path.write_text("SubmitLine|JobID\nsrun -G1 x|1.0\n")
    with pytest.raises(BadInput, match="JobID,SubmitLine"):
        jobs.read([path])
