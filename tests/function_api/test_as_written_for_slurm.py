"""A module in the style of tests written for Slurm's own library, using the names that came first.

It runs here as it is, and test_attached_module.py runs it against an attached cluster.
"""

import os
import re
from pathlib import Path

import pytest

import atf

SHOW = (
    "echo HOST:$SLURMD_NODENAME GPU:$CUDA_VISIBLE_DEVICES PART:$CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
)


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_version((22, 5))
    atf.require_config_parameter("SelectType", "select/cons_tres")
    atf.require_config_parameter("SelectTypeParameters", "cr_cpu")
    atf.require_config_parameter_includes("GresTypes", "gpu")
    atf.require_config_parameter_includes("GresTypes", "mps")
    atf.require_tty(1)
    atf.require_config_parameter(
        "Name", {"gpu": {"File": "/dev/tty[0-1]"}, "mps": {"Count": "200"}}, source="gres"
    )
    atf.require_nodes(2, [("Gres", "gpu:2,mps:200"), ("CPUs", 6)])
    atf.require_slurm_running()
    atf.make_bash_script(atf.module_tmp_path / "show.sh", SHOW)


def test_plain_names_and_the_modules_folder_show_the_same_files():
    assert os.access("show.sh", os.X_OK)
    absolute = atf.module_tmp_path / "plain"
    atf.run_command("echo text >plain")
    assert absolute.read_text() == "text\n"
    atf.make_bash_script(atf.module_tmp_path / "late.sh", "exit 3")
    assert atf.run_command_exit("./late.sh") == 3


def test_run_job():
    assert re.fullmatch(r"HOST:\w+ GPU:0 PART:25\n", atf.run_job_output("--gres=mps:25 ./show.sh"))
    assert atf.run_job("--gres=mps:201 true")["exit_code"] == 1
    assert atf.run_job_nodes("-N2 true") == list(atf.get_nodes())


def test_run_command(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    assert atf.run_command_output("srun -N1 echo a") == "a\na\n"
    assert atf.run_command_output("cat", input="text") == "text"
    assert atf.run_command_error("echo oops >&2") == "oops\n"
    assert atf.run_command_exit("exit 3", fatal=True, xfail=True) == 3
    assert atf.run_command("sleep 100", timeout=0.1)["exit_code"] == 110
    with pytest.raises(AssertionError, match="should succeed"):
        atf.run_command("false", fatal=True)
    with pytest.raises(AssertionError, match="should fail"):
        atf.run_command("true", fatal=True, xfail=True)
    with pytest.raises(atf.CouldNotCheck, match="hung"):
        atf.run_command("sleep 100", timeout=0.1, fatal=True, xfail=True)


def test_delayed_steps_and_a_job_from_inside_a_job():
    atf.make_bash_script(
        "steps.sh",
        """#SBATCH --job-name=steps
        for step in 1 2 3; do
            srun -vv -n1 -c2 --gres=mps:50 sh -c 'until [ -e go ]; do sleep 0.05; done' &
        done
        until scontrol show step $SLURM_JOB_ID | grep -q State=PENDING; do sleep 0.1; done
        touch waiting
        wait
        sbatch --gres=gpu:1 --cpus-per-task=1 --output=inner.out show.sh""",
    )
    job = atf.submit_job_sbatch("-c6 --gres=mps:100 --output=steps.out steps.sh", fatal=True)
    assert atf.wait_for_job_state(job, "RUNNING")
    assert atf.wait_for_file("waiting")
    assert (atf.get_job(job)["JobName"], atf.get_job_parameter(job, "NumCPUs")) == ("steps", 6)
    assert atf.get_step_parameter(f"{job}.0", "State") == "RUNNING"

    Path("go").touch()
    assert atf.wait_for_job_state(job, "DONE")
    assert not atf.wait_for_job_state(job, "RUNNING", timeout=1000)
    output = Path("steps.out").read_text()
    assert [atf.check_steps_delayed(job, output, count) for count in (0, 1, 2)] == [
        False,
        True,
        False,
    ]
    assert [atf.check_steps_delayed(job + 70, output, count) for count in (0, 1)] == [False, False]
    assert atf.wait_for_file("inner.out")
    assert atf.repeat_until(Path("inner.out").read_text, lambda text: "GPU:0" in text)


def test_salloc():
    output = atf.run_command_output("salloc -Q --gres=mps:100 srun --gres=mps:50 ./show.sh")

    assert output.endswith("GPU:0 PART:50\n")


def test_pending_refused_and_cancelled_jobs():
    assert atf.submit_job_sbatch("--gres=mps:201 --wrap=true") == 0
    job = atf.submit_job_sbatch("--parsable --hold --wrap=true")
    assert atf.wait_for_job_state(job, "PENDING", desired_reason="JobHeldUser")
    with pytest.raises(AssertionError, match="JobHeldUser"):
        atf.wait_for_job_state(job, "RUNNING", timeout=1000, fatal=True)

    assert atf.cancel_jobs([job, 0])
    assert atf.get_job_parameter(job, "JobState") == "CANCELLED"
    assert not atf.wait_for_job_state(999999, "DONE")
    atf.submit_job_sbatch("--hold --wrap=true", fatal=True)  # for the module's end to cancel


def test_fields_and_lists():
    node = next(iter(atf.get_nodes()))
    assert atf.get_node_parameter(node, "Gres") == "gpu:2,mps:200"
    assert atf.get_config_parameter("SelectType") == "select/cons_tres"
    assert atf.get_config_parameter("NoSuch", 5) == atf.get_job_parameter(999999, "Nice", 5) == 5
    assert atf.get_step_parameter("999999.0", "State") is None
    assert atf.get_version() >= (22, 5, 0)
    assert atf.range_to_list("1,3-5") == [1, 3, 4, 5]
    assert atf.node_range_to_list("n[1-2]") == ["n1", "n2"]
    assert not atf.repeat_until(lambda: 1, lambda value: value == 2, timeout=0.1)
