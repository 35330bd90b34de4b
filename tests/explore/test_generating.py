"""Generating and shrinking, without Slurm."""

import itertools

from atf.explore import generate
from atf.explore.layout import Generated
from atf.explore.operations import CONTESTS, job_name
from atf.explore.shrink import Scenario, shrink
from atf.slurm.version import Version

DEAL = len(generate.FAMILIES)


def deal(seed, version=Version(26, 5), **fixed):  # noqa: B008
    return list(itertools.islice(generate.rounds(seed, version, **fixed), DEAL))


def test_seed_decides_the_rounds_and_nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = deal(7)
    assert first == deal(7)
    assert first != deal(8)
    assert list(tmp_path.iterdir()) == []


def test_each_deal_has_every_family_and_only_what_the_version_supports():
    layouts = [round_.layout for round_ in deal(3, Version(22, 5))]
    families = [(any(each.types), each.kind, len(set(each.split)) > 1) for each in layouts]
    assert set(families) == set(generate.FAMILIES)
    assert {len(each.select) for each in layouts} == {1}


def test_gres_that_was_given_is_neither_varied_nor_shrunk():
    layouts = [round_.layout for round_ in deal(3, gres="gpu:a:2,mps:200")]
    simpler = [each for layout in layouts for each in layout.simpler()]
    assert len(set(layouts)) > 1
    assert {(each.gres, each.split) for each in layouts + simpler} == {("gpu:a:2,mps:200", ())}


def test_jobs_contend_in_one_round_of_each_deal_unless_releases_are_compared(tmp_path):
    def contested(**how):
        rounds = itertools.islice(generate.rounds(5, Version(26, 5), **how), DEAL + 3)
        return [
            each for each in rounds if {*CONTESTS} & {m.verb for s in each.sequences for m in s}
        ]

    (only,) = contested()
    assert only.layout.shape().settings["PreemptMode"] == only.layout.preempt
    assert contested(against=tmp_path) == []


def test_job_names_do_not_repeat():
    assert [job_name(number) for number in (0, 25, 26, 701, 702)] == ["A", "Z", "AA", "ZZ", "AAA"]


def test_shrinking_keeps_what_the_symptom_needs_and_nothing_else(operations):
    def trial(scenario):
        text = "; ".join(map(str, scenario.operations))
        order = [text.find(part) for part in ("gres=mps:7", "restart", "gres=gpu:")]
        layout = scenario.layout
        shows = -1 < order[0] < order[1] < order[2] and layout.sockets and layout.kind
        return scenario if shows else None

    layout = Generated("gpu:a:2,gpu:b:1,mps:600", 2, (100, 200, 300), (0, 1, 1), "all_sharing")
    noisy = operations(
        "allocate A gres=mps:1; submit B gres=mps:7 nodes=2 exclusive; start_step A.1; suspend A;"
        "restart; cancel A; allocate C gres=gpu:a:1 nodelist=n2"
    )

    smallest = shrink(Scenario(layout, noisy), trial)

    assert smallest.layout == Generated("gpu:1,mps:100", sockets=(0,))
    assert list(map(str, smallest.operations)) == [
        "allocate A --gres=mps:7 --nodes=1",
        "restart the controller",
        "allocate B --gres=gpu:1",
    ]
