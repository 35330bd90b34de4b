"""Real daemons load a private copy of the files. Each case holds on every release."""

import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from atf.doctor import diagnose
from atf.doctor.loading import complaints, daemons, no_datagrams
from atf.doctor.loading.plugins import folder_of
from atf.sandbox import programs
from atf.slurm.releases import NEWEST, OLDEST
from tests.doctor.conftest import listed

DATABASE = "slurm.conf: AccountingStorageType=accounting_storage/slurmdbd"
TRACKED = "slurm.conf: AccountingStorageTRES=gres/gpu"
BILLED = 'Default=YES -> TRESBillingWeights="CPU=1,GRES/gpu=4"'


def loaded(folder):
    return diagnose.of_files(folder, None, programs.provide())


def test_a_site_with_a_database_scripts_and_plugins_is_sound(site, edited):
    tree = "slurm.conf: TopologyPlugin=topology/tree", "topology.conf: SwitchName=s Nodes=b[1-3]"
    fair = "slurm.conf: PriorityType=priority/multifactor\nPriorityFlags=NO_FAIR_TREE"
    quiet = "slurm.conf: SlurmctldDebug=quiet"
    for folder in (site, edited(DATABASE, BILLED, TRACKED, fair, quiet, *tree)):
        diagnosis = loaded(folder)
        assert (listed(diagnosis), diagnosis.unread) == ([], ())


def test_every_fault_is_found_in_one_run_with_its_line_and_slurms_words(edited):
    diagnosis = loaded(
        edited(
            "GresTypes=gpu -> GresTypes=gpu\nSelectTypeParameter=CR_Core",
            "Gres=gpu:3 -> Gres=gpu:3 Wieght=2",
            "proctrack/cgroup -> proctrack/cgroups",
            BILLED,
            "slurm.conf: AccountingStoreJobComment=YES",
            "slurm.conf: TaskPluginParam=Sched",
            "slurm.conf: PartitionName=more Nodes=b[3-4]",
            "slurm.conf: KillWait=soon",
            "slurm.conf: FastSchedule=1",
            "cgroup.conf: ConstrainCore=yes",
        )
    )
    assert sorted(listed(diagnosis)) == [
        "error daemon-stops slurm.conf:12",
        "error daemon-stops slurm.conf:13",
        "error daemon-stops slurm.conf:14",
        "error no-such-plugin slurm.conf:3",
        "error syntax cgroup.conf:2",
        "error syntax slurm.conf:10",
        "error syntax slurm.conf:15",
        "error syntax slurm.conf:9",
        "error tres-untracked slurm.conf:11",
        "warning defunct slurm.conf:16",
    ]
    says = {f.place.line: f.slurm_says for f in diagnosis.findings if f.id == "daemon-stops"}
    assert "Bad TaskPluginParam: Sched" in says[13]
    assert diagnosis.unread == ()


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        (["slurm.conf: AccountingStorageTRES=gres/gpu"], "tres-untracked slurm.conf:11"),
        ([DATABASE, BILLED], "tres-untracked slurm.conf:10"),
        (["SlurmctldHost=head.invalid -> #"], "daemon-stops"),
        (["slurm.conf: SlurmctldHost=b\nSallocDefaultCommand=sh"], "daemon-stops slurm.conf:12"),
        (
            ["slurm.conf: PreemptType=preempt/partition_prio\nPreemptMode=SUSPEND"],
            "daemon-stops slurm.conf:12",
        ),
        (["slurm.conf: NodeName=b2"], "duplicate-node slurm.conf:11"),
    ],
)
def test_one_fault_gives_one_finding(edited, edits, expected):
    found = listed(loaded(edited(*edits)))
    assert [each for each in found if "gpus-unaccounted" not in each] == [f"error {expected}"]


@pytest.mark.parametrize(
    ("setting", "is_at_fault"),
    [
        ("AccountingStorageEnforce=limits,qoss", True),
        ("DebugFlags=Gress", True),
        ("AccountingStorageEnforce=limits,qos", False),
        ("MaxDBDMsgs=50000", False),
        ("BcastExclude=/opt/lib", False),
        ("MCSPlugin=mcs/user\nMCSParameters=enforced", False),
    ],
)
def test_a_value_that_slurm_gives_up_on_hides_no_other_fault(edited, setting, is_at_fault):
    """The sound values are refused only once they have been made neutral."""
    removed = "slurm.conf: AccountingStoreJobComment=YES"
    diagnosis = loaded(edited(DATABASE, removed, f"slurm.conf: {setting}", TRACKED))
    expected = [f"error daemon-stops slurm.conf:{line}" for line in (12, 13)[: 1 + is_at_fault]]
    assert (sorted(listed(diagnosis)), diagnosis.unread) == (expected, ())


def test_of_a_refused_list_the_member_at_fault_is_named(edited):
    diagnosis = loaded(edited("slurm.conf: PrologFlags=Alloc,Sereal"))
    assert listed(diagnosis) == ["error daemon-stops slurm.conf:11"]
    assert "Invalid PrologFlag: Sereal" in diagnosis.findings[0].slurm_says


def test_what_a_build_lacks_is_blamed_on_the_build():
    said = "error: X11 is not built in", "fatal: PrologFlags invalid: Alloc,X11"
    complaint = complaints.of_parsing(daemons.Outcome(True, said))
    assert "This build of Slurm lacks it" in complaints.finding(complaint, None, "slurmd").fix
    assert complaints.of_parsing(daemons.Outcome(True, ("error: other", said[1]))) == said[1]


