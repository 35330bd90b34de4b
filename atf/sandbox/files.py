"""Writes a sandbox's configuration, key and stand-in devices into its folder."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path

from atf.cluster.shape import SLURMDBD, NodeShape, Shape
from atf.errors import BadInput, NotApplicable
from atf.sandbox.network import Network
from atf.sandbox.programs import Programs
from atf.slurm import hostlist, releases
from atf.slurm.commands import user_name
from atf.slurm.gres import parse_gres
from atf.slurm.version import Version

DATABASE = "atf_sandbox"
_YAML_READERS = ("serializer_yaml.so", "serializer_json.so")
_DEFAULTS = {
    "ClusterName": "atf",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU",
    "MpiDefault": "none",
    "TaskPlugin": "task/none",
    "KillWait": "2",
    "ReturnToService": "1",
}
# A shape's members join these lists instead of replacing them.
_LISTS = {
    "DebugFlags": ["NO_CONF_HASH"],
    "SlurmdParameters": ["config_overrides"],
    # About what 26.05 takes by itself. 24.11 would start 64.
    "SlurmctldParameters": ["conmgr_threads=6"],
    "SchedulerParameters": [
        "batch_sched_delay=0", "sched_min_interval=0", "sched_interval=1", "bf_interval=1",
    ],
}  # fmt: skip


class PrivateSetting(BadInput):
    """A shape tries to change what keeps a sandbox apart from the machine."""


def default_setting(name: str) -> str:
    return next((value for key, value in _DEFAULTS.items() if key.lower() == name.lower()), "")


def write(folder: Path, shape: Shape, programs: Programs, network: Network) -> None:
    for plugin in _YAML_READERS if "topology.yaml" in shape.files else ():
        if programs.plugin_dir and not (programs.plugin_dir / plugin).exists():
            raise NotApplicable(f"the Slurm in {programs.prefix} was built without {plugin}")
    nodes = shape.named_nodes()
    for name in ("state", "log", "dev", "spool", *(f"spool/{node}" for node in nodes)):
        (folder / name).mkdir(exist_ok=True)
    write_key(folder)
    (folder / "plugstack.conf").touch()
    write_cgroup_conf(folder, programs.version)
    gres = (f"NodeName={name} {line}\n" for name in nodes for line in nodes[name].gres_lines())
    texts = {"gres.conf": "", **shape.files}
    texts["gres.conf"] = "".join(gres) + texts["gres.conf"]
    for name, text in texts.items():
        if name.startswith(("slurm.conf", "slurmdbd.conf")) or (
            name != "plugstack.conf" and (folder / name).exists()
        ):
            raise PrivateSetting(f"a sandbox writes {name} itself, to keep apart from the machine")
        (folder / name).write_text(_with_stand_ins(text, folder / "dev"))

    settings = _settings(shape, private_settings(folder, programs, network), network)
    for key, text in shape.scripts.items():
        script = folder / key.lower()
        script.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
        script.chmod(0o700)
        settings[key] = str(script)
    lines = [f"{key}={value}" for key, value in settings.items()]
    for (name, node), port in zip(nodes.items(), network.node_ports, strict=True):
        lines.append(_node_line(name, node, network.address, port))
    partitions = list(shape.partitions)
    host = socket.gethostname().partition(".")[0]
    can_call = network.hears_wildcard or releases.supports(programs.version, releases.WAKING)
    if not (network.finds_host and can_call) and host not in nodes:
        # The controller calls a waiting srun by the name of its host, and looks among nodes first.
        for name in dict.fromkeys([host, *["localhost"] * bool(network.loopback)]):
            lines.append(f"NodeName={name} NodeAddr={network.address} State=FUTURE")
        real = hostlist.compress(list(nodes))
        partitions = [re.sub(r"(?i)\bNodes=ALL\b", f"Nodes={real}", line) for line in partitions]
    (folder / "slurm.conf").write_text("\n".join([*lines, *partitions, ""]))


def write_key(folder: Path) -> None:
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))


def write_slurmdbd_conf(folder: Path, network: Network, plugin_dir: Path | None) -> None:
    settings = {
        "DbdHost": "localhost",
        "DbdAddr": network.address,
        "DbdPort": network.database_port,
        "CommunicationParameters": ",".join([*network.parameters, *network.daemon_parameters]),
        "SlurmUser": user_name(),
        "AuthType": "auth/munge",
        "AuthInfo": f"socket={folder}/munge.socket",
        "PluginDir": plugin_dir,
        "PidFile": f"{folder}/spool/slurmdbd.pid",
        "LogFile": f"{folder}/log/slurmdbd.log",
        "StorageType": "accounting_storage/mysql",
        "StorageHost": "localhost",  # which means the socket in MYSQL_UNIX_PORT
        "StorageUser": "atf-sandbox",
        "StorageLoc": DATABASE,
    }
    (folder / "slurmdbd.conf").touch(0o600)
    lines = (f"{key}={value}\n" for key, value in settings.items() if value)
    (folder / "slurmdbd.conf").write_text("".join(lines))


def write_cgroup_conf(folder: Path, version: Version) -> None:
    _replace(folder / "cgroup.conf", releases.idle_cgroup_conf(version))


def write_variant(folder: Path, reader: str, own: Mapping[str, str]) -> str:
    """The path of a slurm.conf for one reader, in which its own settings win."""
    conf, variant = folder / "slurm.conf", folder / f"slurm.conf.{reader}"
    if not own and not variant.exists():
        return str(conf)
    _replace(variant, "".join([f"Include {conf}\n", *(f"{k}={v}\n" for k, v in own.items())]))
    return str(variant)


def listening(shape: Shape, network: Network) -> dict[str, str]:
    """What slurmd needs beyond slurm.conf to listen on one address."""
    if not network.daemon_parameters:
        return {}
    key = "CommunicationParameters"
    return {key: ",".join([_settings(shape, {}, network)[key], *network.daemon_parameters])}


def _replace(path: Path, text: str) -> None:
    """In one step, since daemons and jobs may be reading it."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text)
    draft.replace(path)


