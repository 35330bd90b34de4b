"""The pure rules about cards."""

import pytest

from atf import Node
from atf.gpu import files, promises
from atf.gpu.asking import Seen, Sight, parse_listing
from atf.rules.observations import Card
from atf.slurm.records import NodeRecord


def node(name="n1", gres="gpu:2"):
    return Node(NodeRecord({"NodeName": name, "Gres": gres}))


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
        ("ampere", "NVIDIA H100 80GB HBM3", False),
        ("gpu2", "NVIDIA A2", False),
        ("a100", "NVIDIA PG509-210", False),
    ],
)
def test_type_is_held_only_to_what_it_says_of_a_model(gres_type, name, is_wrong):
    assert promises.contradicts(gres_type, name) == is_wrong


@pytest.mark.parametrize(
    ("listing", "why"),
    [
        ("c3 /dev/nvidia0\nc3 /dev/nvidia1\n", None),
        ("1 /dev/nvidia0\n", "stand-in devices"),
        ("e2 /dev/dri/renderD128\n", "AMD's or Intel's"),
        ("", "no driver"),
    ],
)
def test_only_nvidias_device_files_are_asked(listing, why):
    found = files.why_no_card(node(), files.parse_survey(listing))

    assert found is None if why is None else found.endswith(why)


@pytest.mark.parametrize(("cpus", "faults"), [([1, 3], 0), ([2], 1), ([1, 2], 1)])
def test_task_must_run_on_the_socket_of_its_card(cpus, faults):
    sight = Sight([Seen("GPU-a", "H100", near_cpus="1,3")], cpus=cpus)
    grant = promises.Grant("job 1", node(), (0,), None, sight)

    assert len(list(promises.socket_faults(grant, {0: 0, 1: 1, 2: 0, 3: 1}))) == faults


def test_odd_one_out_is_named_among_like_nodes_only():
    nodes = {name: node(name) for name in ("n1", "n2", "n3")} | {"m1": node("m1", "gpu:1")}
    cards = [Card("m1", 0, "u", "T4", 15360, "470.1")]
    for name in ("n1", "n2", "n3"):
        for gpu in (0, 1):
            megabytes = 40960 if (name, gpu) == ("n2", 1) else 81920
            cards.append(Card(name, gpu, "u", "A100", megabytes, "535" if name == "n3" else "550"))

    assert list(promises.odd_ones(cards, nodes)) == [
        "odd one out: n2 GPU 1 has the memory 40 GiB, where 5 of 6 like GPUs have 80 GiB",
        "odd one out: n3 has the driver 535, where 4 of 6 like GPUs have 550",
    ]


def test_listing_of_whole_cards_beside_mig_slices_is_read_by_the_variable():
    listing = (
        "GPU 0: NVIDIA A100 (UUID: GPU-a)\nGPU 1: NVIDIA A100 (UUID: GPU-b)\n"
        "  MIG 1g.5gb      Device  0: (UUID: MIG-c)\n  MIG 1g.5gb      Device  1: (UUID: MIG-d)\n"
    )
    sight = parse_listing(listing, "0,MIG-d", reach=True)

    assert list(map(str, sight.cards)) == ["NVIDIA A100 (GPU-a)", "NVIDIA A100 MIG 1g.5gb (MIG-d)"]
    assert [card.uuid for card in sight.reach] == ["GPU-a", "MIG-c", "MIG-d"]
