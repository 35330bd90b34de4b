"""One test's use of a cluster: choosing its nodes, and judging it once."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

import pytest

from atf import defects
from atf.cluster.needs import Needs
from atf.cluster.node import Node
from atf.cluster.provider import Provider
from atf.errors import AtfError, CouldNotCheck, NotApplicable, Wrong
from atf.jobs.cluster import Cluster
from atf.jobs.selection import choose_nodes, try_a_job
from atf.plugin.clusters import clusters_of
from atf.rules.holds import judge
from atf.rules.violation import Violation
from atf.sandbox.pool import require_as_built
from atf.sandbox.provider import Sandbox
from atf.suite import is_in_suite


def needs_of(item: pytest.Item) -> Needs:
    return Needs.combine(marker.kwargs for marker in item.iter_markers("atf_needs"))


@dataclass
class Trial:
    item: pytest.Item
    provider: Provider | None = None
    """The function API sets it to its module's, which the fixtures then use too."""
    commands: list[str] = field(default_factory=list)
    """Those that the function API ran."""
    cluster: Cluster | None = None
    nodes: list[Node] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)
    went_well: bool = False
    _unseen_defects: list[defects.Defect] = field(default_factory=list)

    def begin(self, *, wants_nodes: bool) -> None:
        clusters, wanted = clusters_of(self.item.config), needs_of(self.item)
        if wanted.sandbox and not clusters.builds_shapes:
            raise NotApplicable(f"needs a sandbox of its own, for {wanted.sandbox}")
        wanted.require_version(clusters.version)
        self.provider = self.provider or clusters.provide(wanted)
        self.cluster = Cluster(self.provider)
        self.cluster.group.may_test_limits = not is_in_suite(self.item.path)
        if wants_nodes or self.item.get_closest_marker("atf_needs"):
            self.nodes = choose_nodes(self.provider, wanted)
        if clusters.is_attached and not self.item.get_closest_marker("atf_reads_only"):
            try_a_job(self.provider, next(iter(self.nodes), None))

    def end(self) -> None:
        if self.cluster:
            self.cluster.group.abandon()
            if not self.went_well:
                clusters_of(self.item.config).sandboxes.discard(self.cluster.provider)

    def known_defect(self, defect_id: str, *, shows: bool) -> None:
        __tracebackhide__ = True
        clusters, defect = clusters_of(self.item.config), defects.find(defect_id)
        if shows and defect.affects(clusters.version):
            raise defects.KnownDefect(defect)
        # Only the test's own sandbox is sure to be exposed. A site may differ, or be patched.
        if defect.is_certain_on(clusters.version) and clusters.builds_shapes:
            self._unseen_defects.append(defect)

    def judge(self, cluster: Cluster, error: AssertionError | None) -> None:
        """Raises the outcome of a test whose body has passed, or has failed with `error`."""
        __tracebackhide__ = True
        if error is None or isinstance(error, defects.KnownDefect):
            try:
                cluster.group.finish()
            except AssertionError as leak:
                error = leak
        self.violations = judge(cluster.history.holds)
        if isinstance(error, defects.KnownDefect):
            holds = cluster.history.holds
            self.violations = defects.unexcused(error.defects, self.violations, holds)
            if not self.violations:
                # Some defects leave the controller's counts wrong.
                records = cluster.provider.look_at(hold.node.name for hold in holds).values()
                self.went_well = not any(each.gres_in_use or each.trouble for each in records)
                self.went_well &= not needs_of(self.item).sandbox
                raise error
            error = None
        if error:
            if excuse := self._excuse(cluster, error):
                raise CouldNotCheck(f"{excuse}, so this proves nothing: {error}") from error
            raise error
        self._require_no_violation()
        for defect in self._unseen_defects:
            raise Wrong(
                f"Slurm {cluster.version} is listed with the known defect {defect.id}, but does "
                "not show it. If this release fixes it, record that in atf/defects/."
            )
        self.went_well = True

    def judge_skip(self) -> None:
        """A skip hides neither a broken rule nor a sandbox that lacks what it was built with."""
        clusters = clusters_of(self.item.config)
        if isinstance(self.provider, Sandbox) and clusters.builds_shapes:
            require_as_built(self.provider)
        if self.cluster:
            holds, version = self.cluster.history.holds, self.cluster.version
            self.violations = [v for v in judge(holds) if not defects.explaining(v, holds, version)]
            self._require_no_violation()

    def failing(self, error: defects.KnownDefect) -> list[defects.Defect]:
        """Those of its defects that fail the test. In a sandbox none does."""
        clusters = clusters_of(self.item.config)
        if not clusters.is_attached:
            return []
        nodes = self.nodes or [*clusters.given_cluster().inventory.nodes.values()]
        return clusters.acceptance.failing(error.defects, nodes)

    def _require_no_violation(self) -> None:
        __tracebackhide__ = True
        if self.violations:
            raise Wrong("\n".join(dict.fromkeys(map(str, self.violations)))) from None

    def _excuse(self, cluster: Cluster, error: AssertionError) -> str | None:
        """What, other than Slurm's handling of GPUs, may have made the test fail."""
        if isinstance(error, CouldNotCheck):
            return None
        if isinstance(error.__context__, NotApplicable):
            raise error.__context__
        if isinstance(error.__context__, CouldNotCheck):  # as in pytest.raises(match=...)
            return str(error.__context__)
        with contextlib.suppress(AtfError):
            if disturbance := cluster.group.disturbance():
                return disturbance
            relies_on_idle_nodes = needs_of(self.item).wants_idle_nodes and not self.violations
            if relies_on_idle_nodes and clusters_of(self.item.config).is_attached:
                nodes = [node.name for node in self.nodes]
                if visitors := cluster.group.visitors(nodes, lately=True):
                    return f"job {visitors[0]}, not this test's, came to {', '.join(nodes)}"
        return None


_TRIAL = pytest.StashKey[Trial]()


def trial_of(item: pytest.Item) -> Trial:
    return item.stash.setdefault(_TRIAL, Trial(item))
