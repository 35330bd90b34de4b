"""One test's use of a cluster: choosing its nodes, and judging it once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import pytest

from atf import defects
from atf.cluster.needs import Needs
from atf.cluster.node import Node
from atf.cluster.provider import Provider
from atf.errors import AtfError, AtUserLimit, CouldNotCheck, NotApplicable, Outcome, Wrong
from atf.jobs.cluster import Cluster
from atf.jobs.selection import choose_nodes, try_a_job
from atf.judge import judge
from atf.plugin.clusters import clusters_of
from atf.rules import daemons
from atf.rules.history import History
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
    history: History = field(default_factory=History)
    doubt: str | None = None
    """Such as a command that timed out. If the test then fails, that proves nothing."""
    cluster: Cluster | None = None
    nodes: list[Node] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)
    outcome: Outcome = Outcome.NOT_RUN
    """Of its set-up, call or clean-up, whichever was last."""
    went_well: bool = False
    _unseen_defects: list[defects.Defect] = field(default_factory=list)

    def begin(self, *, wants_nodes: bool) -> None:
        clusters, wanted = clusters_of(self.item.config), needs_of(self.item)
        if wanted.sandbox and not clusters.builds_shapes:
            raise NotApplicable(f"needs a sandbox of its own, for {wanted.sandbox}")
        wanted.require_version(clusters.version)
        self.provider = self.provider or clusters.provide(wanted)
        self.cluster = Cluster(self.provider, self.history)
        self.cluster.group.may_test_limits = not is_in_suite(self.item.path)
        if wants_nodes or self.item.get_closest_marker("atf_needs"):
            self.nodes = choose_nodes(self.provider, wanted)
        elif clusters.is_attached and not self.item.get_closest_marker("atf_reads_only"):
            self.provider.home = None
            try_a_job(self.provider, None)

    def end(self) -> None:
        if self.cluster:
            self.cluster.group.abandon()
            if not self.went_well:
                clusters_of(self.item.config).sandboxes.discard(self.cluster.provider)

    def known_defect(self, defect_id: str, *, shows: bool) -> None:
        __tracebackhide__ = True
        clusters, defect = clusters_of(self.item.config), defects.find(defect_id)
        if shows and defect.affects(clusters.version):
            if defect.was_seen_on(clusters.version) or defect.id in clusters.acceptance:
                raise defects.KnownDefect(defect)
            raise Wrong(
                f"{defect.description} That is like the known defect {defect.id}, which has not "
                f"been seen on Slurm {clusters.version}.",
                cure=f"To live with it, give --atf-accept-defect={defect.id}.",
            )
        # Only the test's own sandbox is sure to be exposed. A site may differ, or be patched.
        if defect.is_certain_on(clusters.version) and clusters.builds_shapes:
            self._unseen_defects.append(defect)

    def conclude(self, error: BaseException | None) -> None:
        """Raises the outcome of a test whose body has passed, or has failed with `error`."""
        __tracebackhide__ = True
        if self.cluster and (error is None or isinstance(error, defects.KnownDefect)):
            try:
                self.cluster.group.finish()
            except AssertionError as late:
                error = late
        said = self._what_the_daemons_say()
        # A known defect may well make Slurm complain, and the test has seen its very symptom.
        self.history.violations += [] if isinstance(error, defects.KnownDefect) else said
        found = judge(self.history, error)
        self.violations = list(found.violations)
        if found.outcome is Outcome.KNOWN_DEFECT and self.provider:
            # Some defects leave the controller's counts wrong.
            records = self.provider.look_at(hold.node.name for hold in self.history.holds).values()
            self.went_well = not any(each.gres_in_use or each.trouble for each in records)
            self.went_well &= not needs_of(self.item).sandbox
        elif error and found.error is error and (excuse := self._excuse(error)):
            raise CouldNotCheck(f"{excuse}, so this proves nothing: {error}") from error
        if found.error:
            raise found.error
        for defect in self._unseen_defects:
            raise Wrong(
                f"Slurm {self.history.version} is listed with the known defect {defect.id}, but "
                "does not show it. If this release fixes it, record that in atf/defects/."
            )
        self.went_well = True

    @contextlib.contextmanager
    def blaming_slurm(self) -> Iterator[None]:
        """Raises Wrong if a check cannot be made in a sandbox, and only Slurm can be why."""
        __tracebackhide__ = True
        try:
            yield
        except (NotApplicable, AtUserLimit):
            raise
        except (CouldNotCheck, LookupError, ValueError) as error:  # a wrong grant may trip a check
            self.violations = self._what_the_daemons_say()
            self.violations += judge(self.history).violations if self._own_sandbox else []
            if causes := self.violations or self._circumstances(error):
                raise Wrong("\n".join(map(str, [error, *causes]))) from error
            raise

    def conclude_skip(self) -> None:
        """A skip hides neither a broken rule nor a sandbox that lacks what it was built with."""
        __tracebackhide__ = True
        if isinstance(self.provider, Sandbox) and clusters_of(self.item.config).builds_shapes:
            require_as_built(self.provider)
        found = judge(self.history)
        self.violations = list(found.violations)
        if found.violations and found.error:
            raise found.error from None

    def failing(self, error: defects.KnownDefect) -> list[defects.Defect]:
        """Those of its defects that fail the test. In a sandbox none does."""
        clusters = clusters_of(self.item.config)
        if not clusters.is_attached:
            return []
        nodes = self.nodes or [*clusters.given_cluster().inventory.nodes.values()]
        return clusters.acceptance.failing(error.defects, nodes)

    @property
    def _own_sandbox(self) -> Sandbox | None:
        """That of one of atf's checks. A site's own test may break its sandbox on purpose."""
        is_ours = is_in_suite(self.item.path)
        return self.provider if is_ours and isinstance(self.provider, Sandbox) else None

    def _what_the_daemons_say(self) -> list[Violation]:
        logs = self._own_sandbox and self._own_sandbox.logs
        return daemons.violations(logs.crashes(), logs.new_errors()) if logs else []

    def _circumstances(self, error: Exception) -> list[str]:
        clusters = clusters_of(self.item.config)
        if not isinstance(error, CouldNotCheck):
            return []
        # Real cards, and what a site expects, are not the sandbox's to answer for.
        has_others = clusters.site.expect or self.item.get_closest_marker("atf_real_gpus")
        if has_others or not (clusters.builds_shapes and is_in_suite(self.item.path)):
            return []
        from atf.plugin import blame

        return [*filter(None, [blame.cause(error, self._own_sandbox)])]

    def _excuse(self, error: BaseException) -> str | None:
        """What, other than Slurm's handling of GPUs, may have made the test fail."""
        if isinstance(error, CouldNotCheck):
            return None
        if self.doubt or not (cluster := self.cluster):
            return self.doubt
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
