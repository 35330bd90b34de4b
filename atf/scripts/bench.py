"""Where a job is tried: on the cluster itself, or on a twin."""

from __future__ import annotations

import abc
import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from atf.cluster import attached
from atf.cluster.limits import minutes
from atf.cluster.node import Node
from atf.cluster.provider import Provider
from atf.cluster.request import SITES_CHOICE
from atf.cluster.site import Site
from atf.cluster.survey import nodes_in
from atf.conf.siteconf import SiteConf
from atf.errors import CouldNotCheck, Wrong
from atf.sandbox import twin_nodes
from atf.sandbox.programs import Prefix
from atf.sandbox.provider import Sandbox
from atf.sandbox.twin import require_accepted
from atf.sandbox.twin_settings import GPU_GRES
from atf.scripts import admission, harmless, options, submit_filter, twin
from atf.scripts.script import Script, changed
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm
from atf.slurm.records import JobRecord
from atf.slurm.version import Version

_NOT_IN_A_TWIN = (
    "batch", "core-spec", "licenses", "mcs-label", "mpi", "network", "nodefile", "reservation",
    "resources", "segment", "switches", "thread-spec", "tmp",
)  # fmt: skip
_AMD = re.compile(r"\bmi\d{2,3}|_mi\d{2,3}|amd|radeon|instinct|gfx\d|rsmi", re.IGNORECASE)
_INTEL = re.compile(r"intel|pvc|ponte|max_?1\d{3}|oneapi|\bxe", re.IGNORECASE)
_QUEUE_WAIT = 20

_Way = tuple[Provider, dict[str, str]]
_Opened = contextlib.AbstractContextManager[_Way]


class Bench(abc.ABC):
    place: str
    slurm: Slurm
    config: Mapping[str, str]
    site: SiteConf

    @property
    def version(self) -> Version:
        return Version.parse(self.config["slurm_version"])

    def prepare(self, script: Script) -> Script:
        """Gets ready for a job, and returns it as this Slurm is to be given it."""
        return script

    def fitting(self, asked: Mapping[str, str]) -> dict[str, str]:
        """The options of a job or step, as this Slurm is to be given them."""
        return dict(asked)

    def notes(self, script: Script) -> Iterator[str]:
        """Where the answer may differ from the site's."""
        yield from ()

    def objection(self, command: str, word: str) -> str:
        """What a command says to an option unknown to atf. Empty if it may be a plugin's."""
        return admission.objection(self.slurm, command, word)

    def nodes(self, partitions: str) -> list[Node]:
        """Those of these partitions, or of the default one."""
        known = queries.partitions(self.slurm)
        default = (name for name, fields in known.items() if fields.get("Default") == "YES")
        names = partitions.split(",") if partitions else default
        chosen = {name: known[name] for name in names if name in known}
        return list(nodes_in(chosen, queries.nodes(self.slurm), self.slurm, self.config).values())

    def name_of(self, node: Node) -> str:
        return node.name

    def names_like(self, node: Node) -> Sequence[str]:
        """The site's nodes that this one stands for."""
        return [node.name]

    def is_confined(self, node: Node) -> bool:
        return node.confines_devices

    def is_amd(self, node: Node) -> bool:
        return _is_amd([*node.gpu_types, node.detection, *(gpu.file for gpu in node.gpus)])

    @abc.abstractmethod
    def opened(self, script: Script, record: JobRecord | None) -> _Opened:
        """Where to submit a job that has been admitted with this record, and with which options."""


class OnCluster(Bench):
    place = "cluster"

    def __init__(self, site: Site) -> None:
        """`site` has the account and the like for a script that names none."""
        self._site = site
        self.slurm = attached.connect(site.query_rate)
        self.config = queries.config(self.slurm)

    @cached_property
    def site(self) -> SiteConf:  # type: ignore[override]
        return twin.site_of(self.slurm, self.config)

    def prepare(self, script: Script) -> Script:
        own = self.config.get("clustername", "")
        if script.options.get("clusters", own).lower() != own.lower():
            raise CouldNotCheck(f"its --clusters sends it elsewhere, and this is {own}")
        return replace(script, options={**self._site.options(), **script.options})

    @contextlib.contextmanager
    def opened(self, script: Script, record: JobRecord | None) -> Iterator[_Way]:
        """Raises CouldNotCheck, before the job is submitted, unless it can do no harm now."""
        if not record:
            raise CouldNotCheck("the site takes no such batch job, so its record cannot be read")
        request = script.request
        site = Site(
            record.fields["Partition"],
            account=request.get("account"),
            qos=request.get("qos"),
            reservation=request.get("reservation"),
            workdir=self._site.workdir,
            query_rate=self._site.query_rate,
            queue_wait=_QUEUE_WAIT,
            free_gpus=True,
        )
        with attached.Attached(site) as provider:
            free = harmless.nodes_for(record, provider)
            others = [
                node.name for node in self.nodes(site.partition or "") if node.name not in free
            ]
            brief = min(provider.job_minutes, minutes(record.fields["TimeLimit"]) or math.inf)
            own = {"time": str(brief), "time-min": None, "partition": site.partition}
            yield provider, changed(request, {**own, "exclude": hostlist.compress(others) or None})


