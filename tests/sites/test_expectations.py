"""site.toml: what `atf expect` writes holds, and a mistake in it names its line or key."""

from pathlib import Path

import pytest

from atf import BadInput, NodeShape, Sandbox, Shape
from atf.conf.expectations import Group, Policy, read
from atf.slurm.options import parse_options
from tests import harness
from tests.harness import ATF, ATTACH

SAMPLE = Path(__file__).parent / "samples/site-v1.toml"
MANY_GROUPS = "".join(f'[[nodes]]\nnames = "x{n}y[1-60000]"\ngpus = 1\n' for n in range(999))
MANY_OUT = "".join(f'"x{n}y[1-60000]" = "a"\n' for n in range(999))


def test_version_1_opens_whole():
    expect = read(SAMPLE)

    names, partitions = ("gpu01", "gpu02", "gpu03", "gpu04"), ("gpu", "debug")
    assert expect.groups == (
        Group(names, {"a100": 4}, 400, 0, partitions, True, "A100", (550, 54), True, True),
        Group(("mig1",), {"1g.10gb": 7, "a100": 1}),
    )
    assert (expect.cluster, expect.out) == ("orion", {"gpu03": "waits for a new board"})
    assert expect.policies == (
        Policy({"gres": "gpu:1"}, cpus=8, memory=65536),
        Policy({"exclusive": ""}, "no exclusive jobs", "not allowed"),
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [("\n", "\r\n"), ("version", "\ufeffversion"), ('"1g.10gb"', "1g.10gb"), ("64G", "64 GiB")],
)
def test_file_as_people_type_it_reads_the_same(tmp_path, old, new):
    (file := tmp_path / "site.toml").write_bytes(SAMPLE.read_text().replace(old, new).encode())

    assert {**vars(read(file)), "path": SAMPLE} == vars(read(SAMPLE))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "version = 2", "upgrade slurm-atf"),
        ("version = 1", "", "the key version is missing"),
        ("mps = 400", "mps 400", r"line 7"),
        ("mps = 400", 'mps = "400"', "nodes: entry 1: mps: expected a whole number"),
        ("real_cards", "real_card", "no key 'real_card'; did you mean real_cards"),
        ('"mig1"', '"gpu02"', "gpu02 is listed twice"),
        ('"mig1"', '"mig[1"', "entry 2: names: .*brackets"),
        ('"550.54"', "550.54", "min_driver: expected a version in quotes"),
        ('"64G"', '"lots"', "policy: entry 1: memory"),
        ('"--exclusive"', '"exclusive"', "request: cannot read 'exclusive'"),
        ("cpus = 8", 'refused = "no"', "either refused, or"),
        ("[out]", "#" * 2**20, "the limit is 1 MiB"),
        (
            "[out]",
            "".join(f'[[nodes]]\nnames="x{n}y[1-60000]"\ngpus=1\n' for n in range(999)) + "[out]",
            "131,072 names",
        ),
        (
            "[out]",
            "[out]\n" + "".join(f'"x{n}y[1-60000]"="a"\n' for n in range(999)),
            "131,072 names",
        ),
        ("real_cards = true", 'real_cards = "yes"', "real_cards: expected true or false$"),
        ("a100 = 4", "a100 = -4", "entry 1: gpus: expected a whole number"),
    ],
    ids=lambda text: text[:20],
)
def test_mistake_is_named(tmp_path, old, new, words):
    (file := tmp_path / "site.toml").write_text(SAMPLE.read_text().replace(old, new))

    with pytest.raises(BadInput, match=f"site.toml: .*{words}"):
        read(file)


@pytest.mark.parametrize(
    ("barred", "asked", "is_covered"),
    [
        ("", "-N1 -w n1", True),
        ("-n1", "--gres=none", True),
        ("-n1", "--gpus=1", False),
        ("--exclusive --gres=gpu:1", "--exclusive=user", True),
        ("--exclusive --gres=gpu:1", "--gres=gpu:1", False),
        ("--gres=gpu:9", "--gres=gpu:1", False),
        ("--gres=gpu:1", "--gpus-per-node=2", True),
        ("--gres=gpu:1", "--gres=gpu:a100:1", False),
        ("-N 2 --gres=gpu:1", "--nodes=1 --gres=gpu:1", False),
    ],
)
def test_policy_excuses_requests_of_its_kind_only(barred, asked, is_covered):
    assert Policy(parse_options(barred), refused="no").covers(parse_options(asked)) == is_covered


def test_cluster_is_what_it_wrote_until_it_changes(tmp_path):
    nodes = (NodeShape(1, ""), NodeShape(3, "gpu:1g.10gb:2,gpu:a100:1,shard:9"), NodeShape(1))
    check = [*ATF, "test", *ATTACH, "--atf-expect=site.toml", "test_expected.py"]
    with Sandbox(Shape(nodes)) as site:
        site.slurm.run(["scontrol", "update", "node=n3", "state=drain", 'reason=a "b" \\'])
        _, text = harness.run([*ATF, "expect"], tmp_path, site.environment)
        (tmp_path / "site.toml").write_text(text)
        before = harness.run(check, tmp_path, site.environment)
        site.slurm.run(["scontrol", "update", "partition=main", "nodes=n[1-4]"])
        after = harness.run(check, tmp_path, site.environment)

    assert [group.names for group in read(tmp_path / "site.toml").groups] == [
        ("n2", "n3", "n4"),
        ("n5",),
    ]
    assert before[0] == 0, before[1]
    assert (after[0], "n5 is in partition none, and should be in main" in after[1]) == (1, True)
