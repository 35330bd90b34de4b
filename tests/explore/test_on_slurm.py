"""The search on real Slurm. Runs are bounded by rounds and not by time, so load is no matter."""

import itertools
import os
import re
import signal
import subprocess
from dataclasses import replace

import psutil
import pytest

from atf.cluster.polling import happens
from atf.cluster.shape import NodeShape, Shape
from atf.conf.topology import Fabric
from atf.errors import CouldNotCheck
from atf.explore import bugreport, driver, generate, standalone
from atf.explore.combinations import operation
from atf.explore.driver import driving
from atf.explore.findings import Finding, play, work_out
from atf.explore.generate import Round
from atf.explore.layout import Generated
from atf.explore.moves import Move
from atf.explore.operations import Verb, Way
from atf.explore.search import Search
from atf.explore.stage import Rejected
from atf.rules.violation import Rule, Violation
from atf.sandbox import programs

NO_LIMIT = 3600
QUICK = (Verb.ALLOCATE, Verb.CANCEL, Verb.START_STEP, Verb.END_STEP)
ONE_GPU = Round(Generated("gpu:1"), [[Move(Verb.ALLOCATE, 0, 0, 0, 0)]])


def repeat(folder):
    # An enclosing cluster's variables must neither lead it there nor change its requests.
    hostile = {"SLURM_CONF": "/nonexistent", "SALLOC_PARTITION": "none", "REPEATS": str(folder)}
    env = programs.provide().environment({**os.environ, **hostile})
    argv = ["sh", folder / "repeat.sh"]
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=110)


def started_by(folder):
    processes = psutil.process_iter(["name", "environ"])
    return [
        each for each in processes if (each.info["environ"] or {}).get("REPEATS") == str(folder)
    ]


def test_seeded_run_finds_nothing_but_known_defects():
    rounds = [
        Round(layout, [[move for move in moves if move.verb in QUICK] for moves in sequences[:2]])
        for layout, sequences in itertools.islice(generate.rounds(1, programs.provide().version), 3)
    ]

    tally = Search().run(rounds, NO_LIMIT, workers=2)

    assert (tally.troubles, tally.layouts, tally.scenarios) == ([], 3, 6)
    assert {Verb.ALLOCATE, Verb.CANCEL, Verb.START_STEP} <= set(tally.operations)
    unexplained = [each for each in tally.findings.values() if each.label != "like a known defect"]
    assert list(map(bugreport.timeline, unexplained)) == []


def test_violation_is_shrunk_confirmed_and_repeated_by_its_script(operations, tmp_path):
    layout = Generated("gpu:2,mps:400", nodes=2, split=(100, 300), flag="all_sharing")
    noisy = operations(
        "allocate A gres=gpu:1 nodelist=n2; allocate B gres=mps:75 nodelist=n1; cancel A;"
        "allocate C gres=mps:75 nodelist=n1"
    )
    with driving(layout.shape()) as first:
        sighting = Finding.of(first, layout, play(first, noisy), is_confirmed=False)

    finding = work_out(sighting, [], lambda: True)

    assert (finding.symptom.name, finding.label) == ("share-exceeds-gpu", "like a known defect")
    assert finding.layout == Generated("gpu:2,mps:400", split=(100, 300))
    assert str(finding.timeline[0].operation) == "allocate A --gres=mps:150"
    folder = bugreport.write(finding, tmp_path / "it's here")
    assert "a percentage of 150" in (folder / "timeline.txt").read_text()
    assert bugreport.write(finding, folder.parent).name == "share-exceeds-gpu-2"

    result = repeat(folder)
    assert (result.returncode, "PERCENTAGE=150" in result.stdout) == (1, True), result

    # With a type the defect is gone, and the script must notice.
    for name, old, new in [("slurm", "=gpu:2", "=gpu:a:2"), ("gres", "=gpu ", "=gpu Type=a ")]:
        path = folder / f"{name}.conf"
        path.write_text(path.read_text().replace(old, new))
    result = repeat(folder)
    assert (result.returncode, "PERCENTAGE=50" in result.stdout) == (0, True), result


