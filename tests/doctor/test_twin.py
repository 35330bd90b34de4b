"""The twin of a site: what it takes over, what it leaves out, and that it runs."""

import pytest

from atf.conf.siteconf import SiteConf
from atf.errors import BadInput
from atf.sandbox.provider import Sandbox
from atf.sandbox.twin import likeness, twin_of
from atf.slurm import queries

GPUS = "Name=gpu File=/dev/nvidia[0-1]"


def test_two_nodes_of_each_gpu_shape_with_the_sites_scheduling(site):
    shape, _ = twin_of(site)
    nodes = [(n.count, n.gres, n.sockets, n.cpus, n.memory, n.features) for n in shape.nodes]
    assert nodes == [
        (2, "gpu:a100:4,shard:16", 2, 32, 128000, "gpu"),
        (2, "gpu:1g.10gb:2", 2, 32, 256000, "gpu,ib"),
    ]
    assert shape.nodes[0].gres_conf == (
        "Name=gpu Type=a100 File={dev}/gpu0,{dev}/gpu1 Cores=0-7",
        "Name=gpu Type=a100 File={dev}/gpu2,{dev}/gpu3 Cores=8-15",
    )
    assert shape.settings == {
        "GresTypes": "gpu,shard",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory",
        "SchedulerParameters": "bf_continue,bf_window=2880",
        "DefMemPerCPU": "2000",
    }
    assert shape.partitions == (
        "PartitionName=gpu Nodes=n[1-4] MaxTime=2-0 DefMemPerGPU=8000 Default=YES",
        "PartitionName=mig Nodes=n[3-4] MaxTime=2-0 MaxNodes=1",
    )


def test_what_is_left_out_is_listed_by_name_only(site):
    listed = "\n".join(twin_of(site).left_out)
    expected = [
        "r1g[01-04],r2g[01-04],r3g01", "cpu[001-100]", "Prolog", "JobSubmitPlugins", "Weight",
        "AccountingStoragePass", "SchedulerParameters=defer", "other GRES: scratch", "AllowQos",
        "partitions: cpu", "features: ib", "NodeSet",
    ]  # fmt: skip
    assert [words for words in expected if words not in listed] == []
    assert "not-to-be-shown" not in listed


def test_it_runs_and_nothing_of_the_site_is_touched(site, tmp_path):
    script = tmp_path / "script"
    script.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    script.chmod(0o755)
    keys = ("Prolog", "TaskProlog", "SrunProlog", "PrologSlurmctld", "HealthCheckProgram")
    with (site / "slurm.conf").open("a") as conf:
        conf.writelines(f"{key}={script}\n" for key in keys)
        conf.write(f"JobCompType=jobcomp/filetxt\nJobCompLoc={tmp_path}/completed\n")
    before = sorted(tmp_path.rglob("*"))
    with Sandbox(twin_of(site).shape) as sandbox:
        assert [node.trouble for node in queries.nodes(sandbox.slurm).values()] == [None] * 4
        job = ["srun", "--gres=gpu:a100:3", "printenv", "CUDA_VISIBLE_DEVICES"]
        assert len(sandbox.slurm.run(job).stdout.split(",")) == 3
        files = "".join(path.read_text() for path in sandbox.path.glob("*.conf"))
    assert sorted(tmp_path.rglob("*")) == before
    theirs = (str(tmp_path), ".invalid", "orion", "/dev/nvidia", "lua", "cgroup,", "r1g")
    assert [text for text in theirs if text in files] == []


@pytest.mark.parametrize(
    "setting",
    [
        "SelectType=select/../../site",
        "SchedulerType=sched/site",
        "SchedulerParameters=site_hook=/opt/site",
        'DefMemPerCPU="1 Prolog=/opt/site"',
        "SettingOfTomorrow=/opt/site",
        "GresTypes=gpu,site",
        'PartitionName=p Nodes=ALL MaxTime="1 AllocNodes=site"',
    ],
)
def test_only_known_keys_with_known_values_are_carried(write, setting):
    assert "site" not in repr(twin_of(write("Gres=gpu:2", GPUS, more=setting)).shape)


@pytest.mark.parametrize("value", ['"a File=/dev/site"', "{dev}/x", "a\\\\"])
def test_a_value_stays_a_value(write, value):
    with pytest.raises(BadInput, match=r"gres\.conf:1: a twin takes only"):
        twin_of(write("Gres=gpu:2", f"{GPUS} Type={value}"))


def test_detected_gpus_follow_slurm_conf(write):
    gres = "AutoDetect=rsmi\nName=mps Count=100 File=/dev/nvidia1"
    shape, left_out = twin_of(write("Gres=gpu:a:1,gpu:b:1,mps:100", gres))
    assert shape.nodes[0].gres_conf == (
        "Name=gpu Type=a File={dev}/gpu0 Flags=amd_gpu_env",
        "Name=gpu Type=b File={dev}/gpu1 Flags=amd_gpu_env",
        "Name=mps File={dev}/gpu1 Count=100",
    )
    assert any("AutoDetect finds on g[1-2]" in line for line in left_out)


