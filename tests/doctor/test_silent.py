"""What Slurm accepts in silence, and sound files that look like faults."""

import json

import pytest

from atf.cluster.polling import happens
from atf.cluster.shape import NodeShape, Shape
from atf.conf.siteconf import SiteConf
from atf.doctor import access, diagnose
from atf.sandbox import programs
from atf.sandbox.provider import Sandbox
from atf.slurm.releases import NEWEST, has_plugin
from tests.doctor.conftest import listed

NO_DEFAULT = "DefMemPerCPU=500 -> #"
WHOLE = "Default=YES -> OverSubscribe=EXCLUSIVE"
NO_MEMORY = " RealMemory=24000 -> "
ONLY_FIRST = "Name=gpu File -> NodeName=b1 Name=gpu File"
GPUS = "Name=gpu File=/dev/nvidia[0-2]"
SHARED = "GresTypes=gpu -> GresTypes=gpu,mps", "gpu:3 -> gpu:3,mps:300"


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        (["ConstrainDevices=yes -> ConstrainDevices=no"], "warning unconfined cgroup.conf:1"),
        (["ConstrainDevices=yes -> "], "warning unconfined slurm.conf:4"),
        (["task/cgroup -> task/affinity"], "warning unconfined slurm.conf:4"),
        (["cgroup.conf: CgroupPlugin=disabled"], "error cgroup-disabled cgroup.conf:2"),
        (["cgroup.conf: ConstrainCores yes"], "error syntax cgroup.conf:2"),
        (["gpu:3 -> gpu:no_consume:3"], "warning no-consume slurm.conf:9"),
        (["Nodes=b[1-3] -> Nodes=b[1-2]"], "warning no-partition slurm.conf:9"),
        (["Default=YES -> State=DOWN"], "warning no-partition slurm.conf:9"),
        (["PartitionName -> #"], "error no-partition slurm.conf:9"),
        (["Nodes=b[1-3] -> Nodes=c", "slurm.conf: NodeName=c"], "error no-partition slurm.conf:9"),
        (["PartitionName -> MaxNodeCount=9\n#"], "warning no-partition slurm.conf:9"),
        (["[0-2] -> [0-2] Cores=3-5,"], "error cores-part-socket gres.conf:1"),
        (["CoresPerSocket=3 -> CoresPerSocket=1"], "warning too-few-cpus slurm.conf:9"),
        ([NO_DEFAULT], "warning no-memory-default slurm.conf:6"),
        (
            [NO_DEFAULT, "SelectTypeParameters=CR_Core_Memory -> #"],
            "warning no-memory-default slurm.conf:1",
        ),
        ([*SHARED, "PerCPU=500 -> PerGPU=500"], "warning no-memory-default slurm.conf:7"),
        ([NO_DEFAULT, NO_MEMORY], "warning no-real-memory slurm.conf:9"),
        ([NO_MEMORY], "error no-real-memory slurm.conf:9"),
        (["PerCPU=500 -> PerCPU=13000"], "error default-too-large slurm.conf:7"),
        (["PerCPU=500 -> PerNode=24001"], "error default-too-large slurm.conf:7"),
        (["PerCPU=500 -> PerGPU=9000"], "warning default-too-large slurm.conf:7"),
        (["Default=YES -> DefMemPerGPU=25000"], "error default-too-large slurm.conf:10"),
        (["slurm.conf: DefCpuPerGPU=13"], "error default-too-large slurm.conf:11"),
        (["slurm.conf: DefCpuPerGPU=6"], "warning default-too-large slurm.conf:11"),
        (
            ["gres.conf: NodeName=b1 AutoDetect=nvidia\nNodeName=b[1-2] AutoDetect=off"],
            "error autodetect-conflict gres.conf:3",
        ),
        ([ONLY_FIRST, f"gres/b2.conf: {GPUS}"], "error no-gpu-line slurm.conf:9"),
    ],
)
def test_one_fault_gives_one_finding_at_its_line(edited, edits, expected):
    assert listed(diagnose.of_files(edited(*edits), NEWEST)) == [expected]