def test_every_kind_of_operation_is_performed_and_scripted(operations, tmp_path):
    scenario = operations(
        "submit A gres=mps:100 cpus-per-task=2; start_step A.1 gres=mps:60 exact;"
        "start_step A.2 gres=mps:60 exact; end_step A.1; start_step A.3 gres=mps:60 exact;"
        "allocate B gres=gpu:2; requeue A; allocate C gres=gpu:1; restart; suspend C; resume C;"
        "cancel C; cancel_all; run D gpus=2 ntasks=2; race E gres=gpu:1;"
        "update F gres=gpu:2; reconfigure"
    )
    with driving(Generated("gpu:a:2,mps:200").shape()) as slurm:
        events = play(slurm, scenario)
        files = standalone.configuration(slurm.sandbox)

    assert [event.operation for event in events] == scenario
    assert not events[-1].violations
    assert [event.operation.name for event in events if event.refusal] == ["A.2", "B"]
    assert (len(events[-3].jobs), events[-2].allocations[0].gpus) == (2, (0, 1))
    assert "PERCENTAGE=60" in events[4].told[0]

    files["repeat.sh"] = standalone.script("", events, files)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = repeat(tmp_path)
    assert result.returncode == 1, result
    assert happens(lambda: not started_by(tmp_path), 20), started_by(tmp_path)


def test_jobs_that_contend_are_performed_and_scripted(operations, tmp_path):
    scenario = operations(
        "submit A gres=gpu:1 nodelist=n1; allocate B gres=gpu:1 nodelist=n2;"
        "preempt C gres=gpu:1 nodelist=n1; reserve D gres=gpu:1 nodelist=n1; mend - nodelist=n1;"
        "queue E gres=gpu:1 nodes=2"
    )
    with driving(Generated("gpu:1", nodes=2, preempt="REQUEUE").shape()) as slurm:
        events = play(slurm, scenario)
        files = standalone.configuration(slurm.sandbox)
        log = (slurm.sandbox.path / "log/slurmctld.log").read_text()

    assert [event.operation for event in events] == scenario
    assert not events[-1].violations
    assert [(event.jobs, sorted(event.given)) for event in events[2:]] == [
        (["A"], ["B", "C"]),
        ([], ["D2"]),
        ([], []),
        (["B"], ["E1"]),
    ]
    assert "count reported lower" in log

    files["repeat.sh"] = standalone.script("", events, files)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = repeat(tmp_path)
    assert result.returncode == 1, result
    assert happens(lambda: not started_by(tmp_path), 20), started_by(tmp_path)


def test_topology_shrinking_and_ways_of_asking_are_scripted(operations, tmp_path):
    first, shrink, second = operations("allocate A gres=gpu:1 nodes=2; shrink A; submit B gpus=1")
    scenario = [replace(first, way=Way.VARIABLE), shrink, replace(second, way=Way.DIRECTIVE)]
    scenario += operations("forecast C gres=gpu:1")
    fabric = Fabric("tree", {"one": ("n1",), "two": ("n2", "n3")})
    with driving(Generated("gpu:1", nodes=3, fabric=fabric).shape()) as slurm:
        events = play(slurm, scenario)
        files = standalone.configuration(slurm.sandbox)

    assert not events[-1].violations
    assert events[1].kept == ["n2"]
    assert re.fullmatch("n[13] in 0 minutes", events[3].given["C"])
    files["repeat.sh"] = standalone.script("", events, files)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = repeat(tmp_path)
    assert result.returncode == 1, result


def test_daemons_complaint_is_a_violation(operations):
    with driving(Generated("gpu:1").shape()) as slurm:
        with (slurm.sandbox.path / "log/n1.log").open("a") as log:
            log.write("[2026-01-01T00:00:00] error: job 7: count underflow\n")
        first, second = map(slurm.perform, operations("allocate A gres=gpu:1; cancel A"))

    assert [(each.rule, each.answer) for each in first.violations] == [
        ("complaint", "job N: count underflow")
    ]
    assert not second.violations


