"""What `require_*` builds. Each test has a sandbox of its own required."""

from pathlib import Path

import pytest

import atf
from atf.functions import context
from atf.functions.required import Requirements

VERSION, USER = atf.get_version(), atf.properties["test-user"]  # tests ask at import
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_required():
    context.current().required = Requirements(have_changed=True)


def test_commands_may_prepare_files_before_there_is_a_sandbox():
    before = context.current().required.have_changed
    atf.run_command(f"touch {atf.module_tmp_path}/gpu{{1,2,3}}", fatal=True)
    assert before
    assert context.current().required.have_changed, "a sandbox was built"

    files = f"{atf.module_tmp_path}/gpu[1-3]"
    atf.require_config_parameter("Name", {"gpu": {"File": files}}, source="gres")
    atf.require_nodes(3)
    atf.require_slurm_running()

    assert {name: node["Gres"] for name, node in atf.nodes.items()} == dict.fromkeys(
        ["node1", "node2", "node3"], "gpu:3"
    )
    assert atf.run_job_nodes("-w node3 --gres=gpu:3 true") == ["node3"]


def test_script_that_calls_slurm_gets_a_sandbox_and_later_wishes_another():
    atf.make_bash_script("count.sh", "sinfo -h -o %D")
    assert atf.run_command_output("./count.sh") == "2\n"

    atf.require_nodes(1)
    assert atf.run_command_output("./count.sh") == "1\n"


@pytest.mark.parametrize(
    ("pairs", "line"),
    [
        ([("Sockets", 2), ("CoresPerSocket", 2), ("ThreadsPerCore", 2)], (8, 2, 2, 2)),
        ([("Gres", "gpu:1 Sockets=2 CoresPerSocket=5")], (10, 2, 5, 1)),
        ([("CPUs", 12), ("CoresPerSocket", 2), ("ThreadsPerCore", 2)], (12, 1, 6, 2)),
        ([("Cores", 4), ("Sockets", 2)], (4, 2, 2, 1)),
    ],
)
def test_topology_is_known_before_the_start(pairs, line):
    atf.require_nodes(1, pairs)

    (node,) = atf.get_nodes(live=False, quiet=True).values()
    assert (node["CPUs"], node["Sockets"], node["CoresPerSocket"], node["ThreadsPerCore"]) == line
    assert context.current().required.have_changed, "a sandbox was built"


def test_gres_conf_as_text_and_more_keys_of_a_node():
    text = "gpu Type=a File=/dev/tty0\nName=gpu Type=b File=/dev/tty[1-2]"
    atf.require_config_parameter("Name", "gpu Type=old File=/dev/tty0", source="gres")
    atf.require_config_parameter("Name", text, source="gres")
    atf.require_config_parameter("NodeName", "node1 Name=shard Count=6", source="gres")
    atf.require_nodes(1, [("Gres", "gpu:a:1,gpu:b:2,shard:6 TmpDisk=5"), ("Weight", 7)])
    assert atf.get_nodes(live=False)["node1"]["Gres"] == "gpu:a:1,gpu:b:2,shard:6"
    atf.require_slurm_running()

    assert (atf.nodes["node1"]["Weight"], atf.nodes["node1"]["TmpDisk"]) == (7, 5)
    assert atf.run_job_output("--gres=gpu:b:2 printenv CUDA_VISIBLE_DEVICES") == "1,2\n"


def test_detected_gpus_are_the_stand_ins_of_gres_conf():
    atf.require_config_file(
        "fake_gpus.conf", "a100|6|0-5|-1,0|/dev/tty0\na100|6|0-5|0,-1|/dev/tty1"
    )
    atf.require_config_parameter("Name", "gpu Type=a100 File=/dev/tty[0-1]", source="gres")
    atf.require_slurm_running()

    # Only detection knows the cores, and so the socket.
    assert atf.nodes["node1"]["Gres"] == "gpu:a100:2(S:0)"


def test_properties_hold_from_before_the_start_and_a_restart_reads_the_files():
    folders = {key: Path(value) for key, value in atf.properties.items()}
    atf.require_nodes(1, [("Gres", "gpu:1")])
    atf.require_slurm_running()
    job = atf.submit_job_sbatch("--hold --wrap=true")
    with (folders["slurm-config-dir"] / "slurm.conf").open("a") as conf:
        conf.write("MaxArraySize=77\n")

    atf.restart_slurm(quiet=True)
    assert (atf.get_config_parameter("MaxArraySize"), bool(atf.get_job(job))) == ("77", True)
    atf.run_command("scontrol shutdown", fatal=True)
    atf.restart_slurm(clean=True)
    assert atf.get_job(job) == {}

    assert atf.run_job("--gres=gpu:1 true")["exit_code"] == 0
    assert "slurmd started" in (folders["slurm-logs-dir"] / "slurmd.node1.log").read_text()
    assert (folders["slurm-sbin-dir"] / "slurmd").exists()
    assert atf.properties["test-user"] == atf.run_command_output("id -un").strip()
    assert atf.properties["slurm-user"] == atf.get_user_name() == USER


@pytest.mark.parametrize(
    "call",
    [
        lambda: atf.require_accounting(modify=True),
        lambda: atf.require_config_parameter(
            "AccountingStorageType", "accounting_storage/slurmdbd"
        ),
        lambda: atf.require_config_parameter_includes("AccountingStorageTRES", "gres/gpu"),
    ],
)
def test_each_way_to_ask_for_a_database(call):
    assert not context.current().required.shape({}).has_database
    call()
    assert context.current().required.shape({}).has_database


def skips(*args, **options):
    try:
        atf.require_version(*args, **options)
    except atf.NotApplicable as error:
        return str(error)
    return None


def test_versions():
    newer = (VERSION[0] + 1, 5)
    assert atf.get_version("bin/scontrol") == atf.get_version(component="sbin/slurmd") == VERSION
    assert skips(VERSION) is skips(VERSION, max_version=newer) is None
    with pytest.raises(atf.BadInput, match="not 'why'"):
        skips(newer, "why")
    assert skips(newer, "bin/scontrol").startswith(f"needs Slurm {newer[0]}.05, not")
    assert skips(min_version=newer, reason="why") == skips(newer, "bin/srun", "", "why") == "why"
    assert skips((1, 1), max_version=VERSION).startswith("needs a Slurm before")
    with pytest.raises(atf.CouldNotCheck, match="/no/such lacks"):
        atf.get_version(slurm_prefix="/no/such")


def test_what_we_lack_says_so():
    with pytest.raises(AttributeError, match=r"'require_mpi'.*slurm-atf lacks it"):
        atf.require_mpi()
    with pytest.raises(KeyError, match="slurm-atf lacks the property 'sudo-rights'"):
        atf.properties["sudo-rights"]
