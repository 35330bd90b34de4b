"""The names and forms that Slurm's own library gained later, on one sandbox."""

from pathlib import Path

import pytest

import atf
from atf.functions import context
from tests import harness

EARLIER = []


@pytest.fixture(scope="module", autouse=True)
def modules_job():
    EARLIER.clear()
    atf.run_command("touch made-early", fatal=True)
    assert (Path.cwd(), atf.is_slurmctld_running()) == (atf.module_tmp_path, False)
    Path(atf.properties["slurm-config-dir"], "gres.conf").write_text("Name=gpu File=/dev/tty[0-1]")
    atf.require_nodes(2, [("CPUs", 4)])
    atf.require_slurm_running()
    return atf.submit_job_sbatch("--hold --wrap=true", fatal=True)


def queue():
    return [int(word) for word in atf.run_command_output("squeue -h -o %A").split()]


@pytest.mark.parametrize("turn", [1, 2])
def test_each_test_has_a_new_folder_and_none_of_the_last_ones_jobs(modules_job, turn):
    assert {file.name for file in Path().iterdir()} == {"made-early"}
    assert set(queue()) <= {modules_job}
    assert bool(queue()) == ("cancelled" not in EARLIER)
    for folder, process in (each for each in EARLIER if each != "cancelled"):
        assert (Path.cwd() != folder, harness.has_ended(process.pid)) == (True, True)

    started = atf.run_command("srun sh -c 'touch running; sleep 100'", background=True)
    assert (started["exit_code"], atf.wait_for_file("running")) == (None, True)
    atf.submit_job_sbatch("--hold --wrap=true", fatal=True)
    EARLIER.append((Path.cwd(), started["process"]))


def test_background_command_gives_its_output():
    process = atf.run_command("cat", input="text", background=True)["process"]

    assert (process.communicate(timeout=30), process.returncode) == (("text", ""), 0)


def test_roots_commands_run_as_the_sandboxs_owner():
    atf.run_command("scontrol update node=node2 state=drain reason=a", user="root", fatal=True)
    assert atf.get_node_parameter("node2", "state") == ["IDLE", "DRAIN"]
    assert atf.get_node_parameter("node2", "State") == "IDLE+DRAIN"
    assert atf.get_node_parameter("node2", "State") == "IDLE+DRAIN"
    assert atf.wait_for_node_state("node2", ["DOWN", "DRAIN"])
    assert not atf.wait_for_node_state(["node1", "node2"], "DRAIN", timeout=0.1)
    with pytest.raises(AssertionError, match=r"node2 is still IDLE\+DRAIN"):
        atf.wait_for_node_state("node2", "DRAIN", timeout=0.1, reverse=True, fatal=True)

    user = atf.properties["slurm-user"]
    atf.run_command("scontrol update node=node2 state=resume", user=user, fatal=True)
    assert atf.wait_for_node_state("node2", "DRAIN", reverse=True)


def test_nodes_have_the_keys_of_the_text_and_of_json():
    node = atf.get_nodes(quiet=True, fatal=True)["node1"]

    keys = "Gres", "gres", "CPUTot", "cpus", "sockets", "real_memory"
    assert [node[key] for key in keys] == ["gpu:2", "gpu:2", 4, 4, 1, 8192]
    assert atf.is_slurmctld_running(quiet=True)


def test_an_arrays_jobs_can_be_counted_once_the_node_is_busy_and_all_cancelled():
    atf.submit_job_sbatch("-w node1 --array=1-3 --gres=gpu:1 --wrap='sleep 100'", fatal=True)

    assert atf.wait_for_node_state("node1", ["MIXED", "ALLOCATED"])
    assert atf.run_command_output("squeue -h -t running -o %T") == "RUNNING\n" * 2
    EARLIER.append("cancelled")
    assert (atf.cancel_all_jobs(quiet=True), queue()) == (True, [])


def test_of_a_key_for_each_node_the_last_counts():
    atf.run_command("salloc --no-shell -w node2 --gres=gpu:1", fatal=True)
    job = atf.submit_job_sbatch("-N2 --gres=gpu:1 --wrap='sleep 100'")
    assert atf.wait_for_job_state(job, "RUNNING", quiet=True)

    assert atf.get_job(job, quiet=True)["Nodes"] == "node2"
    assert atf.get_job_parameter(job, "GRES", quiet=True, fatal=True) == "gpu:1(IDX:1)"
    with pytest.raises(AssertionError, match="no job 999999"):
        atf.get_job_parameter(999999, "GRES", fatal=True)
    assert atf.cancel_jobs([job], quiet=True)


STEPS = """srun true
srun --exact -n1 --gres=gpu:1 sleep 2.5 &
srun --exact -n1 --gres=gpu:1 sleep 2.5 &
until [ "$(squeue -hs -j $SLURM_JOB_ID -o %i | grep -c '[.][12]$')" = 2 ]; do sleep 0.05; done
srun --exact -n1 --gres=gpu:1 echo late"""


def test_steps_that_began_late_and_a_files_text():
    atf.make_bash_script("steps.sh", STEPS)
    job = atf.submit_job_sbatch("-N1 -n4 --gres=gpu:2 -o out -e err steps.sh", fatal=True)

    atf.assert_file_contents("out", "late")
    assert [atf.check_steps_delayed(job, count, 1) for count in (0, 1, 2)] == [False, True, False]
    assert atf.check_steps_delayed(job, expected_delayed=0, min_delay_seconds=600)
    assert atf.check_steps_delayed(job, 0, first_parallel_step=3)
    assert not atf.check_steps_delayed(job + 70, 0)

    atf.assert_file_contents("out", "at", contains=True)
    for options in ({"expected": "at"}, {"expected": "late", "strip": False}):
        with pytest.raises(AssertionError, match="our words: out holds 'late"):
            atf.assert_file_contents("out", message="our words", timeout=0, **options)


def test_repeating_a_command():
    commands = context.current().trial.history.commands
    before = list(commands)  # the first test also has those of the fixture
    assert atf.repeat_command_until("echo >>n; wc -l <n", lambda seen: seen["stdout"] == "3\n")
    assert not atf.repeat_command_until("false", lambda seen: not seen["exit_code"], timeout=0)
    assert commands == before


def test_reservation():
    keys = f"reservation=r users={atf.get_user_name()} start=now+1day duration=1 nodes=node2"
    atf.run_command(f"scontrol create {keys}", fatal=True)

    assert [atf.get_reservation_parameter("r", key, 5) for key in ("Nodes", "No")] == ["node2", 5]
    with pytest.raises(AssertionError, match="no reservation 'other'"):
        atf.get_reservation_parameter("other", "Nodes")
    atf.run_command("scontrol delete reservation=r", fatal=True)