def test_refusal_of_what_fits_is_a_violation(operations):
    with driving(Generated("gpu:1").shape()) as slurm:
        slurm.sandbox.slurm.run(["salloc", "--no-shell", "--gres=gpu:1"])  # as if it had leaked
        (event,) = play(slurm, operations("allocate A gres=gpu:1"))

    assert [violation.rule for violation in event.violations] == ["refused"]


def test_violation_that_does_not_repeat_is_unconfirmed(monkeypatch, tmp_path):
    once = [[Violation(Rule.GRANT, "seen once", ())]]
    monkeypatch.setattr("atf.judge._violations", lambda history: once.pop() if once else [])

    (finding,) = Search().run([ONE_GPU], NO_LIMIT).findings.values()

    assert finding.label == "unconfirmed, new"
    folder = bugreport.write(finding, tmp_path)
    assert folder.name == "grant-unconfirmed"
    assert "did not repeat" in (folder / "repeat.sh").read_text()


def test_daemon_that_dies_is_a_violation(operations):
    # Commands try to reach the controller for as long as this timeout.
    with driving(Shape(settings={"MessageTimeout": "2"})) as slurm:
        os.kill(int((slurm.sandbox.path / "spool/slurmctld.pid").read_text()), signal.SIGABRT)
        assert happens(lambda: slurm.sandbox.keeper.has_ended("slurmctld"), 60)
        (event,) = play(slurm, operations("allocate B gres=gpu:1"))

    assert [violation.rule for violation in event.violations] == ["crash"]


def test_scenario_that_cannot_be_run_is_no_pass(monkeypatch):
    def fail(*_):
        raise CouldNotCheck("the node is gone")

    monkeypatch.setattr(driver.Driver, "_submit", fail)

    tally = Search().run([ONE_GPU], NO_LIMIT)

    assert (tally.scenarios, tally.findings) == (0, {})
    assert tally.troubles == ["on 1 x gpu:1; CR_CPU: the node is gone"]


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (Shape((NodeShape(1, "gpu:2", gres_conf=["Name=gpu File={dev}/gpu0"]),)), "lower than"),
        (
            Shape(
                (NodeShape(1, "gpu:1"),),
                {"SelectType": "select/linear", "SelectTypeParameters": ""},
            ),
            "needs select/cons_tres",
        ),
    ],
)
def test_shape_that_cannot_be_searched_is_bad_input(shape, words):
    with pytest.raises(Rejected, match=words), driving(shape):
        pass


def test_difference_between_two_slurms_is_shrunk_to_a_script(tmp_path, monkeypatch):
    # The same release, but for an srun that takes two GPUs for one.
    own, srun = programs.provide(), tmp_path / "srun"
    srun.write_text(f'#!/bin/sh\nexec {own.paths["srun"]} $(echo "$@" | sed s/gpus=2/gpus=1/)\n')
    srun.chmod(0o755)
    for name in ("salloc", "sbatch", "scancel", "scontrol", "squeue"):
        (tmp_path / name).symlink_to(own.paths[name])
    other = programs.Programs({**own.paths, "srun": srun}, own.prefix or tmp_path)
    monkeypatch.setattr(programs, "at", lambda prefix: other)
    runs = [[operation("gpus=1 ntasks=2")], [operation("gpus=2 ntasks=2 cpus-per-task=2")]]

    tally = Search().run(
        [Round(Generated("gpu:2", keeps_gres=True, against=tmp_path), runs)], NO_LIMIT
    )

    assert tally.troubles == []
    (finding,) = tally.findings.values()
    assert (finding.label, str(finding.timeline[0].operation)) == ("new", "run A --gpus=2")
    assert re.search("it gets 2 GPUs.*it gets 1 GPUs", str(finding.violations[0]))
    assert repeat(bugreport.write(finding, tmp_path)).returncode == 1