def test_a_line_of_gres_conf_that_only_some_releases_stop_on(edited):
    last = "Name=gpu File=/dev/nvidia2 Flags=nvidia_gpu_env,explicit"
    diagnosis = loaded(edited(f"[0-2] -> [0-1] Flags=nvidia_gpu_env\n{last}"))
    stops = diagnosis.version >= (23, 2)
    assert listed(diagnosis) == ["error daemon-stops gres.conf:2"] * stops


def test_without_that_releases_daemons_the_verdict_says_so(edited, doctor):
    other = OLDEST if programs.provide().version[:2] != OLDEST[:2] else NEWEST
    result = doctor("--conf", edited("slurm.conf: Misspelt=1"), "--slurm-version", other)
    assert result.exit_code == 0
    assert "\nunread: the daemons of Slurm" in result.stdout
    assert "\nHealthy as far as read" in result.stdout


def test_daemons_that_cannot_run_are_not_the_sites_fault(edited):
    real = programs.provide()
    broken = replace(real, paths={**real.paths, "slurmctld": Path("/bin/false")})
    diagnosis = diagnose.of_files(edited(), None, broken)
    assert listed(diagnosis) == []
    assert "has not read all of the files" in diagnosis.unread[0]


def test_the_copy_runs_calls_and_writes_nothing_of_the_sites(edited, tmp_path, monkeypatch):
    script = tmp_path / "theirs"
    script.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    script.chmod(0o755)
    seen = []
    text = daemons._text
    monkeypatch.setattr(daemons, "_text", lambda lines: seen.append(text(lines)) or seen[-1])
    with socket.create_server(("127.0.0.1", 0)) as host:
        port = host.getsockname()[1]
        paths = (
            "Prolog", "PrologSlurmctld", "HealthCheckProgram", "SlurmctldPrimaryOnProg", "MailProg",
            "SlurmctldLogFile", "SlurmSchedLogFile", "StateSaveLocation", "SlurmctldPidFile",
            "JobCompLoc", "PlugStackConfig", "SchedulerParameters", "ProgramOfTomorrow",
        )  # fmt: skip
        ports = ("AccountingStoragePort", "SlurmdPort", "SlurmctldPort", "PortOfTomorrow")
        folder = edited(
            DATABASE,
            *(f"slurm.conf: {key}={script}" for key in paths),
            *(f"slurm.conf: {key}={port}" for key in ports),
            "slurm.conf: AccountingStorageHost=localhost\nJobCompType=jobcomp/script",
            "slurm.conf: JobSubmitPlugins=theirs\nSchedulerType=sched/theirs",
            f"Gres=gpu:3 -> Gres=gpu:3 NodeAddr=localhost,localhost,localhost Port={port}",
            f"cgroup.conf: CgroupMountpoint={tmp_path}/theirs.d\nKeyOfTomorrow={script}",
            f"/dev/nvidia -> {script}",
        )
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        assert loaded(folder).unread == ()
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    copies = "".join(seen)
    assert "ProgramOfTomorrow" in copies
    theirs = (
        str(tmp_path),
        str(port),
        "sched/theirs",
        '="theirs',
        "localhost",
        "invalid",
        "jobcomp/",
    )
    assert [words for words in theirs if words in copies] == []


def test_a_plugin_of_the_sites_is_never_opened(edited, tmp_path):
    """Slurm would stop on this one, which is no library."""
    plugins = tmp_path / "lib/slurm"
    shutil.copytree(
        folder_of(programs.provide()),
        plugins,
        copy_function=lambda a, b: Path(b).symlink_to(a),
    )
    (plugins / "gres_theirs.so").write_text("no library")
    used = replace(programs.provide())
    vars(used)["plugin_dir"] = plugins
    diagnosis = diagnose.of_files(edited("GresTypes=gpu -> GresTypes=gpu,theirs"), None, used)
    assert (listed(diagnosis), diagnosis.unread) == ([], ())


def test_a_daemon_can_reach_neither_the_systems_log_nor_a_name_server():
    probe = "import socket; socket.socket(); print('stream'); socket.socket(type=socket.SOCK_DGRAM)"
    argv = [sys.executable, no_datagrams.__file__, sys.executable, "-c", probe]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.stdout, "PermissionError" in result.stderr) == ("stream\n", True)


def test_a_gres_conf_that_is_another_nodes_is_not_loaded_for_this_one(edited):
    other = "slurm.conf: NodeName=c1 CPUs=8 RealMemory=9000 Gres=gpu:4,mps:200"
    edits = "GresTypes=gpu -> GresTypes=gpu,mps", "gpu:3 -> gpu:3,mps:600", "=b[1-3] D -> =ALL D"
    diagnosis = loaded(edited(*edits, other, "gres.conf: Name=mps Count=600"))
    assert (diagnosis.verdict, diagnosis.unread) == ("healthy", ()), listed(diagnosis)


def test_hundreds_of_nodes_with_a_line_each_are_all_read(edited):
    lines = "\n".join(f"NodeName=b{n} Name=gpu File=/dev/nvidia[0-2]" for n in range(1, 301))
    many = "NodeName=b[1-3] -> NodeName=b[1-300]", "=b[1-3] D -> =ALL D"
    diagnosis = loaded(edited(*many, f"Name=gpu File=/dev/nvidia[0-2] -> {lines}"))
    assert (listed(diagnosis), diagnosis.unread) == ([], ())


def test_the_credentials_of_auth_slurm_need_no_file_of_their_own(edited):
    has_it = (folder_of(programs.provide()) / "auth_slurm.so").exists()
    found = listed(loaded(edited("slurm.conf: CredType=cred/slurm")))
    assert found == ["warning no-such-plugin slurm.conf:11"] * (not has_it)