@pytest.mark.parametrize("cores", ["0-2,", "[0-2,]", "1,,2"])
def test_nothing_after_a_comma_is_the_first_core(edited, cores):
    assert listed(diagnose.of_files(edited(f"[0-2] -> [0-2] Cores={cores}"), NEWEST)) == []


def test_a_running_cluster_may_have_partitions_that_are_in_no_file(edited):
    site = SiteConf.read(edited("PartitionName -> #"))
    assert [it.severity for it in access.check(site, NEWEST, is_running=True)] == ["warning"]


@pytest.mark.parametrize(
    "edits",
    [
        [],
        [NO_DEFAULT, WHOLE],
        [*SHARED, "PerCPU=500 -> PerGPU=500", WHOLE],
        [NO_DEFAULT, "CR_Core_Memory -> CR_Core", NO_MEMORY],
        [NO_DEFAULT, "gpu:3 -> gpu:1", "[0-2] -> 0"],
        ["PerCPU=500 -> PerCPU=99000", "Default=YES -> DefMemPerNode=8000"],
        ["slurm.conf: NodeName=cpu1"],
        [
            "slurm.conf: NodeName=cpu1",
            f"{GPUS} -> NodeName=b[1-3] {GPUS}\nNodeName=cpu1 Name=gpu Count=0",
        ],
        ["NodeName=b[1-3] -> NodeName=localhost", "Nodes=b[1-3] -> Nodes=ALL"],
        [ONLY_FIRST, f"gres.conf.b2: {GPUS}", f"nodes/b3/gres.conf: {GPUS}"],
    ],
)
def test_sound_files_raise_no_alarm(edited, edits):
    assert listed(diagnose.of_files(edited(*edits), NEWEST)) == []


def test_a_file_that_fits_other_nodes_may_be_theirs_alone(edited):
    other = "NodeName=c1 CPUs=8 RealMemory=9000 Gres=gpu:4\nPartitionName=c Nodes=c1"
    found = diagnose.of_files(edited(f"slurm.conf: {other}"), NEWEST)
    assert listed(found) == ["warning too-few-files gres.conf:1"]
    shared = edited(f"slurm.conf: {other}\nSlurmctldParameters=enable_configless")
    assert listed(diagnose.of_files(shared, NEWEST)) == ["error too-few-files gres.conf:1"]


def test_slurm_does_with_each_default_what_the_doctor_says():
    said = {
        "DefMemPerCPU=1000": None,
        "DefMemPerCPU=3000": "warning",
        "DefMemPerCPU=5000": "error",
        "DefMemPerGPU=4000 DefMemPerCPU=1": None,
        "DefMemPerGPU=9000": "error",
        "DefMemPerNode=5000": "warning",
        "DefMemPerCPU=3000 DefCpuPerGPU=4": "error",
        "DefMemPerCPU=1 DefCpuPerGPU=6": "warning",
        "DefMemPerCPU=1 DefCpuPerGPU=12": "error",
        "MaxMemPerCPU=1000": "warning",
        "LLN=NO": "warning",
    }
    node = NodeShape(count=1, gres="gpu:2", cpus=8, threads=2, memory=8000)
    lines = [f"PartitionName=p{at} Nodes=n1 {text}" for at, text in enumerate(said)]
    with Sandbox(
        Shape((node,), {"SelectTypeParameters": "CR_Core_Memory"}, partitions=lines)
    ) as box:
        conf = (box.path / "slurm.conf").read_text().partition("PartitionName=")[0]
        for at, (text, severity) in enumerate(said.items()):
            ask = ["salloc", "--no-shell", "--immediate", "--gres=gpu:1", f"--partition=p{at}"]
            started = sum(box.slurm.run(ask).ok for _ in range(2))
            box.slurm.run(["scancel", f"--partition=p{at}"])
            assert happens(lambda: not box.slurm.query("squeue", "--noheader"), 30)
            (box.path / "one.conf").write_text(conf + lines[at])
            found = diagnose.of_files(box.path / "one.conf").findings
            found = [f.severity for f in found if "default" in f.id] or [None]
            assert (found, ["error", "warning", None][started]) == ([severity], severity), text