def private_settings(folder: Path, programs: Programs, network: Network) -> dict[str, str]:
    """What keeps the sandbox apart from the machine. No shape may change these."""
    accounting = {
        "AccountingStorageType": SLURMDBD,
        "AccountingStorageHost": network.address,
        "AccountingStoragePort": str(network.database_port),
        "AccountingStoragePass": f"{folder}/munge.socket",
        "AccountingStorageBackupHost": "",
    }
    user = user_name()
    return {
        **(accounting if network.database_port else {}),
        "AccountingStorageExternalHost": "",
        "SlurmctldHost": f"localhost({network.address})",
        "SlurmctldPort": str(network.controller_port),
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthType": "auth/munge",
        "AuthInfo": f"socket={folder}/munge.socket",
        "StateSaveLocation": f"{folder}/state",
        "SlurmdSpoolDir": f"{folder}/spool/%n",
        "SlurmctldPidFile": f"{folder}/spool/slurmctld.pid",
        "SlurmdPidFile": f"{folder}/spool/%n.pid",
        "SlurmctldLogFile": f"{folder}/log/slurmctld.log",
        "SlurmdLogFile": f"{folder}/log/%n.log",
        "PlugStackConfig": f"{folder}/plugstack.conf",
        "ProctrackType": "proctrack/pgid",
        "JobAcctGatherType": "jobacct_gather/none",
        "MailProg": "/bin/true",
        **({"PluginDir": str(programs.plugin_dir)} if programs.plugin_dir else {}),
    }


def _settings(shape: Shape, private: dict[str, str], network: Network) -> dict[str, str]:
    names = (item.name for node in shape.nodes for item in parse_gres(node.gres))
    lists = {**_LISTS, "CommunicationParameters": network.parameters}
    settings = {**_DEFAULTS, "GresTypes": ",".join(dict.fromkeys(names)), **private}
    settings.update({key: ",".join(members) for key, members in lists.items()})
    spelling = {key.lower(): key for key in settings}
    for given, value in shape.settings.items():
        key = spelling.get(given.lower(), given)
        if re.search(r"[\r\n]", key + value):
            raise BadInput(f"the setting {key!r} must stay on one line")
        uses_cgroups = key == "TaskPlugin" and "cgroup" in value.lower()
        if uses_cgroups or (key in private and value.lower() != private[key].lower()):
            raise PrivateSetting(f"a sandbox sets {key} itself, to keep apart from the machine")
        settings[key] = _joined(value.split(","), lists[key]) if key in lists else value
    return {key: value for key, value in settings.items() if value}


def _joined(given: list[str], ours: Iterable[str]) -> str:
    taken = {member.partition("=")[0].lower() for member in given}
    rest = [member for member in ours if member.partition("=")[0].lower() not in taken]
    return ",".join(filter(None, given + rest))


def node_keys(node: NodeShape) -> dict[str, object]:
    """What a node's line of slurm.conf says that it has."""
    keys = {
        "CPUs": node.cpus,
        "Sockets": node.sockets,
        "CoresPerSocket": node.cpus // node.sockets // node.threads,
        "ThreadsPerCore": node.threads,
        "RealMemory": node.memory,
        "Gres": node.gres,
        "Features": node.features,
        **node.settings,
    }
    return {key: value for key, value in keys.items() if value}


def _node_line(name: str, node: NodeShape, address: str, port: int) -> str:
    place = {"NodeName": name, "NodeHostname": name, "NodeAddr": address, "Port": port}
    return " ".join(f"{key}={value}" for key, value in {**place, **node_keys(node)}.items())


def _with_stand_ins(text: str, dev: Path) -> str:
    # Slurm takes any character device for a GPU, if its name ends in a number of its own.
    for pattern in set(re.findall(r"\{dev\}/((?:[\w.-]|\[[\d,-]+\])+)", text)):
        for name in hostlist.expand(pattern):
            if not (dev / name).is_symlink():
                (dev / name).symlink_to("/dev/null")
    return text.replace("{dev}", str(dev))
