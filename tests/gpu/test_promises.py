"""The pure rules about cards."""

import os
import stat
import subprocess

import pytest

from atf import Node
from atf.cluster.request import Request
from atf.conf.gresconf import GresConf
from atf.errors import Wrong
from atf.gpu import amd
from atf.gpu.asking import parse_listing
from atf.jobs.devices import READABLE, Devices, parse_survey
from atf.rules import cards
from atf.rules.cards import names, risks
from atf.rules.cards.look import Look, Process, Seen, Sight, State, granted_uuids
from atf.rules.history import Hold
from atf.rules.view import View
from atf.slurm.gres import Allocation
from atf.slurm.records import NodeRecord

MIB = 2**20
CUDA, ROCR = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
CONFINED = {"taskplugin": "task/cgroup", "constraindevices": "yes"}


def node(name="n1", gres="gpu:2", conf=None, **config):
    return Node(NodeRecord({"NodeName": name, "Gres": gres}), config, conf)


@pytest.fixture
def conf(tmp_path):
    def read(text):
        (tmp_path / "gres.conf").write_text(text + "\n")
        return GresConf.read(tmp_path / "gres.conf")

    return read


def look(sight, on=None, gpu=0, kind=None, env=(), **more):
    """Of job 7, which was granted the card GPU-a."""
    on = on or node()
    allocation = Allocation(kind=kind, shares={gpu: 1}) if kind else Allocation((gpu,))
    view = View(on, 0, dict(env), in_step=False)
    hold = Hold("7", on, Request.of(), [view], allocation)
    return Look("job 7", hold, view, (gpu,), ("GPU-a",), sight, **more)


def of_a_card(name="H100", **state):
    return Sight([Seen("GPU-a", name)], states=[State("GPU-a", name, **state)])


def complaints(*looks):
    return " ".join(violation.text for violation in cards.violations(looks))


