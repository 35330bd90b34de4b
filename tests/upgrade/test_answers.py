"""Each of an upgrade's answers, from given facts."""

import pytest

from atf.doctor.finding import Diagnosis, Finding
from atf.slurm import releases
from atf.upgrade import changes, rehearsal, verdict
from atf.upgrade.verdict import Answer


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
    blind, sighted = (f"gets 2 GPUs, 2 CPUs, tasks that see {seen} GPUs" for seen in ("0,0", "1,1"))
    runs = {
        "srun --gpus-per-task=a100:1 --ntasks=2": (blind, sighted),
        "srun --gpus-per-task=a100:1 --ntasks=2 --nodes=1": (blind, sighted),
        "srun --gpus-per-task=1 --ntasks=2 --nodes=1": (sighted, sighted),
        "srun --gpus=4": ("gets 3+1 GPUs", "gets 2+2 GPUs"),
        "srun --gpus=3": ("is not granted", "is not granted"),
        "srun --gres=mps:5": ("gets 5 shares", "is not granted"),
    }
    answer = Answer("")
    changes.describe(answer, *({typed: it[side] for typed, it in runs.items()} for side in (0, 1)))
    assert answer.summary == "4 of 6 requests came out differently."
    assert answer.details == [
        "Requests with a type in --gpus-per-task show their tasks other GPUs: `srun "
        "--gpus-per-task=a100:1 --ntasks=2` gets tasks that see 1,1 GPUs, where today it gets "
        "tasks that see 0,0 GPUs (and 1 more).",
        "Some requests are spread differently over nodes: `srun --gpus=4` gets 2+2 GPUs, where "
        "today it gets 3+1 GPUs.",
        "Some requests no longer run: `srun --gres=mps:5` is not granted, where today it gets 5 "
        "shares.",
    ]
