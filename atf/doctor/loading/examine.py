"""Has each daemon load the copy, and again without each line that it stops on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from atf.conf.conffile import Line, Malformed
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.doctor.files import malformed
from atf.doctor.finding import Finding
from atf.doctor.loading import allowed, complaints, plugins
from atf.doctor.loading.complaints import Suspect
from atf.doctor.loading.daemons import ANY_NODE, ANY_PARTITION, Daemons, Outcome
from atf.errors import BadInput, CouldNotCheck
from atf.sandbox import twin_guesses, twin_nodes
from atf.sandbox.programs import Programs
from atf.slurm import hostlist

_MOST_FAULTS, _MOST_SUSPECTS, _MOST_KINDS_OF_NODE = 60, 6, 64
_FILES_OF_PLUGINS = (
    "acct_gather.conf", "burst_buffer.conf", "helpers.conf", "job_container.conf", "mpi.conf",
    "namespace.yaml", "oci.conf", "plugstack.conf", "slurmdbd.conf", "topology.yaml",
)  # fmt: skip


@dataclass
class Loading:
    """What the daemons of one release made of a site's files."""

    findings: list[Finding] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def load(site: SiteConf, programs: Programs, broken: Collection[str] = ()) -> Loading:
    """`broken` are the nodes whose slurmd is known to stop."""
    loading = Loading()
    try:
        loading.findings += plugins.check(site, programs)
        with contextlib.ExitStack() as cleanup:
            _Examination(site, programs, Daemons(programs, cleanup), loading).run(broken)
    except CouldNotCheck as error:
        loading.unread.append(f"Slurm {programs.version} has not read all of the files: {error}")
    others = [name for name in _FILES_OF_PLUGINS if site.has_file(name)]
    loading.notes.append(
        "Slurm's daemons read a copy without the site's paths, hosts, scripts and plugins"
        + (f", and without {', '.join(others)}" if others else "")
    )
    return loading


