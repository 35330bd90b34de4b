"""Running commands: the environment, the deadline and the pace of queries."""

import os
import time

import pytest

from atf import CouldNotCheck, Site
from atf.cluster.polling import happens
from atf.errors import ControllerDown
from atf.slurm.commands import CommandTimeout, Result, Slurm
from atf.slurm.environment import scrubbed
from tests.harness import has_ended


def test_an_enclosing_job_and_personal_defaults_are_scrubbed():
    kept = {"PATH": "/bin", "SLURM_CONF": "/c"}
    names = "SLURM_JOB_ID SBATCH_GRES SRUN_X SALLOC_X SQUEUE_FORMAT SLURM_TIME_FORMAT SCANCEL_USER"
    names += " CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
    names += " CUDA_MPS_PIPE_DIRECTORY CUDA_DEVICE_ORDER CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"

    assert scrubbed({**kept, **dict.fromkeys(names.split(), "1")}) == kept


def test_account_and_partition_that_the_user_set_are_kept_unless_an_option_names_them():
    environ = {"SBATCH_ACCOUNT": "lab", "SLURM_PARTITION": "cpu", "SLURM_JOB_QOS": "of-a-job"}

    site = Site(partition="gpu").with_defaults_from(environ)

    assert site.options() == {"partition": "gpu", "account": "lab"}


def test_arguments_stay_text():
    text = "a b; $(c) 'd' *"

    assert Slurm(os.environ).run(["printf", "%s", text]).stdout == text


def test_deadline_stops_the_command_and_its_children_and_keeps_the_output():
    with pytest.raises(CommandTimeout, match="hung for") as caught:
        Slurm(os.environ).run(["sh", "-c", "sleep 100 & echo $!; wait"], timeout=3)

    child = int(caught.value.result.stdout)
    assert happens(lambda: has_ended(child), 10)


def test_missing_command_is_named():
    with pytest.raises(CouldNotCheck, match="cannot run no-such-command"):
        Slurm(os.environ).run(["no-such-command"])


@pytest.mark.parametrize(
    ("complaint", "error"),
    [("Unable to contact slurm controller", ControllerDown), ("something else", CouldNotCheck)],
)
def test_failed_query_is_never_an_empty_answer(complaint, error):
    with pytest.raises(error, match=complaint):
        Slurm(os.environ).query("sh", "-c", f"echo {complaint} >&2; exit 1", absent="no such job")


def test_queries_keep_to_their_rate():
    slurm, begun = Slurm(os.environ, query_rate=20), time.monotonic()
    for _ in range(6):
        slurm.query("true")

    assert time.monotonic() - begun >= 5 / 20


def test_no_second_holds_more_queries_than_the_rate(monkeypatch):
    clock, times = [100.0], []
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr("time.sleep", lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    slurm = Slurm({}, query_rate=5)
    monkeypatch.setattr(slurm, "run", lambda argv: Result(argv, 0, "", "", 0))

    for pause in [0, 0, 9, *[0] * 12, 0.3, *[0] * 6]:
        clock[0] += pause
        slurm.query("squeue")
        times.append(clock[0])

    assert min(later - earlier for earlier, later in zip(times, times[5:], strict=False)) > 1
    assert times[2] == times[6]  # after a pause they need not be spaced out
