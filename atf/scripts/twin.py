"""A twin that is cut for one request: its partitions as they are, and as many nodes as it takes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from atf.cluster import fit
from atf.cluster.request import Request
from atf.cluster.shape import MAX_NODES, NodeShape, Shape
from atf.conf.conffile import Place
from atf.conf.gresconf import GresConf
from atf.conf.siteconf import NodeGroup, SiteConf, gres_conf_of
from atf.conf.slurmconf import NodeLine, Record, Setting, SlurmConf
from atf.errors import BadInput, CouldNotCheck
from atf.sandbox import twin, twin_guesses, twin_settings
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm
from atf.slurm.gres import parse_gres, total

_PREFIX = "twin"
_SPARE_NODES = 8
_OF_PARTITIONS = {"MinNodes": r"[0-9]+", "State": r"up|down|drain|inactive"}
_OF_NODES = ("Weight", "MemSpecLimit")
_CONTROLLER = Place(Path("the controller"), 0)
_UNSET = ("NONE", "(null)", "N/A", "UNLIMITED")


@dataclass(frozen=True)
class Fitted:
    shape: Shape
    names: Mapping[str, str]
    """The site's node that each of the twin's stands for."""
    groups: Mapping[str, NodeGroup]
    """Likewise."""
    kinds: Mapping[str, Sequence[str]]
    """Likewise, all of the site's nodes that are like it."""

    def translated(self, nodes: str) -> str:
        ours = {site: own for own, site in self.names.items()}
        return ",".join(ours.get(name, name) for name in expanded(nodes))


def fitted(site: SiteConf, options: Mapping[str, str], *, is_whole: bool) -> Fitted:
    """`is_whole` also takes the nodes of the partitions that the request does not name."""
    site, _ = twin_guesses.with_dynamic_nodes(site)
    partitions = {
        name: (record, site.slurm.nodes_of(record))
        for record in site.slurm.partitions
        if twin_settings.fits(twin.NAME, name := record.value("PartitionName"))
    }
    default = [name for name, (record, _) in partitions.items() if record.is_on("Default")][-1:]
    asked = options["partition"].split(",") if options.get("partition") else default
    kinds = _kinds(site, {name: nodes for name, (_, nodes) in partitions.items()}, options)
    wanted = {key: nodes for key, nodes in kinds.items() if is_whole or set(key[1]) & set(asked)}
    names: dict[str, str] = {}
    shapes, groups, alike = [], {}, {}
    for (shape, *_), nodes in (wanted or dict(list(kinds.items())[:1])).items():
        count = min(len(nodes), _nodes_needed(Request(options), shape))
        memory = min(twin.memory_of(group) for group in nodes.values())
        shapes.append(dataclasses.replace(shape, count=count, memory=memory, prefix=_PREFIX))
        for name in list(nodes)[:count]:
            own = f"{_PREFIX}{len(names) + 1}"
            names[own], groups[own], alike[own] = name, nodes[name], list(nodes)
    if not names:
        raise BadInput(f"{site.slurm.place.path} has no nodes")
    if len(names) > MAX_NODES:
        raise CouldNotCheck(f"its twin would need {len(names)} nodes, and the most is {MAX_NODES}")
    lines = []
    for name, (record, members) in partitions.items():
        settings = twin_settings.of_partition(record, _OF_PARTITIONS).kept
        settings["Nodes"] = hostlist.compress([own for own in names if names[own] in members])
        settings["Default"] = "YES" if name in default else "NO"
        pairs = (f"{key}={value}" for key, value in settings.items() if value)
        lines.append(" ".join([f"PartitionName={name}", *pairs]))
    settings = twin_settings.of_cluster(site.slurm).kept
    return Fitted(Shape(tuple(shapes), settings, partitions=tuple(lines)), names, groups, alike)


