"""`atf doctor --conf`. These need no Slurm."""

import json
from pathlib import Path

import pytest

from atf.conf.siteconf import SiteConf
from atf.doctor import diagnose, files, machine
from atf.slurm.version import Version
from tests.doctor.conftest import listed

GPUS = "Name=gpu File=/dev/nvidia[0-1]"
ONE, OTHER = "Name=gpu File=/dev/nvidia0", "Name=gpu File=/dev/nvidia1"
NEWEST = ("--slurm-version", "26.05.5")


def found(folder, version="26.05.5"):
    findings = diagnose.of_files(folder, Version.parse(version)).findings
    return [
        f"{f.severity} {f.id} {f.place.path.name}:{f.place.line}"
        for f in findings
        if not f.id.startswith("defect:")
    ]


@pytest.mark.parametrize("version", ["22.05.8", "24.11.5", "26.05.5"])
def test_the_sample_site_is_healthy(site, version):
    assert found(site, version) == []


@pytest.mark.parametrize(
    ("node", "gres"),
    [
        ("Gres=gpu:2", f"{GPUS} Type=a100"),
        ("Gres=gpu:2,mps:200", GPUS),
        ("Gres=gpu:2,mps:200", f"{GPUS}\nName=mps Count=200 File=/dev/nvidia[0-1] Cores=0"),
        ("Gres=gpu:3090:2", f"{GPUS} Type=3090 Cores=0-7"),
        ("Gres=gpu", ONE),
        ("Gres=gpu:a100:8", "AutoDetect=nvidia"),
        ("Gres=gpu:2", f"AutoDetect=nvml\nNodeName=g[1-2] AutoDetect=off {GPUS}"),
        ("Gres=gpu:2", f"{ONE} Links=-1,2 Flags=amd_gpu_env\n{OTHER} Links=2,-1"),
    ],
)
def test_sound_forms_raise_no_alarm(write, node, gres):
    assert found(write(node, gres)) == []


@pytest.mark.parametrize(
    ("node", "gres", "expected"),
    [
        ("Gres=gpu:2", None, "error no-gpu-line slurm.conf:4"),
        ("Gres=gpu:2", "# GPUs\nName=gpu Count=2", "error no-file gres.conf:2"),
        ("", GPUS, "error not-declared slurm.conf:4"),
        ("", "AutoDetect=nvidia", "error not-declared slurm.conf:4"),
        ("Gres=gpu:2x", GPUS, "error bad-gres slurm.conf:4"),
        ("Gres=GPU:2", GPUS, "error not-in-grestypes slurm.conf:4"),
        ("Gres=gpu:1", GPUS, "warning unused-gpus gres.conf:1"),
        ("Gres=gpu:a:1,gpu:1", GPUS, "error mixed-types slurm.conf:4"),
        ("Gres=gpu:2", f"{ONE} Type=a\n{OTHER}", "error mixed-types gres.conf:2"),
        ("Gres=gpu:1", "Name=gpu MultipleFiles=/dev/nvidia0", "error file-keys gres.conf:1"),
        ("Gres=gpu:2", f"{ONE}\n{OTHER} Flags=amd_gpu_env", "error env-flags gres.conf:2"),
        ("Gres=gpu:2", f"{GPUS} Flags=nvidia_env", "warning unknown-flag gres.conf:1"),
        ("Gres=gpu:2", f"{GPUS} Links=-1,1", "warning links gres.conf:1"),
        ("Gres=gpu:2", f"{GPUS} Cores=3-0", "error cores-syntax gres.conf:1"),
        ("CPUs=8 Gres=gpu:2", f"{GPUS} Cores=0-3", "warning cores-some-sockets gres.conf:1"),
        ("Gres=gpu:2", f"{GPUS}\nNodeName=g01 {ONE}", "warning unknown-node gres.conf:2"),
        ("Gres=gpu:2", f"{GPUS}\nName=bandwidth", "warning line-ignored gres.conf:2"),
        ("Gres=gpu:2", "AutoDetect=cuda", "error autodetect-unavailable gres.conf:1"),
        ("Gres=gpu:1", "Name=gpu File=/dv/nvidia0", "warning file-missing gres.conf:1"),
    ],
)
def test_one_fault_gives_one_finding_at_its_line(write, node, gres, expected):
    assert found(write(node, gres)) == [expected]


