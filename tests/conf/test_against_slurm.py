"""The readers against real Slurm, on generated files in every spelling that people use."""

import itertools
import re
import subprocess

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from atf.cluster.polling import happens
from atf.cluster.shape import NodeShape, Shape
from atf.conf.siteconf import SiteConf
from atf.conf.slurmconf import SlurmConf
from atf.doctor import diagnose
from atf.sandbox import programs
from atf.sandbox.provider import Sandbox
from atf.slurm import hostlist
from atf.slurm.records import NodeRecord

SERIAL = itertools.count()


def examples(number):
    # Shrinking would start Slurm hundreds of times, and end in a time-out instead of a message.
    return settings(max_examples=number, deadline=None, phases=[Phase.reuse, Phase.generate])


@pytest.fixture(scope="module")
def folder():
    """The files of a sandbox with the devices gpu0 to gpu11. `slurmd -G` needs its munged."""
    node = NodeShape(count=1, gres="gpu:12", cpus=8, sockets=2)
    with Sandbox(Shape((node,), {"GresTypes": "gpu,mps"})) as sandbox:
        yield sandbox.path


def run(folder, program, *arguments):
    slurm = programs.provide().by_usual_names(folder)
    return subprocess.run(
        [slurm.paths[program], *arguments],
        env=slurm.environment({"SLURM_CONF": str(folder / "slurm.conf")}),
        capture_output=True,
        errors="replace",
        timeout=15,
    )


def describe(folder, gres, gres_conf):
    """Rewrite the files, and return what `slurmd -G` makes of them."""
    conf = folder / "slurm.conf"
    conf.write_text(re.sub(r" Gres=\S+", f" Gres={gres}", conf.read_text()))
    (folder / "gres.conf").write_bytes(gres_conf.encode())
    return run(folder, "slurmd", "-G", "-N", "n1")


@st.composite
def spelt(draw, lines):
    """Lines of (key, value) pairs as somebody might type them."""
    end = draw(st.sampled_from(["\n", "\r\n"]))
    gaps = st.sampled_from([" ", "\t", "   ", f" \\{end}  ", f" \\ # more{end}"])
    text = ""
    for pairs in lines:
        text += draw(st.sampled_from(["", end, f"# Größe 显卡 Name=gpu \\{end}", " \t"]))
        for index, (key, value) in enumerate(pairs):
            text += draw(gaps) if index else ""
            text += draw(st.sampled_from([key, key.lower(), key.upper()]))
            text += draw(st.sampled_from(["=", " = ", "\t="]))
            text += draw(st.sampled_from([str(value), f'"{value}"']))
        text += draw(st.sampled_from(["", " ", " # Count=9", "#é"])) + end
    return text.removesuffix(end) if draw(st.booleans()) else text


@st.composite
def brackets(draw):
    ranges = []
    for first in draw(st.lists(st.integers(0, 110), min_size=1, max_size=2)):
        start = f"{first:0{draw(st.integers(1, 4))}}"
        ranges.append(draw(st.sampled_from([start, f"{start}-{first + 2}"])))
    return f"[{','.join(ranges)}]"


WORDS = st.sampled_from(["n", "gpu-", "r1c", "a.b", "x0"])
BRACKETED = st.lists(st.builds(str.__add__, WORDS, brackets()), min_size=1, max_size=3).map("".join)


@examples(40)
@given(st.lists(WORDS | BRACKETED, min_size=1, max_size=3).map(",".join))
def test_host_lists_expand_as_in_scontrol(folder, text):
    assert (
        hostlist.expand(text) == run(folder, "scontrol", "show", "hostnames", text).stdout.split()
    )


@st.composite
def sound_gpu_lines(draw):
    typed, lines, first = draw(st.booleans()), [], 0
    for size in draw(st.lists(st.integers(1, 3), min_size=1, max_size=4)):
        last = first + size - 1
        listed = ",".join(f"@{number}" for number in range(first, last + 1))
        pairs = [("File", draw(st.sampled_from([f"@[{first}-{last}]", listed])))]
        pairs += [("Type", draw(st.sampled_from(["a100", "1g.10gb", "3090"])))] * typed
        pairs += [("Cores", draw(st.sampled_from(["0-3", "4,5,6,7"])))]
        pairs += [("Count", size)] * draw(st.booleans())
        nodes = draw(st.sampled_from([None, "n1", "n[0-3]", "m1,n[1]", "n[01-02]", "n11"]))
        head = [("NodeName", nodes)] * bool(nodes)
        lines.append([*head, ("Name", "gpu"), *draw(st.permutations(pairs))])
        first = last + 1
    return lines