class OnTwin(Bench):
    """Use it in a `with` block. It keeps a twin for as long as the requests fit that."""

    place = "twin"

    def __init__(
        self,
        site: SiteConf,
        *,
        prefix: Prefix | None = None,
        runs_filter: bool = False,
        is_confined: bool | None = None,
    ) -> None:
        self.site, self._prefix = site, prefix
        self._filter = submit_filter.text_of(site) if runs_filter else None
        self._is_confined = site.confines_devices if is_confined is None else is_confined
        self._cleanup = contextlib.ExitStack()
        self._sandbox: Sandbox | None = None

    def __enter__(self) -> OnTwin:
        return self

    def __exit__(self, *_: object) -> None:
        self._sandbox = None
        self._cleanup.close()

    def prepare(self, script: Script) -> Script:
        self._twin = twin.fitted(self.site, script.request, is_whole=bool(self._filter))
        shape = self._twin.shape
        shape = submit_filter.with_filter(shape, self._filter) if self._filter else shape
        if not (self._sandbox and self._sandbox.shape == shape):
            self.__exit__()
            sandbox = self._cleanup.enter_context(Sandbox(shape, prefix=self._prefix))
            try:
                require_accepted(sandbox.slurm)
            except Wrong as error:
                raise CouldNotCheck(f"{error}\n`atf doctor` may tell why") from None
            self._sandbox, self.slurm = sandbox, sandbox.slurm
            self.config = queries.config(self.slurm)
        known = {name for line in self.site.slurm.nodes for name in line.names}
        strangers = set(twin.expanded(script.options.get("exclude", ""))) - known
        asked = changed(script.options, {"exclude": ",".join(sorted(strangers)) or None})
        return replace(script, options=self.fitting(asked))

    def fitting(self, asked: Mapping[str, str]) -> dict[str, str]:
        changes: dict[str, str | None] = dict.fromkeys(_NOT_IN_A_TWIN)
        for name in asked.keys() & {"nodelist", "exclude"}:
            changes[name] = self._twin.translated(asked[name])
        if others := self._other_gres(asked):
            kept = [item for item in asked["gres"].split(",") if item not in others]
            changes["gres"] = ",".join(kept) or None
        return changed(asked, changes)

    def notes(self, script: Script) -> Iterator[str]:
        conf, asked = self.site.slurm, script.options
        if conf.value("JobSubmitPlugins") and not self._filter:
            has_file = self.site.has_file(submit_filter.NAME)
            yield (
                "the twin leaves out the site's submit filter, which may change or refuse a job"
                + f". --submit-filter runs {submit_filter.NAME} in it" * has_file
            )
        lacking = [f"--{name}" for name in asked if name in _NOT_IN_A_TWIN]
        lacking += [f"--gres={item}" for item in self._other_gres(asked)]
        lacking += ["the site's cli_filter"] * bool(conf.value("CliFilterPlugins"))
        lacking += ["the site's TaskProlog"] * bool(conf.value("TaskProlog"))
        is_of_files = self.site.has_file(conf.place.path.name)
        lacking += ["accounts, QOS and their limits"] * (conf.has_database and is_of_files)
        if lacking:
            yield f"the twin leaves out {', '.join(lacking)}"
        if any(map(twin_nodes.is_guessed, self._twin.groups.values())):
            yield "the twin lacks the Cores= that AutoDetect finds, so it cannot judge sockets"

    def objection(self, command: str, word: str) -> str:
        has_plugins = self.site.has_file("plugstack.conf") or self.site.slurm.value(
            "PlugStackConfig"
        )
        return "" if has_plugins and not options.meant(word) else super().objection(command, word)

    def name_of(self, node: Node) -> str:
        return self._twin.names[node.name]

    def names_like(self, node: Node) -> Sequence[str]:
        return self._twin.kinds[node.name]

    def is_confined(self, node: Node) -> bool:
        return self._is_confined

    def is_amd(self, node: Node) -> bool:
        group = self._twin.groups[node.name]
        files = (path for line in group.lines_of("gpu") for path in line.paths)
        return _is_amd(
            [*node.gpu_types, group.autodetect.method if group.autodetect else None, *files]
        )

    @contextlib.contextmanager
    def opened(self, script: Script, record: JobRecord | None) -> Iterator[_Way]:
        assert self._sandbox
        partition = record.fields["Partition"] if record else None
        if partition != self._sandbox.site.partition:
            self._sandbox.site = replace(self._sandbox.site, partition=partition)
            vars(self._sandbox).pop("inventory", None)
        yield self._sandbox, {"partition": SITES_CHOICE, **script.request}

    def _other_gres(self, asked: Mapping[str, str]) -> list[str]:
        others = set(self.site.slurm.members("GresTypes")) - set(GPU_GRES)
        items = asked.get("gres", "").split(",")
        return [item for item in items if re.split("[:=]", item)[0] in others]


def _is_amd(signs: Iterable[str | None]) -> bool:
    """By its types, its AutoDetect= and its device files. Intel's cards have render nodes too."""
    text = " ".join(filter(None, signs))
    return bool(_AMD.search(text)) or ("renderD" in text and not _INTEL.search(text))