@pytest.mark.parametrize(
    ("select", "version", "expected"),
    [
        ("SelectType=select/cons_res", "22.05", ["warning select-type slurm.conf:3"]),
        ("SelectType=select/cons_res", "24.11", ["error select-type slurm.conf:3"]),
        ("SelectTypeParameters=CR_Core,LL_SHARED_GRES", "24.11", []),
        (
            "SelectTypeParameters=CR_Core,LL_SHARED_GRES",
            "22.05",
            ["error too-new slurm.conf:3", "warning select-type slurm.conf:1"],
        ),
    ],
)
def test_settings_by_version(write, select, version, expected):
    assert found(write("Gres=gpu:2", GPUS, "gpu", select), version) == expected


def test_a_node_defined_twice(write):
    folder = write("Gres=gpu:2", GPUS, more="NodeName=g2 CPUs=2 RealMemory=9 Gres=gpu:2")
    assert found(folder) == ["error duplicate-node slurm.conf:5"]


def test_the_silent_fault_is_one_only_where_the_line_names_the_node(write):
    cpu_node = "NodeName=c1"
    assert found(write("Gres=gpu:2", GPUS, more=cpu_node)) == []
    named = write("Gres=gpu:2", f"NodeName=g[1-2],c1 {GPUS}", more=cpu_node)
    assert found(named) == ["error not-declared slurm.conf:5"]


def test_a_finding_names_only_the_nodes_it_concerns(write):
    folder = write("Gres=gpu:2", f"NodeName=g1 {GPUS}\nNodeName=g2 {ONE}")
    finding = diagnose.of_files(folder).findings[0]
    assert (finding.id, finding.nodes) == ("too-few-files", ("g2",))


@pytest.mark.parametrize(("version", "code"), [("22.05", 0), ("24.11", 1)])
def test_asking_about_an_upgrade(write, doctor, version, code):
    result = doctor("--conf", write("Gres=gpu:2", f"{GPUS} Cores=0-1"), "--slurm-version", version)
    assert result.exit_code == code
    assert "cores-part-socket\n  nodes: g[1-2]\n" in result.stdout
    assert "(Cores=0-3)" in result.stdout


@pytest.mark.parametrize("version", ["24", "2411", "24.13", "v24.11x"])
def test_a_version_that_is_none(site, doctor, version):
    result = doctor("--conf", site, "--slurm-version", version)
    assert result.exit_code == 2
    assert "such as 24.11" in result.output


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ("Include slurm.conf", "form a loop"),
        ("Include absent.conf", "absent.conf, included at"),
        ("NodeName=n[1-9999]x[1-9999]", "more than 65,536 names"),
    ],
)
def test_what_cannot_be_read_is_no_verdict(write, doctor, more, why):
    result = doctor("--conf", write("Gres=gpu:2", GPUS, more=more), "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"]) == (2, "could-not-check")
    assert why in report["unchecked"][0]


def test_an_empty_folder_and_a_site_without_gpus_are_no_verdict(write, doctor, tmp_path):
    assert doctor("--conf", tmp_path).exit_code == 2
    assert doctor("--conf", write("", None)).exit_code == 2


def test_many_of_a_kind_are_cut_short_but_not_in_json(write, doctor):
    nodes = "\n".join(f"NodeName=x{number} Gres=gpu:{number}" for number in range(3, 32))
    folder = write("Gres=gpu:2", None, more=nodes)
    assert "error: 20 more of no-gpu-line" in doctor("--conf", folder, *NEWEST).stdout
    findings = json.loads(doctor("--conf", folder, "--json", *NEWEST).stdout)["findings"]
    assert [finding["id"] for finding in findings].count("no-gpu-line") == 30


