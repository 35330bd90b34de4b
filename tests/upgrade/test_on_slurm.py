"""Upgrades from this machine's Slurm to itself. tests/containers has those between releases."""

import pytest
from click.testing import CliRunner

from atf.cli import main
from atf.cluster.shape import NodeShape, Shape
from atf.defects import find
from atf.doctor.loading.plugins import root_of
from atf.sandbox import programs
from atf.sandbox.control import Control
from atf.upgrade import survival
from atf.upgrade.verdict import Answer
from tests.doctor.conftest import edited  # noqa: F401


def upgrade(*arguments):
    return CliRunner().invoke(main, ["upgrade", *map(str, arguments)], catch_exceptions=False)


def test_where_nothing_changes_it_is_a_go_with_no_difference(edited):  # noqa: F811
    version = programs.provide().version
    folder = edited("gpu:3 -> gpu:1", "[0-2] -> 0")
    result = upgrade("--conf", folder, "--from", version, "--to", version)
    assert result.exit_code == 0, result.output
    assert "under 1 running and 1 waiting" in " ".join(result.output.split())
    assert "launchers' jobs, none break and none change" in result.output
    assert "   None of " in result.output
    assert result.output.endswith("\nGo.\n")


def rehearsed(gres, usual=()):
    answer, prefix = Answer(""), root_of(programs.provide())
    survival.rehearse(answer, Shape((NodeShape(gres=gres),)), prefix, prefix, usual)
    return answer


def test_a_controller_that_loses_its_state_is_a_no_go(monkeypatch):
    restart = Control.restart_controller
    monkeypatch.setattr(Control, "restart_controller", lambda box, **to: restart(box, "-c", **to))
    answer = rehearsed("gpu:2")
    assert answer.is_against
    assert answer.details[0].endswith("--gres=gpu:1 on a node with gpu:2 is gone.")


@pytest.mark.parametrize("accepted", [[], ["restart-forgets-shared-gpu"]], ids=["new", "accepted"])
def test_shares_that_any_restart_forgets_are_a_no_go_or_else_a_condition(accepted):
    answer = rehearsed("gpu:2,mps:200", accepted)
    # Where a shared GPU is granted whole anyway, no job is left waiting for it.
    waits = not find("shared-gpu-granted-whole").affects(programs.provide().version)
    assert answer.is_against == (waits and not accepted), answer.details
    assert answer.conditions == ["no mps job runs when the controller stops"] * (
        waits and bool(accepted)
    )


def test_without_programs_it_is_never_a_go(edited):  # noqa: F811
    supported, too_far = (
        upgrade("--conf", edited(), "--from", "23.02", "--to", to) for to in ("24.05", "25.05")
    )
    assert (supported.exit_code, too_far.exit_code) == (2, 1)
    assert supported.output.endswith("Could not check: see 2, 3, 4.\n")


@pytest.mark.parametrize("typed", ["", "24", "nowhere"])
def test_a_release_that_is_none(tmp_path, typed):
    result = upgrade("--conf", tmp_path, "--from", typed, "--to", "24.11")
    assert (result.exit_code, "is not a release such as" in result.output) == (2, True)
