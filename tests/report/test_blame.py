"""A GPU is marked wrong only on evidence about it."""

from types import SimpleNamespace

import pytest

from atf.report import causes
from atf.report.blame import marks_of
from atf.report.model import Check, Evidence, Finding, Mark, Outcome, Report
from atf.rules.history import History, Hold
from atf.slurm.gres import Allocation

SIGNS = {Mark.RIGHT: "+", Mark.WRONG: "x", Mark.IN_DOUBT: "?", None: "."}


def judged(found, *, defect=None, every_node=True, blamed=()):
    """Each word is a node: its GPUs' type, then what the check found of each."""
    history = History()
    history.observed.blamed.update(blamed)
    for number, (kind, *signs) in enumerate(found.split()):
        gpus = [SimpleNamespace(type=kind)] * len(signs)
        node = SimpleNamespace(name=f"n{number}", gpus=gpus, sharing=None)
        history.holds.append(Hold(str(number), node, None, [], Allocation(gpus=(0, 1))))
        for gpu, sign in enumerate(signs):
            if sign != ".":
                history.observed.is_right[node.name, gpu] = sign == "+"
    check = Check("it", "", Outcome.WRONG, defect=defect)
    marks, whose = marks_of(check, history, [], every_node=every_node)
    shown = ("".join(SIGNS[marks.get((h.node.name, gpu))] for gpu in (0, 1)) for h in history.holds)
    return " ".join(shown), whose.value


@pytest.mark.parametrize(
    ("found", "marks", "whose"),
    [
        ("a+x a++", "+x ++", "node"),
        ("a+x", "+x", "node"),
        ("a+x b+x", "+x +x", "node"),
        ("a+x a+x", "+? +?", "cluster"),
        ("ax. a.x", "?. .?", "cluster"),
        ("axx a+x", "x? +?", "node"),
        ("a.. a..", ".. ..", "unknown"),
    ],
)
def test_a_fault_that_like_nodes_share_is_the_clusters(found, marks, whose):
    assert judged(found) == (marks, whose)


def test_a_failure_on_whichever_node_blames_none():
    assert judged("a..", every_node=False) == ("??", "unknown")


def test_a_complaint_about_a_whole_node_leaves_none_of_its_gpus_right():
    assert judged("a.. a++", blamed=["n0"]) == ("?? ++", "unknown")


def test_a_known_defect_is_slurms():
    assert judged("a..", defect="it", every_node=False) == ("..", "slurm")


@pytest.mark.parametrize(
    ("evidence", "about", "advice"),
    [
        ({"cure": "Its own."}, ["n2"], "Its own."),
        ({"was_refused": True}, ["n2"], "The doctor's."),
        ({"was_refused": True}, ["n1", "n2"], "Slurm did not run a job"),
    ],
)
def test_the_advice_is_the_cure_of_the_best_known_cause(evidence, about, advice):
    found = Evidence(nodes=["n1", "n2"], blamed=["n2"], **evidence)
    check = Check("testsuite/test_every_node.py::test_it", "", Outcome.WRONG, evidence=found)
    finding = Finding("it", "error", "", "The doctor's.", None, about, None)

    assert causes.advice(check, Report("", "", findings=[finding])).startswith(advice)