def jobs_at_once(box, *options):
    ask = ["salloc", "--no-shell", "--immediate", *options]
    return sum(box.slurm.run(ask).ok for _ in range(3))


@pytest.mark.parametrize(("per_cpu", "jobs"), [("", 1), ("10", 3)])
def test_a_default_for_each_gpu_gives_shares_none(per_cpu, jobs):
    settings = {"DefMemPerGPU": "10", "DefMemPerCPU": per_cpu}
    settings["SelectTypeParameters"] = "CR_Core_Memory"
    with Sandbox(Shape((NodeShape(count=1, gres="gpu:1,mps:100", cpus=4),), settings)) as box:
        assert jobs_at_once(box, "--gres=mps:1") == jobs
        found = [f.id for f in diagnose.of_files(box.path).findings]
    assert ("no-memory-default" in found) == (jobs < 3)


@pytest.mark.parametrize(
    ("plugin", "unit", "cores", "jobs"),
    [
        ("cons_res", "CR_Core", "0", 1),
        ("cons_res", "CR_CPU", "0-1", 2),
        ("cons_res", "CR_Core", "0-2", 3),
        ("cons_tres", "CR_Core", "0", 3),
    ],
)
def test_gpus_that_are_kept_to_too_few_cores(plugin, unit, cores, jobs):
    if not has_plugin(programs.provide().version, "select/cons_res"):
        pytest.skip("this Slurm has no select/cons_res")
    line = f"Name=gpu File={{dev}}/gpu[0-2] Cores={cores}"
    node = NodeShape(count=1, gres="gpu:3", cpus=8, threads=2, gres_conf=[line])
    settings = {"GresTypes": "gpu", "SelectType": f"select/{plugin}", "SelectTypeParameters": unit}
    with Sandbox(Shape((node,), settings)) as box:
        assert jobs_at_once(box, "--gres=gpu:1") == jobs
        found = [f.id for f in diagnose.of_files(box.path).findings]
    assert ("too-few-cpus" in found) == (jobs < 3)


def test_known_defects_are_one_line_unless_harmful_or_asked_for(edited, doctor):
    folder = edited("GresTypes=gpu -> GresTypes=gpu,mps", "gpu:3 -> gpu:3,mps:300")

    def ids(*options):
        result = doctor("--conf", folder, "--slurm-version=22.05", "--json", *options)
        report = json.loads(result.stdout)
        return [{each["id"][7:] for each in report[key]} for key in ("findings", "defects")]

    harmful, others = ids()
    assert "shared-gpu-granted-whole" in harmful
    assert "step-gres-none-refused" in others
    assert ids("--accept-defect=shared-gpu-granted-whole")[0] == harmful - {
        "shared-gpu-granted-whole"
    }
    assert (
        ids("--accept-defect=all") == ids("--accept-defect=none")[::-1] == [set(), harmful | others]
    )
    brief, full = (
        doctor("--conf", folder, "--slurm-version=22.05", *it).stdout for it in ([], ["--defects"])
    )
    assert ("step-gres-none-refused" in brief, "step-gres-none-refused" in full) == (False, True)
    assert f"can meet: {len(others)}; see --defects" in brief


@pytest.mark.parametrize(("typed", "meant"), [("26.05", "26.05.5"), ("24.11.0", "24.11.0")])
def test_a_series_means_its_latest_release(edited, doctor, typed, meant):
    assert f"for Slurm {meant}\n" in doctor("--conf", edited(), "--slurm-version", typed).stdout


@pytest.mark.parametrize("version", ["20.11", "25.02", "30.05"])
def test_an_unknown_release_is_said_to_be_unknown(edited, doctor, version):
    assert "that atf knows" in doctor("--conf", edited(), "--slurm-version", version).stdout