def test_faults_and_slurms_own_defaults_are_carried_too(write):
    shape, _ = twin_of(write("Gres=gpu:2", "Name=gpu Count=2", select=""))
    assert (shape.nodes[0].gres_conf, shape.settings["SelectType"]) == (("Name=gpu Count=2",), "")


def test_a_twin_has_the_partitions_that_users_use_and_not_a_hidden_one_with_every_node(write):
    more = (
        "NodeName=h Gres=gpu:1\nPartitionName=admin Nodes=ALL Hidden=YES\n"
        "PartitionName=a Nodes=g[1-2] Exclusive=TOPO\nPartitionName=b Nodes=h Default=YES"
    )
    shape, _ = twin_of(write("Gres=gpu:2", GPUS, more=more))
    assert shape.partitions == (
        "PartitionName=b Nodes=n[3-4] Default=YES",
        "PartitionName=a Nodes=n[1-2] Exclusive=TOPO",
    )


def test_a_site_without_gpus_has_no_twin(write):
    with pytest.raises(BadInput, match="nothing to rehearse"):
        twin_of(write("", GPUS))


NO_GRES = "Name=gpu File=/dev/nvidia[0-2] -> "
THREE = "Name=gpu File={dev}/gpu0,{dev}/gpu1,{dev}/gpu2"
DYNAMIC = "NodeName=b[1-3] Sockets -> MaxNodeCount=9\nNodeSet=fast Feature=x\n#", "=b[1-3] -> =fast"


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        ([NO_GRES], "the gres.conf of b[1-3], which is not in the folder"),
        (["Name=gpu -> NodeName=b1 Name=gpu"], "the gres.conf of b[2-3], which is not"),
        ([" RealMemory=24000 -> "], "the 1 MB that b[1-3] have"),
        (DYNAMIC, "what dynamic nodes register with"),
    ],
)
def test_what_the_files_leave_unsaid_is_made_up_and_listed(edited, edits, said):
    shape, left_out = twin_of(edited(*edits))
    assert [(node.gres, node.gres_conf) for node in shape.nodes] == [("gpu:3", (THREE,))]
    assert shape.nodes[0].memory >= 24000
    assert shape.partitions == ("PartitionName=main Nodes=n[1-2] Default=YES",)
    assert [line for line in left_out if line.startswith(said)]


def test_each_node_gets_its_own_gres_conf(edited):
    own = "b2/gres.conf: Name=gpu File=/dev/nvidia[0-2] Cores=0-2"
    shape, _ = twin_of(edited(own))
    assert [node.gres_conf for node in shape.nodes] == [(THREE,), (f"{THREE} Cores=0-2",)]


def test_nodes_that_are_handed_the_controllers_files_have_no_other(edited):
    shape, _ = twin_of(edited(NO_GRES, "slurm.conf: SlurmctldParameters=enable_configless"))
    assert shape.nodes[0].gres_conf == ()


def test_accounting_is_the_twins_own_and_enforces_nothing(site):
    with (site / "slurm.conf").open("a") as conf:
        conf.write("AccountingStorageTRES=gres/gpu,license/theirs,gres/gpu:a100\n")
    settings = likeness(SiteConf.read(site), with_database=True).shape.settings
    assert {key: value for key, value in settings.items() if key.startswith("Acc")} == {
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "AccountingStorageTRES": "gres/gpu,gres/gpu:a100",
    }


@pytest.mark.parametrize(
    ("plugin", "lines", "kept"),
    [
        (
            "tree",
            "SwitchName=x Nodes=cpu1\nSwitchName=y Nodes=a[1-4]\nSwitchName=z Nodes=b[1-2]\n"
            "SwitchName=top Switches=x,y",
            "SwitchName=u1 Nodes=n1,n2\nSwitchName=u2 Nodes=n3,n4\nSwitchName=u3 Switches=u1\n",
        ),
        (
            "block",
            "BlockName=y Nodes=a[1-4]\nBlockName=z Nodes=b[1-2],cpu1\nBlockSizes=3",
            "BlockName=u1 Nodes=n1,n2\nBlockName=u2 Nodes=n3,n4\nBlockSizes=2\n",
        ),
        ("tree", "SwitchName=y Nodes=a[1-4]", None),
        ("block", "BlockName=y Nodes=a[1-4],b[1-2]\nBlockSizes=x", None),
    ],
    ids=["islands", "blocks", "a kind on no switch", "malformed"],
)
def test_topology_is_cut_down_to_the_stand_ins(tmp_path, plugin, lines, kept):
    nodes = "NodeName=a[1-4] Gres=gpu:2\nNodeName=b[1-2] Gres=gpu:1\nNodeName=cpu1"
    conf = f"GresTypes=gpu\nTopologyPlugin=topology/{plugin}\n{nodes}\nPartitionName=p Nodes=ALL\n"
    (tmp_path / "slurm.conf").write_text(conf)
    (tmp_path / "topology.conf").write_text(lines)

    shape, left_out = twin_of(tmp_path)

    assert shape.files.get("topology.conf") == kept
    assert ("TopologyPlugin" in shape.settings) == bool(kept)
    assert ("TopologyPlugin" in "".join(left_out)) != bool(kept)
