import os

import pytest

from atf.cluster.node import Node
from atf.conf import conffile, siteconf
from atf.conf.conffile import Malformed
from atf.conf.gresconf import GresConf
from atf.conf.slurmconf import SlurmConf
from atf.errors import BadInput
from atf.slurm.records import NodeRecord


@pytest.fixture
def file(tmp_path):
    def file(content, name="slurm.conf"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return file


def test_a_gres_line_in_full(file):
    text = "#\nNodeName=n[1-2] Name=gpu Type=a File=/dev/g[0-1] \\\n Count=2 CPUs=0-3 Flags=A,b"
    conf = GresConf.read(file(text + "\nName=bandwidth Count=4G"))
    gpu, bandwidth = conf.for_node("n2")
    assert (gpu.type, gpu.files, gpu.count, gpu.cores) == ("a", ("/dev/g0", "/dev/g1"), 2, "0-3")
    assert (gpu.flags, gpu.place.line, bandwidth.place.line) == ({"a", "b"}, 2, 4)
    assert bandwidth.count == 4 * 2**30
    assert conf.for_node("n3") == [bandwidth]


@pytest.mark.parametrize(
    ("typed", "cores"),
    [("[0-3]", (0, 1, 2, 3)), ("0-7:2", (0, 2, 4, 6)), ("4,0-1", (0, 1, 4)), ("3-0", ())],
)
def test_a_node_has_the_cores_that_the_doctor_reads(file, typed, cores):
    conf = GresConf.read(file(f"Name=gpu File=/dev/g0 Cores={typed} Links=x"))
    (gpu,) = Node(NodeRecord({"NodeName": "n", "Gres": "gpu:1"}), {}, conf).gpus
    assert (gpu.cores, gpu.links) == (cores, ())


def test_a_running_clusters_gres_conf_is_read_with_its_name(file):
    file("Name=gpu File=/dev/g0", "orion.conf")
    file("Include %c.conf", "gres.conf")
    conf = siteconf.gres_conf_of({"SLURM_CONF": str(file(""))}, {"clustername": "Orion"})
    assert [line.files for line in conf.lines] == [("/dev/g0",)]


def test_a_nodes_own_autodetect_wins(file):
    conf = GresConf.read(file("NodeName=a AutoDetect=off\nAutoDetect=NVML"))
    assert (conf.autodetect_for("a"), conf.autodetect_for("b").method) == (None, "nvml")


@pytest.mark.parametrize(("cpus", "sockets"), [(9, 3), (8, 1)])
def test_cpus_imply_sockets_only_if_they_divide(file, cpus, sockets):
    (node,) = SlurmConf.read(file(f"NodeName=n CPUs={cpus} CoresPerSocket=3")).nodes
    assert (node.topology.sockets, node.topology.cpus) == (sockets, 3 * sockets)


def test_comments_may_be_in_any_encoding_and_a_hash_can_be_escaped(file):
    conf = SlurmConf.read(file(b"# Zust\xe4ndig \\\nA=x\\#y # \xff\r\n"))
    assert conf.value("a") == "x#y"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("\ufeffName=gpu", "byte-order mark"),
        ("Name=gpu".encode("utf-16"), "not UTF-16"),
        ("# x\rName=gpu\r", "CR alone"),
        ("Name=gpu\xa0File=/dev/g0", "looks like a space"),
        ("Name=gpu Type=", "expected Key=value"),
        ("Name=gpu Count=two", "not a number"),
        ("Name=gpu Core=1", "no key Core"),
        ("Name=gpu NodeName=n1", "must come first"),
        ("Type=a Name=gpu", "must start with"),
        ("AutoDetect=nvml Name=gpu", "cannot follow"),
        ("Name=gpu File=/dev/g[0-", "brackets"),
        (" Include other.conf", "very start"),
        ("Include *.conf", "no wildcard"),
    ],
)
def test_what_slurm_cannot_use_is_refused_with_its_line(file, content, problem):
    with pytest.raises(Malformed, match=rf"gres\.conf:1: .*{problem}"):
        GresConf.read(file(content, "gres.conf"))


def test_includes_are_relative_to_the_main_file_and_may_repeat(file):
    file("Include c.conf", "sub/b.conf")
    included = file("\nKey=1", "c.conf")
    lines = conffile.read(file("include sub/b.conf\nINCLUDE c.conf # again"))
    assert [str(line.place) for line in lines] == [f"{included}:2"] * 2


def test_a_copied_folder_reads_its_own_includes_not_the_deployed_ones(file):
    file("", "etc/slurm.conf")
    deployed = file("Key=old", "etc/conf.d/nodes.conf")
    file("Key=new", "copy/conf.d/nodes.conf")
    assert SlurmConf.read(file(f"Include {deployed}", "copy/slurm.conf")).value("Key") == "new"


def test_a_file_that_only_includes_its_namesake_is_no_loop(file):
    shared = file("Key=shared", "shared/slurm.conf")
    assert SlurmConf.read(file(f"Include {shared}", "etc/slurm.conf")).value("Key") == "shared"


def test_a_loop_through_a_link_is_spelt_out(file, tmp_path):
    (tmp_path / "link").symlink_to("slurm.conf")
    file("Include link", "b.conf")
    with pytest.raises(BadInput, match=r"loop: .*slurm\.conf:2 -> .*b\.conf:1 -> .*link"):
        conffile.read(file("\nInclude b.conf"))


def test_includes_that_multiply_are_refused(file):
    for level in range(30):
        path = file(f"Include {level - 1}\n" * 2 if level else "", str(level))
    with pytest.raises(BadInput, match="the limit is 1,000 files"):
        conffile.read(path)


def test_lists_that_add_up_are_refused(file, monkeypatch):
    monkeypatch.setattr(conffile, "MAX_NAMES", 100)
    with pytest.raises(BadInput, match=r":3: the lists pass 100 names"):
        conffile.read(file("NodeName=n[1-50]\n" * 9))


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "gres.conf")
    with pytest.raises(BadInput, match="not a regular file"):
        GresConf.read(tmp_path / "gres.conf")