def site_of(slurm: Slurm, config: Mapping[str, str]) -> SiteConf:
    """A running cluster as if it stood in files. Its own may be elsewhere, or out of date."""
    nodes = []
    for name, record in queries.nodes(slurm).items():
        fields = record.fields
        values = {key: fields.get(key, "") for key in ("Sockets", "CoresPerSocket", *_OF_NODES)}
        values["ThreadsPerCore"], values["CPUs"] = fields["ThreadsPerCore"], fields["CPUTot"]
        values["RealMemory"], values["Gres"] = fields["RealMemory"], ",".join(map(str, record.gres))
        values["Features"] = fields.get("AvailableFeatures", "")
        values["State"] = "FUTURE" * ("FUTURE" in record.states)
        nodes.append(NodeLine(_settings(values), _CONTROLLER, (name,)))
    partitions = [Record(_settings(it), _CONTROLLER) for it in queries.partitions(slurm).values()]
    own = {key: value for key, value in config.items() if key != "maxnodecount"}
    conf = SlurmConf(_settings(own), _CONTROLLER, tuple(nodes), tuple(partitions), ())
    gres = gres_conf_of(slurm.environment, config)
    return SiteConf(conf, gres or GresConf(), _CONTROLLER.path, has_gres_file=gres is not None)


def _settings(values: Mapping[str, str]) -> dict[str, Setting]:
    """The controller shows the defaults for each GPU in one list, and all that is unset too."""
    shown = {key.lower(): value for key, value in values.items()}
    shown.update(re.findall(r"(\w+)=(\d+)", shown.pop("jobdefaults", "").lower()))
    if "exclusive" in shown:  # which replaces these
        shown = {k: v for k, v in shown.items() if k not in ("exclusiveuser", "exclusivetopo")}
    return {
        key: Setting(key, value, _CONTROLLER)
        for key, value in shown.items()
        if value and value not in _UNSET
    }


_Kind = tuple[NodeShape, tuple[str, ...], str, str]
"""A shape, its partitions, its memory to two digits, and a node's name if the request has it."""


def _kinds(
    site: SiteConf, partitions: Mapping[str, set[str]], options: Mapping[str, str]
) -> dict[_Kind, dict[str, NodeGroup]]:
    wished = set(re.findall(twin.NAME, f"{options.get('constraint')} {options.get('prefer')}"))
    named, excluded = (set(expanded(options.get(key, ""))) for key in ("nodelist", "exclude"))
    kinds: dict[_Kind, dict[str, NodeGroup]] = {}
    for group in _in_service(site):
        line, memory = group.node, str(twin.memory_of(group))
        features = ",".join(sorted(wished.intersection(line.features)))
        own = {key: str(line.number(key)) for key in _OF_NODES if line.number(key)}
        shape = dataclasses.replace(twin.shape_of(site, group), features=features, settings=own)
        for name in (name for name in group.names if name not in excluded):
            member = tuple(each for each, nodes in partitions.items() if name in nodes)
            key = shape, member, memory[:2].ljust(len(memory)), name * (name in named)
            kinds.setdefault(key, {})[name] = group
    return kinds


def _in_service(site: SiteConf) -> Iterator[NodeGroup]:
    return (group for group in site.groups if group.node.value("State").upper() != "FUTURE")


def _nodes_needed(request: Request, node: NodeShape) -> int:
    """Where the request leaves their number open, there are some to spare."""
    fewest = fit.fewest_nodes(request)
    if "nodes" in request.options and "-" not in request.options["nodes"]:
        return max(2, fewest)
    gpus = fit.gpus_in_all(request, fewest) or 0
    tasks = fit.tasks_in_all(request, fewest, gpus) or 1
    least = max(
        fewest,
        -(-gpus // max(1, total(parse_gres(node.gres), "gpu"))),
        -(-tasks * (request.number("cpus-per-task") or 1) // node.cpus),
        -(-tasks // (request.number("ntasks-per-node") or tasks)),
    )
    most = request.options.get("nodes", "").partition("-")[2]
    spread = int(most) if most.isdecimal() else max(tasks, gpus)
    return max(2, least, min(spread, max(_SPARE_NODES, least + least // 2)))


def expanded(nodes: str) -> list[str]:
    try:
        return hostlist.expand(nodes)
    except BadInput:
        return [nodes]  # for Slurm to refuse
