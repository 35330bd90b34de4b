"""What the user docs of a release show keeps working. tests/released.json lists it."""

import inspect
import json
import re

import click
import pytest

import atf
from atf.cli import main
from atf.cluster.needs import Needs
from atf.defects import find
from atf.slurm.version import Version
from tests import harness
from tests.harness import ATF, PYTEST, ROOT

RELEASED = json.loads((ROOT / "tests/released.json").read_text())


def parameters(function):
    """As in `["command", "fatal=False", "*", "inside=None"]`."""
    words, is_keyword_only = [], False
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not is_keyword_only:
            words.append("*")
        is_keyword_only |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={each.default!r}"
        words.append(stars + each.name + ("=..." if len(default) > 30 else default))
    return words


def named(path):
    name, _, member = path.partition(".")
    found = Needs if name == "Needs" else getattr(atf, name)
    return getattr(found, member) if member else found


@pytest.mark.parametrize(("path", "then"), RELEASED["signatures"].items())
def test_released_calls_mean_the_same(path, then):
    now = parameters(named(path))
    positional = next((at for at, word in enumerate(then) if word.startswith("*")), len(then))
    added = [word for word in now if word not in then and not word.startswith("*")]

    assert now[:positional] == then[:positional]
    assert set(then) - {"*"} <= set(now)
    assert [word for word in added if "=" not in word] == []


@pytest.mark.parametrize(("name", "members"), RELEASED["members"].items())
def test_released_members_are_there(name, members):
    kind = named(name)
    source = "".join(inspect.getsource(each) for each in kind.__mro__ if "atf" in each.__module__)
    declared = re.findall(r"^    (\w+): |\bself\.(\w+)(?:: .*)? = ", source, re.M)

    assert set(members) <= {*dir(kind), *map("".join, declared)}


def test_released_names_and_errors():
    assert set(RELEASED["names"]) <= set(atf.__all__)
    for name, bases in RELEASED["errors"].items():
        assert set(bases) <= {base.__name__ for base in named(name).__mro__}


def test_released_ids_are_accepted():
    assert [find(each).id for each in RELEASED["defects"]] == RELEASED["defects"]
    for feature in RELEASED["features"]:
        Needs(features=(feature,)).require_version(Version(26, 5))


def commands(group, prefix=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield prefix + name, [word for each in command.params for word in each.opts]
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix}{name} ")


def test_released_commands_take_their_options():
    now = dict(commands(main))

    assert {k: set(v) - set(now[k]) for k, v in RELEASED["commands"].items()} == {
        name: set() for name in RELEASED["commands"]
    }


@pytest.mark.parametrize(
    ("listing", "kinds"),
    [("--help", ["options", "ini"]), ("--markers", ["markers"]), ("--fixtures", ["fixtures"])],
)
def test_plugin_has_its_released_names(tmp_path, listing, kinds):
    words = set(re.findall(r"[\w-]+", harness.run([*PYTEST, listing], tmp_path)[1]))

    assert {name for kind in kinds for name in RELEASED[kind]} - words == set()


def test_checks_keep_their_names():
    """Reports store them, and `atf compare` would call a renamed check lost."""
    argv = [*PYTEST, "--collect-only", "-q", "--atf-every-node", "--atf-cluster=sandbox"]
    now = set(
        re.findall(r"^testsuite/([^\[\n]+)", harness.run([*argv, "testsuite"], ROOT)[1], re.M)
    )

    assert set(RELEASED["checks"]) - now == set()


CHECK = "from atf import *\ndef test_it(cluster):\n    {}\n"


@pytest.mark.parametrize(
    ("body", "status"),
    [("pass", 0), ("assert 0", 1), ("raise CouldNotCheck()", 1), ("raise NotApplicable()", 1)],
)
def test_exit_status_of_a_run(tmp_path, body, status):
    (tmp_path / "test_it.py").write_text(CHECK.format(body))

    assert harness.run([*ATF, "test", "--atf-cluster=sandbox", "test_it.py"], tmp_path)[0] == status


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("test --atf-cluster=typo", 4),
        ("compare missing missing", 2),
        ("doctor --conf missing", 2),
        ("explore --gres mps:1", 2),
        ("sandbox -- sh -c exit\t7", 7),
    ],
)
def test_exit_status_of_a_command(tmp_path, arguments, status):
    assert harness.run([*ATF, *arguments.split(" ")], tmp_path)[0] == status
