"""Slurm's installation and its daemons: versions, places, and restarts."""

from __future__ import annotations

import re
from collections.abc import Sequence

from atf.cluster import attached
from atf.errors import BadInput, NotApplicable
from atf.functions import context
from atf.functions.requirements import require_auto_config, require_slurm_running
from atf.sandbox import programs
from atf.sandbox.provider import Sandbox
from atf.slurm.commands import user_name
from atf.slurm.version import Version

_COMPONENT = re.compile(r"s?bin/\w+")
_SANDBOX_ONLY = ("slurm-config-dir", "slurm-sbin-dir", "slurm-logs-dir")


def get_version(component: str = "sbin/slurmctld", slurm_prefix: str = "") -> tuple[int, ...]:
    """Of the controller, a command such as `bin/scontrol`, or the oldest `sbin/slurmd`."""
    if not _COMPONENT.fullmatch(component):
        raise BadInput(f"a component is like sbin/slurmctld or bin/scontrol, not {component!r}")
    session = context.current_session()
    if slurm_prefix:
        return tuple(programs.at(slurm_prefix).version)
    if session.is_attached and component.startswith("bin/"):
        return tuple(attached.client_version())
    if session.is_attached and component in ("sbin/slurmd", "sbin/slurmstepd"):
        nodes = session.given_cluster().inventory.nodes.values()
        said = (node.record.fields.get("Version", "") for node in nodes)
        versions = (Version.parse(text) for text in said if text[:1].isdecimal())
        return tuple(min(versions, default=session.version))
    return tuple(session.version)


def require_version(
    min_version: Sequence[int],
    component: str = "sbin/slurmctld",
    slurm_prefix: str = "",
    reason: str | None = None,
    max_version: Sequence[int] | None = None,
) -> None:
    actual = get_version(component, slurm_prefix)
    if actual < tuple(min_version):
        raise NotApplicable(reason or f"needs Slurm {_show(min_version)}, not {_show(actual)}")
    if max_version and actual >= tuple(max_version):
        wanted = f"a Slurm before {_show(max_version)}"
        raise NotApplicable(reason or f"needs {wanted}, not {_show(actual)}")


def is_slurmctld_running(quiet: bool = False) -> bool:
    module = context.current()
    if module.session.builds_shapes and not module.is_running:
        return False
    return " is UP" in module.provider.slurm.run(["scontrol", "ping"]).stdout


def restart_slurm(clean: bool = False, quiet: bool = False) -> None:
    """Restarts the controller and the nodes, which read their files anew."""
    require_auto_config("it restarts Slurm")
    module = context.current()
    if module.is_running and isinstance(sandbox := module.provider, Sandbox):
        sandbox.control.restart_all(clean=clean)
    require_slurm_running()


def get_user_name() -> str:
    return user_name()


class _Properties(dict[str, str]):
    def __missing__(self, key: str) -> str:
        if key in _SANDBOX_ONLY:
            context.current()  # at import, this says why
            raise NotApplicable(f"needs a sandbox of its own, for its {key}")
        raise KeyError(f"slurm-atf lacks the property {key!r}; it has {', '.join(self)}")


def properties() -> dict[str, str]:
    """`atf.properties`. The folders exist only inside a test or a fixture, and in a sandbox."""
    session, user = context.current_session(), user_name()
    found = _Properties({"test-user": user, "slurm-user": user})
    if session.is_attached:
        named = session.given_cluster().inventory.config["slurmuser"]
        found["slurm-user"] = named.partition("(")[0]
    elif session.builds_shapes and context.is_in_a_module():
        view = context.current().view
        slurmd = programs.provide().by_usual_names(view.config.parent).paths["slurmd"]
        folders = view.config, slurmd.parent, view.logs
        found.update(zip(_SANDBOX_ONLY, map(str, folders), strict=True))
    return found


def _show(version: Sequence[int]) -> str:
    return ".".join(f"{part:02}" if at == 1 else str(part) for at, part in enumerate(version))