@dataclass(frozen=True)
class _Examination:
    site: SiteConf
    programs: Programs
    daemons: Daemons
    loading: Loading

    def run(self, broken: Collection[str]) -> None:
        conf, daemons = self.site.slurm, self.daemons
        lines = allowed.to_be_parsed(conf.lines)
        left = self._sift("Every daemon", lines, self._parse, complaints.of_parsing)
        # On to the values, without the keys that Slurm does not know.
        known = {(line.place, key) for line in left for key, _ in line.pairs}
        lines = [
            Line(pairs, line.place)
            for line in conf.lines
            if (pairs := tuple(pair for pair in line.pairs if (line.place, pair[0]) in known))
        ]
        has_topology = conf.value("TopologyPlugin").endswith(("tree", "block"))
        if has_topology and not any(map(self.site.has_file, ("topology.conf", "topology.yaml"))):
            self.loading.unread.append("topology.conf is not here, and slurmctld needs it")
        topology = self._read("topology.conf") if has_topology else []
        lines = allowed.to_be_run([*lines, *topology], conf)
        lines += [ANY_PARTITION] * bool(conf.partitions)  # in case each of theirs has to go
        has_host = bool(conf.value("SlurmctldHost") or conf.value("ControlMachine"))
        start = functools.partial(daemons.start_controller, has_host=has_host)
        lines = self._sift("slurmctld", lines, start)
        self._nodes(lines, broken)

    def _parse(self, lines: list[Line]) -> Outcome:
        """Gets past each value that Slurm gives up on, since it judges no key after that.

        The fault may lie with a neutral value, so the verdict is left to the daemon that starts.
        """
        version = self.programs.version
        while said := complaints.of_giving_up(outcome := self.daemons.parse(lines)):
            if not (suspects := complaints.suspects(said, lines)):
                unread = f"Slurm {version} has not judged every key of slurm.conf: {said}"
                self.loading.unread += [unread] * (unread not in self.loading.unread)
                break
            if allowed.needs_their_database(suspects[0].key, self.site.slurm):
                who = f"Every daemon of Slurm {version}"
                self.loading.findings.append(complaints.finding(said, suspects[0], who))
            lines = suspects[0].removed_from(lines)
        return outcome

    def _nodes(self, lines: list[Line], broken: Collection[str]) -> None:
        defined = {line.place for line in lines}
        groups = [group for group in self.site.groups if group.node.place in defined]
        if not groups:  # all are dynamic
            lines.append(ANY_NODE)
        first = groups[0].names[0] if groups else "any"
        no_gres = [line for line in lines if line.kind != "grestypes"]
        cgroup = allowed.to_be_parsed(self._read("cgroup.conf"))
        self._sift("slurmd", cgroup, lambda it: self.daemons.load_node(first, no_gres, it, []))

        kinds: dict[object, list[NodeGroup]] = {}
        for group in groups:
            if group.names[0] not in broken and self._reads_these_lines(group):
                key = group.node.value("Gres"), *(line.pairs for line in _gres(group))
                kinds.setdefault(key, []).append(group)
        for number, alike in enumerate(kinds.values()):
            names = tuple(name for group in alike for name in group.names)
            if number >= _MOST_KINDS_OF_NODE:
                self.loading.unread.append(
                    f"no slurmd has read the lines of {hostlist.compress(list(names))}"
                )
                continue
            attempt = functools.partial(self.daemons.load_node, names[0], lines, [])
            self._sift("slurmd", _gres(alike[0]), attempt, nodes=names)

    def _reads_these_lines(self, group: NodeGroup) -> bool:
        if not (group.node.gres and group.lines):
            return False
        if group.promised("gpu"):
            return not twin_guesses.has_file_elsewhere(self.site, group)
        # A line of GPUs for all nodes is common where only the GPU nodes have the file.
        return all(line.nodes for line in group.lines_of("gpu"))

    def _sift(
        self,
        who: str,
        lines: list[Line],
        attempt: Callable[[list[Line]], Outcome],
        complaint_of: Callable[[Outcome], str] = complaints.of_stopping,
        nodes: tuple[str, ...] = (),
    ) -> list[Line]:
        """Notes each fault, and returns the lines without them."""
        version, findings = self.programs.version, self.loading.findings

        def outcome_of(lines: list[Line]) -> Outcome:
            outcome = attempt(lines)
            usual = self.daemons.usual_complaints if complaint_of(outcome) else set()
            return Outcome(
                outcome.has_stopped, tuple(it for it in outcome.complaints if it not in usual)
            )

        outcome = outcome_of(lines)
        removed: list[Suspect] = []
        for _ in range(_MOST_FAULTS):
            findings += complaints.defunct(outcome, lines, version)
            if not (said := complaint_of(outcome)):
                return lines
            culprit: Suspect | None = None
            # A suspect is guilty if the complaint goes with it. Two lines may share one fault.
            for _ in range(_MOST_SUSPECTS):
                if not (suspects := complaints.suspects(said, lines)):
                    break
                lines = suspects[0].removed_from(lines)
                if complaint_of(outcome := outcome_of(lines)) != said:
                    culprit = suspects[0]
                    break
            finding = complaints.finding(said, culprit, f"{who} of Slurm {version}")
            if not complaints.follows_from(removed, said, culprit):
                findings.append(dataclasses.replace(finding, nodes=nodes))
            if nodes:  # without a device, the next complaint would be of our making
                return lines
            if not culprit or culprit.key.lower() in ("clustername", "nodename"):
                break
            removed.append(culprit)
        raise CouldNotCheck("it stopped on the faults above, and there may be more")

    def _read(self, name: str) -> list[Line]:
        try:
            return self.site.lines_of(name)
        except Malformed as error:
            self.loading.findings.append(malformed(error))
            return []
        except BadInput as error:
            self.loading.unread.append(str(error))
            return []


def _gres(group: NodeGroup) -> list[Line]:
    """Without Cores=, which slurmd would hold against this machine's."""
    try:
        lines = twin_nodes.lines_with_stand_ins(twin_nodes.gres_lines(group))
    except BadInput as error:
        raise CouldNotCheck(str(error)) from None
    return [Line(tuple(it for it in line.pairs if it[0] != "Cores"), line.place) for line in lines]
