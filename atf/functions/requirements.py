"""`require_*`: a sandbox is built to fit. Any other cluster must fit, or the module is skipped."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from atf.cluster.shape import SLURMDBD
from atf.errors import BadInput, CouldNotCheck, NotApplicable
from atf.functions import context
from atf.functions.fields import get_nodes
from atf.functions.required import Requirements
from atf.jobs.selection import try_a_job
from atf.sandbox.files import PrivateSetting, default_setting
from atf.sandbox.provider import Sandbox
from atf.slurm import queries


def require_config_parameter(name: str, value: object, source: str = "slurm") -> None:
    """With `source="gres"`, `value` is the rest of the line, or maps its first word to its keys."""
    if source == "gres":
        _require_gres(name, value)
        return
    if isinstance(value, Mapping):
        raise BadInput(f"slurm-atf lacks a way to give {name} several keys; give one value")
    wanted = "" if value is None else str(value)
    if _builds_shapes(source):
        _required().settings[name.lower()] = wanted
    elif _members(actual := _actual(name)) != _members(wanted):
        raise NotApplicable(f"needs {name}={wanted}, and this cluster has {actual or 'none'}")


def require_config_parameter_includes(name: str, value: object, source: str = "slurm") -> None:
    """The same for one member of a comma list."""
    if _builds_shapes(source):
        settings = _required().settings
        so_far = settings.get(name.lower(), default_setting(name))
        if str(value).lower() not in _members(so_far):
            settings[name.lower()] = _with_member(so_far, str(value))
    elif not _members(str(value)) <= _members(actual := _actual(name)):
        raise NotApplicable(f"needs {value} in {name}, and this cluster has {actual or 'none'}")


def require_config_file(filename: str, content: str) -> None:
    """A file beside slurm.conf."""
    require_auto_config(f"it writes {filename}")
    _required().files[filename] = content


def require_accounting(modify: bool = False) -> None:
    """A sandbox's database goes with the module. Nobody else's is modified."""
    if modify:
        require_auto_config("it changes the accounting database")
    require_config_parameter("AccountingStorageType", SLURMDBD)


def require_tty(number: int) -> None:
    """`/dev/tty0` up to this one may be named as GPUs: stand-ins or real GPUs take their place."""
    if not isinstance(number, int) or number < 0:
        raise BadInput(f"require_tty takes the number of a tty, not {number!r}")


def require_nodes(count: int, requirements: Iterable[tuple[str, object]] = ()) -> None:
    """Keys of a node's line in slurm.conf, and `Cores` for all of its cores."""
    required, requirements = _required(), list(requirements)
    required.count = max(required.count, count)
    for key, value in requirements:
        required.add_node_key(key, value)
    _require_nodes_that_suit(", ".join(f"{key}={value}" for key, value in requirements))


def require_slurm_running() -> None:
    """Starts the sandbox that the calls so far describe, or checks the attached cluster."""
    module = context.current()
    try:
        provider = module.provider
    except PrivateSetting as error:
        raise NotApplicable(str(error)) from None
    suitable = [node for node in provider.inventory.nodes.values() if module.required.suits(node)]
    if module.session.builds_shapes:
        suitable = list(provider.inventory.nodes.values())
    records = queries.nodes(provider.slurm, (node.name for node in suitable))
    up = [node for node in suitable if not records[node.name].trouble]
    if len(up) < max(1, module.required.count):
        troubles = [record.trouble for record in records.values() if record.trouble]
        raise CouldNotCheck(f"too few nodes take jobs: {'; '.join(troubles[:8])}")
    if not isinstance(provider, Sandbox):
        up.sort(key=lambda node: records[node.name].number("CPUAlloc"))
        count = max(1, module.required.count)
        if not (chosen := provider.inventory.together(up, count)):
            raise NotApplicable(f"no {count} nodes that suit can be in one job")
        provider.home = provider.route_to(chosen)
        any(try_a_job(provider, n) for n in up if provider.route_to([n]) == provider.home)
    if not provider.workspace.is_shared:
        raise CouldNotCheck(
            "the function API needs a work folder that the nodes share",
            cure="Name one with --atf-workdir.",
        )
    module.nodes = get_nodes()


def require_auto_config(reason: str = "") -> None:
    """Skips unless in a sandbox that is built for the module."""
    if not context.current_session().builds_shapes:
        raise NotApplicable("needs a sandbox of its own" + (f": {reason}" if reason else ""))


def _require_gres(name: str, value: object) -> None:
    texts = _required().gres.texts
    if isinstance(value, Mapping):
        for first, keys in value.items():
            words = (f"{key}={each}" for key, each in keys.items())
            texts[first] = " ".join([f"{name}={first}", *words])
    else:
        # A later call replaces this one only if it is about the same GRES or nodes, and files.
        about = re.findall(r"(?i)^\S+|\b(?:Name|File)=\S+", str(value).partition("\n")[0])
        texts[(name.lower(), *about)] = f"{name}={value}"
    _require_nodes_that_suit(f"gres.conf with {name}={value}")


def _builds_shapes(source: str) -> bool:
    if source != "slurm":
        raise NotApplicable(f"needs a setting in {source}.conf, which atf does not manage")
    return context.current_session().builds_shapes


def _required() -> Requirements:
    module = context.current()
    module.required.have_changed = True
    return module.required


def _require_nodes_that_suit(what: str) -> None:
    module = context.current()
    if not module.session.builds_shapes:
        nodes = module.session.given_cluster().inventory.nodes.values()
        found, wanted = sum(map(module.required.suits, nodes)), max(1, module.required.count)
        if found < wanted:
            raise NotApplicable(f"needs {wanted} nodes of {what or 'any kind'}, and {found} fit")


def _actual(name: str) -> str:
    return context.current_session().given_cluster().inventory.config.get(name.lower(), "")


def _members(value: str) -> set[str]:
    return set(filter(None, value.lower().split(",")))


def _with_member(so_far: str, member: str) -> str:
    # Slurm takes one unit of allocation only, so CR_Core replaces CR_CPU.
    def is_unit(word: str) -> bool:
        return word.lower().removesuffix("_memory") in ("cr_cpu", "cr_core", "cr_socket")

    kept = [word for word in so_far.split(",") if word and not (is_unit(word) and is_unit(member))]
    return ",".join([*kept, member])
