import os

import pytest

from atf.gpu import table
from atf.gpu.ledger import Ledger
from atf.gpu.ledger.claims import Gpu, this_host
from atf.gpu.processes import Process, describe
from atf.gpu.sizes import MIB
from atf.gpu.users import user_name
from atf.gpu.watch import Sample

WATCH = "watch --interval 0.02 --json"
ME = user_name(os.getuid())


def claim(number, controller=None, pid=None):
    Ledger().add([Gpu(this_host(), number)], controller or this_host(), pid or os.getpid())


def test_the_mean_rolls_over_the_window(machine):
    machine.set(cards=1, utilisation=80)
    watch = machine.start(f"{WATCH} --window 4")
    for _ in range(4):
        machine.until(watch, lambda sample: sample["mean"] == 80)
    machine.set(utilisation=0)
    means = [machine.until(watch, lambda sample: not sample["utilisation"])["mean"] for _ in "1234"]
    assert means == [60, 40, 20, 0]


def test_use_without_a_claim_or_a_job_is_shown(machine):
    stranger, claimant = machine.occupy(0, 100), machine.occupy(1)
    claim(1)
    watch = machine.start(WATCH)
    first, second = (machine.until(watch, lambda sample: True) for _ in range(2))
    (process,) = first["processes"]
    assert (process["pid"], process["user"], process["job"]) == (stranger.pid, ME, None)
    assert first["memory_used"] == process["memory"] == 400 * MIB
    assert first["unaccounted"] == [stranger.pid]
    assert (second["processes"][0]["pid"], second["unaccounted"]) == (claimant.pid, [])

    watch = machine.start("watch")
    _, row, _, claim_row = (watch.stdout.readline() for _ in range(4))
    assert f"no claim or job: {ME} {process['name']}[{stranger.pid}] 400 MiB" in row
    assert f"claim of {ME} (process {os.getpid()}" in claim_row


def test_a_dead_claim_from_elsewhere_accounts_for_nothing(machine):
    stranger, controller = machine.occupy(0), machine.spawn("cat")
    claim(0, "remote", controller.pid)
    controller.communicate()
    assert machine.until(machine.start(WATCH), bool)["unaccounted"] == [stranger.pid]


def test_a_job_is_known_by_its_step_daemon_and_not_by_a_variable(machine):
    script = 'exec -a "slurmstepd: [4711.batch]" bash -c "cat <&0 & echo \\$!; wait"'
    task = int(machine.spawn("bash", "-c", script).stdout.readline())
    assert describe(task).job == 4711
    assert describe(machine.spawn("cat", SLURM_JOB_ID="4711").pid).job != 4711


@pytest.mark.parametrize("in_container", [False, True])
def test_filler_starts_below_the_threshold_and_yields_to_other_work(machine, in_container):
    machine.set(cards=1, utilisation=90, in_container=in_container)
    watch = machine.start(f"{WATCH} --keep-above 90")
    assert [machine.until(watch, bool)["filler"] for _ in range(3)] == [False] * 3

    machine.set(utilisation=0)
    filling = machine.until(watch, lambda sample: sample["utilisation"] == 100)
    assert (filling["filler"], filling["unaccounted"]) == (True, [])

    stranger = machine.occupy(0)
    machine.until(watch, lambda sample: not sample["filler"])
    assert [machine.until(watch, bool)["filler"] for _ in range(3)] == [False] * 3
    assert machine.contexts() == [f"{stranger.pid}-0"]

    stranger.kill()
    machine.until(watch, lambda sample: sample["filler"])
    watch.terminate()
    assert watch.wait(timeout=30) == 0
    assert machine.contexts() == [f"{stranger.pid}-0"]


def test_filler_yields_between_samples(machine):
    machine.set(cards=1)
    watch = machine.start("watch --interval 600 --keep-above 90")
    machine.eventually(lambda: machine.contexts() == [f"{watch.pid}-0"])
    stranger = machine.occupy(0)
    machine.eventually(lambda: machine.contexts() == [f"{stranger.pid}-0"])


def test_filler_keeps_off_claimed_and_invisible_gpus(machine):
    machine.set(cards=3)
    claim(0)
    watch = machine.start(f"{WATCH} --keep-above 90", CUDA_VISIBLE_DEVICES="0,2")
    machine.until(watch, lambda sample: sample["filler"])
    assert machine.contexts() == [f"{watch.pid}-2"]


def test_filler_keeps_off_a_card_that_admits_one_process(machine):
    machine.set(cards=1)
    watch = machine.start(f"{WATCH} --keep-above 90")
    machine.until(watch, lambda sample: sample["filler"])
    machine.set(compute_mode=3)
    machine.until(watch, lambda sample: not sample["filler"])
    assert [machine.until(watch, bool)["filler"] for _ in range(3)] == [False] * 3

    refused = machine.run("watch --keep-above 90")
    assert (refused.returncode, "EXCLUSIVE_PROCESS" in refused.stderr) == (2, True)


def test_a_cuda_11_driver_is_watched_and_is_not_called_missing(machine):
    stranger = machine.occupy(0)
    machine.set(cuda_11=True)
    sample = machine.until(machine.start(WATCH), bool)
    assert [process["pid"] for process in sample["processes"]] == [stranger.pid]
    assert sample["memory_used"] > 0
    assert "driver is for CUDA 11" in machine.run("hold").stderr


def test_a_wrong_result_of_the_filler_ends_the_watch(machine):
    machine.set(miscalculates=[0, 2])
    done = machine.run(f"{WATCH} --keep-above 90")
    assert (done.returncode, machine.contexts()) == (1, [])
    assert "wrong result" in done.stderr


def test_a_card_that_cannot_tell_its_utilisation_is_not_taken_for_idle(machine):
    machine.set(no_utilisation=True)
    sample = machine.until(machine.start(WATCH), bool)
    assert (sample["utilisation"], sample["mean"]) == (None, None)
    assert machine.run("watch --keep-above 90").returncode == 2


def test_a_process_name_stays_text(capsys):
    process = Process(1, None, "[red]\x1b[2J:smile:", "eve", 12)
    table.show([[Sample(0, 0, "GPU-a", "A", 5, 5, 0, 0, [process], [], [], False)]])
    assert r"job 12: eve [red]\x1b[2J:smile:[1]" in capsys.readouterr().out