def test_a_fault_that_many_lines_repeat_is_said_once(write, doctor):
    lines = "\n".join(f"NodeName=x{n} Name=gpu Type=a File=/dev/nvidia[0-1]" for n in range(30))
    folder = write("", lines, more="NodeName=x[0-29] CPUs=4 RealMemory=9 Gres=gpu:b:2")
    findings = json.loads(doctor("--conf", folder, "--json", *NEWEST).stdout)["findings"]
    (fault,) = (each for each in findings if each["id"] == "type-mismatch")
    assert (fault["line"], len(fault["more_lines"]), len(fault["nodes"])) == (1, 29, 30)
    assert "gres.conf:4 and 26 more lines" in doctor("--conf", folder, *NEWEST).stdout


FOUR_CARDS = "\n".join(f"fake_gpus.conf: a|12|0-5|(null)|/dev/nvidia{n}" for n in range(4))


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        (["proctrack/cgroup -> proctrack/linuxproc"], ["warning orphans-keep-gpus slurm.conf:3"]),
        (
            ["slurm.conf: AccountingStorageType=accounting_storage/slurmdbd"],
            ["warning gpus-unaccounted slurm.conf:11"],
        ),
        (
            ["Default=YES -> DefCpuPerGPU=4 MaxCPUsPerNode=2"],
            ["error default-too-large slurm.conf:10"],
        ),
        (
            ["Name=gpu File=/dev/nvidia[0-2] -> AutoDetect=nvidia", *FOUR_CARDS.splitlines()],
            ["warning unused-gpus slurm.conf:9"],
        ),
        (
            ["GresTypes=gpu -> #", "nvidia[0-2] -> nvidia[0-1]"],
            ["error not-in-grestypes slurm.conf:9", "error too-few-files gres.conf:1"],
        ),
    ],
)
def test_faults_of_which_slurm_says_nothing(edited, edits, expected):
    assert listed(diagnose.of_files(edited(*edits), Version(26, 5, 5))) == expected


def test_cards_of_this_machine_that_gres_leaves_out(edited, monkeypatch, tmp_path):
    for name in ("nvidia0", "nvidia1", "nvidia2", "nvidia3", "nvidiactl"):
        (tmp_path / name).touch()
    monkeypatch.setattr(machine, "_DEV", tmp_path)
    monkeypatch.setattr(machine, "_own_names", lambda with_loopback: {"b2"})
    folder = edited("Name=gpu File=/dev/nvidia[0-2] -> AutoDetect=nvidia")
    (finding,) = diagnose.of_files(folder, Version(26, 5, 5)).findings
    assert (finding.nodes, "AutoDetect finds 4" in finding.cause) == (("b2",), True)


def test_json_keeps_to_format_1(write, doctor, monkeypatch):
    monkeypatch.chdir(write("Gres=gpu:a100:2", f"{GPUS} Type=v100"))
    seen = json.loads(doctor("--conf", ".", "--json", *NEWEST).stdout)
    sample = json.loads((Path(__file__).parent / "samples/doctor-v1.json").read_text())
    assert set(sample.pop("notes")) <= set(seen["notes"])
    assert {key: seen[key] for key in sample} == sample


@pytest.mark.parametrize(
    ("built", "expected"), [("nvml", []), ("generic", ["autodetect-unavailable"])]
)
def test_autodetect_is_judged_by_the_plugins_of_the_slurm_in_question(write, built, expected):
    folder = write("Gres=gpu:2", "AutoDetect=nvml")
    (folder / f"gpu_{built}.so").touch()
    findings = files.check(SiteConf.read(folder), Version.parse("24.11.5"), plugins=folder)
    assert [each.id for each in findings] == expected