@examples(40)
@given(st.data(), sound_gpu_lines(), st.sampled_from(["include ", "Include\t", None]))
def test_gres_conf_reads_as_in_slurmd(folder, data, lines, include):
    text = data.draw(spelt(lines)).replace("@", f"{folder}/dev/gpu")
    if include:
        (folder / "more.conf").write_bytes(text.encode())
        text = f"{include}more.conf # the GPUs\r\n"
    kinds = ["a100", "1g.10gb", "3090"] if "Type" in dict(lines[0]) else [None]
    gres = ",".join(f"gpu:{kind}:{data.draw(st.integers(1, 5))}" for kind in kinds)
    result = describe(folder, gres.replace(":None", ""), text)
    seen = re.findall(r"Gres Name=gpu Type=(\S+) Count=1 .*File=(\S+) Cores=(\S+)", result.stderr)

    (group,) = (each for each in SiteConf.read(folder).groups if each.node.gres)
    used = group.used("gpu")
    expected = [(line.type or "(null)", path, line.cores) for line in used for path in line.files]
    assert (result.returncode, sorted(seen)) == (0, sorted(expected))


def optional(*fields):
    return st.sampled_from(["", "", *fields])


CARELESS_LINE = st.tuples(
    st.sampled_from(["Name=gpu"]),
    st.sampled_from(["File=@0", "File=@1", "File=@[2-3]", "File=@[0-1]", ""]),
    optional("Type=a", "Type=b"),
    optional("", "", "Count=1", "Count=2"),
    optional("", "", "Flags=nvidia_gpu_env", "Flags=no_gpu_env"),
).map(" ".join)


@examples(80)
@given(
    st.sampled_from(["gpu:1", "gpu:2", "gpu:a:1", "gpu:a:2", "gpu:a:1,gpu:b:1"]),
    st.lists(CARELESS_LINE, max_size=3),
)
def test_the_doctor_objects_exactly_when_slurmd_fails_or_falls_short(folder, gres, lines):
    result = describe(folder, gres, "\n".join(lines).replace("@", f"{folder}/dev/gpu"))
    reported = re.findall(r"Gres Name=gpu .*File=/", result.stderr)
    promised = sum(int(item.rpartition(":")[2]) for item in gres.split(","))
    is_broken = result.returncode != 0 or len(reported) < promised
    findings = diagnose.of_files(folder, programs.provide().version).findings
    assert any(finding.stops_node for finding in findings) == is_broken, result.stderr


@st.composite
def node_lines(draw):
    keys = {
        # Never as many as sockets of several cores: 22.05 refuses to start on that.
        "CPUs": st.sampled_from([6, 8, 12]),
        "CoresPerSocket": st.integers(1, 4),
        "ThreadsPerCore": st.integers(1, 2),
        draw(st.sampled_from(["Sockets", "SocketsPerBoard"])): st.integers(1, 4),
        "Gres": st.sampled_from(["gpu", "gpu:2", "gpu:a:1,gpu:1g.10gb:7", "gpu:2,mps:1K"]),
        "Features": st.sampled_from(["x", "y,z"]),
    }
    lines = []
    for row in range(draw(st.integers(4, 8))):
        names = ["DEFAULT", "default", f"@{row}", f"@{row}n[08-10]", f"@{row}c[1-2]n[1,3]"]
        pairs = draw(st.fixed_dictionaries({}, optional=keys)).items()
        # FUTURE keeps the controller from looking these names up or calling them.
        lines.append([("NodeName", draw(st.sampled_from(names))), *pairs, ("State", "FUTURE")])
    return lines


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox(Shape((NodeShape(count=1),))) as sandbox:
        sandbox.keeper.stop("n1")
        with (sandbox.path / "slurm.conf").open("a") as conf:
            conf.write("Include nodes.conf\n")
        (sandbox.path / "nodes.conf").touch()
        assert happens(lambda: sandbox.keeper.has_ended("n1"), 30)
        yield sandbox


@examples(8)
@given(node_lines().flatmap(spelt))
def test_node_lines_read_as_in_scontrol(sandbox, text):
    # New names each time, or the controller's saved state would override the file.
    text = text.replace("@", f"e{next(SERIAL)}r")
    (sandbox.path / "nodes.conf").write_bytes(text.encode())
    sandbox.control.restart_controller()
    conf = SlurmConf.read(sandbox.path / "slurm.conf")
    expected = {
        name: (
            (node.topology.sockets, node.topology.cores_per_socket, node.topology.cpus),
            [(item.name, item.type, item.count) for item in node.gres],
            node.features,
        )
        for node in conf.nodes
        for name in node.names
    }
    shown = sandbox.slurm.query("scontrol", "--all", "--future", "show", "node")
    seen = {
        record.name: (
            tuple(map(record.number, ("Sockets", "CoresPerSocket", "CPUTot"))),
            [(item.name, item.type, item.count) for item in record.gres],
            record.members("AvailableFeatures"),
        )
        for record in NodeRecord.parse_all(shown)
    }
    assert seen == expected