@pytest.mark.parametrize(
    ("gres_type", "name", "is_wrong"),
    [
        ("a100", "NVIDIA A100-SXM4-80GB", False),
        ("a100", "NVIDIA H100 80GB HBM3", True),
        ("h100", "NVIDIA H200", True),
        ("nvidia_h100_80gb_hbm3", "NVIDIA H100 80GB HBM3", False),
        ("a10", "NVIDIA A100-PCIE-40GB", True),
        ("a10", "NVIDIA A10G", False),
        ("a100_80gb", "NVIDIA A100-PCIE-40GB", True),
        ("teslav100", "Tesla V100S-PCIE-32GB", False),
        ("teslat4", "NVIDIA L4", True),
        ("l40s", "NVIDIA L40S", False),
        ("rtxa6000", "NVIDIA RTX A6000", False),
        ("rtx2080ti", "NVIDIA GeForce RTX 3090", True),
        ("a6000", "NVIDIA A40", True),
        ("h100", "NVIDIA GH200 480GB", False),
        ("gh200_96gb", "NVIDIA GH200 480GB", False),
        ("b200", "NVIDIA GB200", False),
        ("a100_1g.10gb", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", False),
        ("1g.10gb", "NVIDIA A100-SXM4-80GB MIG 3g.40gb", True),
        ("a100-10gb", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", False),
        ("l40s", "NVIDIA L40", True),
        ("l40", "NVIDIA L40S", False),
        ("a10g", "NVIDIA A10", True),
        ("v100s", "Tesla V100-SXM2-32GB", True),
        ("v100sxm2", "Tesla V100-SXM2-32GB", False),
        ("a6000", "NVIDIA RTX 6000 Ada Generation", True),
        ("rtx_6000_ada", "NVIDIA RTX A6000", True),
        ("rtx6000ada", "NVIDIA RTX 6000 Ada Generation", False),
        ("rtx2080ti", "NVIDIA GeForce RTX 2080 Ti", False),
        ("2080_ti", "NVIDIA GeForce RTX 2080 SUPER", True),
        ("3g.40gb", "NVIDIA A100-SXM4-80GB", True),
        ("a100_3g.39gb", "NVIDIA A100-SXM4-80GB MIG 3g.40gb", False),
        ("3g.20gb", "NVIDIA A100-SXM4-80GB MIG 3g.40gb", True),
        ("4g.39gb", "NVIDIA A100-SXM4-80GB MIG 3g.40gb", True),
        ("1g.10gb", "NVIDIA H100 80GB HBM3 MIG 1g.20gb", True),
        ("1g.10gb", "NVIDIA H100 80GB HBM3 MIG 1g.10gb+me", False),
        ("2c.3g.40gb", "NVIDIA A100-SXM4-80GB MIG 1c.3g.40gb", True),
        ("nvidia_h200_1g.18gb", "NVIDIA H200 MIG 1g.18gb", False),
        ("mi300x", "AMD Instinct MI300X", False),
        ("ampere", "NVIDIA H100 80GB HBM3", False),
        ("gpu2", "NVIDIA A2", False),
        ("a100", "NVIDIA PG509-210", False),
    ],
)
def test_type_is_held_only_to_what_it_says_of_a_model(gres_type, name, is_wrong):
    assert names.contradicts(gres_type, name) == is_wrong


@pytest.mark.parametrize(
    ("listing", "devices"),
    [
        ("c3 0 /dev/nvidia0\nc3 1 /dev/nvidia1\n", Devices.NVIDIA),
        ("1 3 /dev/nvidia0\n", Devices.STAND_INS),
        ("e2 80 /dev/dri/renderD128\n", Devices.DRM),
        ("", Devices.NONE),
    ],
)
def test_device_files_tell_cards_from_stand_ins(listing, devices):
    assert parse_survey(node(), listing).devices is devices


@pytest.mark.parametrize(
    ("line", "minors", "granted"),
    [
        ("Name=gpu File=/dev/nvidia[0-1]", (1, 0), ("second on the bus",)),
        ("AutoDetect=nvml", (1, 0), ("first on the bus",)),
        ("AutoDetect=nvidia", (1, 0), ("second on the bus",)),
        (None, (0, 1), ("first on the bus",)),
        (None, (1, 0), None),
    ],
)
def test_gpu_0_is_the_card_that_slurm_numbers_first(conf, line, minors, granted):
    states = [State("first on the bus", "", minors[0]), State("second on the bus", "", minors[1])]
    sight = Sight(states=states, uuids={state.minor: state.uuid for state in states})
    view = View(node(conf=line and conf(line)), 0, {CUDA: "0"}, in_step=False)

    assert granted_uuids(view, (0,), {"/dev/nvidia0": 0, "/dev/nvidia1": 1}, sight) == granted


SERVER = Process(5, 66 * MIB, name="nvidia-cuda-mps-server")


@pytest.mark.parametrize(
    ("used", "processes", "words"),
    [
        (74, [SERVER], ""),
        (74, [Process(5, 66 * MIB)], ""),
        (400, [Process(5, 390 * MIB, is_graphics=True, name="gnome-shell")], ""),
        (600, [Process(5, 520 * MIB, name="python3", job="7")], ""),
        (72206, [], "72,206 MiB are in use, by no process that NVML shows"),
        (72206, [Process(5, None)], "by process 5, which /proc does not show"),
        (9000, [Process(5, 8990 * MIB, is_graphics=True, name="sim")], "by sim (process 5"),
        (200, [SERVER, Process(6, None, name="a.out", user="eve", job="3")], "of eve, in job 3)"),
    ],
)
def test_whole_gpu_must_be_empty_but_for_an_idle_server(used, processes, words):
    sight = of_a_card(used=used * MIB, processes=processes)
    found = complaints(look(sight))

    assert words in found if words else not found
    assert complaints(look(sight, node(gres="gpu:2,shard:8"), kind="shard")) == ""


def test_file_cache_in_a_superchips_memory_is_no_leftover():
    assert complaints(look(of_a_card("NVIDIA GH200 480GB", used=9000 * MIB))) == ""


@pytest.mark.parametrize(
    ("state", "kind", "words"),
    [
        ({"has_remapping_failed": True}, None, "must be replaced"),
        ({"is_remapping_pending": True}, None, "remapping is pending"),
        ({"uncorrected_errors": 2}, None, "2 uncorrected ECC errors"),
        ({"compute_mode": "EXCLUSIVE_PROCESS"}, "shard", "only one of its shard jobs can compute"),
        ({"compute_mode": "EXCLUSIVE_PROCESS"}, "mps", ""),
        ({"compute_mode": "EXCLUSIVE_PROCESS"}, None, ""),
        ({"lanes": 8, "most_lanes": 16}, None, ""),
    ],
)
def test_card_that_cannot_serve_is_wrong(state, kind, words):
    found = complaints(look(of_a_card(**state), node(gres=f"gpu:2,{kind or 'mps'}:8"), kind=kind))

    assert words in found if words else not found


@pytest.mark.parametrize(("cpus", "is_wrong"), [([1, 3], False), ([2], True), ([1, 2], True)])
def test_task_must_run_on_the_socket_of_its_card(cpus, is_wrong):
    sight = Sight([Seen("GPU-a", "H100", near_cpus="1,3")], cpus=cpus)

    assert bool(complaints(look(sight, socket_of={0: 0, 1: 1, 2: 0, 3: 1}))) == is_wrong


def test_odd_one_out_is_named_among_like_nodes_only():
    looks = [look(Sight([Seen("u", "T4", 15360)], driver="470.1"), node("m1", "gpu:1"))]
    for on in map(node, ("n1", "n2", "n3")):
        for gpu in (0, 1):
            is_odd = (on.name, gpu) == ("n2", 1)
            card = Seen("GPU-a", "A100", 40960 if is_odd else 81920)
            state = State(
                "GPU-a", "A100", compute_mode="EXCLUSIVE_PROCESS" if is_odd else "DEFAULT"
            )
            driver = "535" if on.name == "n3" else "550"
            looks.append(look(Sight([card], states=[state], driver=driver), on, gpu))

    assert [text.removeprefix("odd one out: ") for text in risks.odd_ones(looks)] == [
        "n2 GPU 1 has the memory 40 GiB, where 5 of 6 like GPUs have 80 GiB",
        "n3 has the driver 535, where 4 of 6 like GPUs have 550",
        "n2 GPU 1 has the compute mode EXCLUSIVE_PROCESS, where 5 of 6 like GPUs have DEFAULT",
    ]


def test_mps_job_may_know_its_gpu_as_0_only_where_the_site_sets_up_a_daemon():
    env = {CUDA: "0", "SLURM_JOB_GPUS": "1", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50"}

    assert View(node(), 0, env, in_step=False).devices == (0,)
    assert View(node(prolog="/p"), 0, env, in_step=False).devices == (1,)
    assert View(node(), 0, {**env, "CUDA_MPS_PIPE_DIRECTORY": "/p"}, in_step=False).devices == (1,)


def test_detection_of_any_vendor_takes_the_variable_that_is_set(conf):
    on = node(conf=conf("AutoDetect=full"))

    assert View(on, 0, {ROCR: "1"}, in_step=False).devices == (1,)
    assert View(on, 0, {"SLURM_JOB_GPUS": "1"}, in_step=False).devices == ()
    with pytest.raises(Wrong):
        _ = View(on, 0, {CUDA: "x"}, in_step=False).devices


def test_partition_that_is_exclusive_by_topology_gives_whole_nodes():
    assert node(exclusive="TOPO", oversubscribe="NO").is_given_whole


def test_file_that_never_opens_does_not_count_as_barred(tmp_path):
    """As with the render node of an MI300's unused partition."""
    os.mknod(tmp_path / "renderD129", stat.S_IFSOCK | 0o666)
    argv = ["sh", "-c", READABLE, "sh", "renderD129", "gone"]

    assert subprocess.check_output(argv, cwd=tmp_path) == b"renderD129\n"


def kfd(*gpus):
    """A node of the CPU, and one for each pair of a render node and an id. None is barred."""
    lines = ["0/properties:simd_count 0"]
    for number, gpu in enumerate(gpus, 1):
        facts = gpu and ["simd_count 1216", f"drm_render_minor {gpu[0]}", f"unique_id {gpu[1]}"]
        lines += [f"{number}/properties:{fact}" for fact in facts or [" Operation not permitted"]]
    return "".join(f"/sys/class/kfd/kfd/topology/nodes/{line}\n" for line in lines)


def test_amd_cards_are_counted_also_where_a_cgroup_hides_them():
    on = node(gres="gpu:3", **CONFINED)
    view = View(on, 0, {ROCR: "0", CUDA: "0"}, in_step=False)
    sight = amd.parse(kfd(None, (136, 255)), view, {128}, reach=False)

    assert [card.uuid for card in sight.cards] == ["GPU-00000000000000ff"]
    assert "Slurm counts 3 GPUs, but the kernel has 2" in complaints(look(sight, on))
    assert list(risks.stacked_variables(look(sight, on, env=view.env))) == []
    assert amd.parse(kfd(), view, set(), reach=False) is None


def test_listing_of_whole_cards_beside_mig_slices_is_read_by_the_variable():
    listing = (
        "GPU 0: NVIDIA A100 (UUID: GPU-a)\nGPU 1: NVIDIA A100 (UUID: GPU-b)\n"
        "  MIG 1g.5gb      Device  0: (UUID: MIG-c)\n  MIG 1g.5gb      Device  1: (UUID: MIG-d)\n"
    )
    sight = parse_listing(listing, "0,MIG-d", reach=True)

    assert list(map(str, sight.cards)) == ["NVIDIA A100 (GPU-a)", "NVIDIA A100 MIG 1g.5gb (MIG-d)"]
    assert [card.uuid for card in sight.reach] == ["GPU-a", "MIG-c", "MIG-d"]
