"""Searches for the route to a kind of node: harmless, open to the user, and in the site's form."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from atf.cluster import limits
from atf.cluster.inventory import Partitions
from atf.cluster.left_out import LeftOut, Obstacle
from atf.cluster.node import Node
from atf.cluster.plan import held
from atf.cluster.plan.accounting import Accounting, has_accounting
from atf.cluster.plan.guard import Guard
from atf.cluster.plan.preemption import Preemption
from atf.cluster.request import Request
from atf.cluster.route import Form, Limits, Route
from atf.cluster.site import Site
from atf.slurm import queries
from atf.slurm.answers import AnswerKind
from atf.slurm.commands import Slurm
from atf.slurm.records import NodeRecord

_FORMS = [Form(option, is_typed) for option in ("gres", "gpus") for is_typed in (False, True)]
_OPEN = {"AllowGroups": "ALL", "AllowAccounts": "ALL", "AllocNodes": "ALL", "RootOnly": "NO"}


class NoRoute(Exception):
    """One way is shut. It is kept as `fallback` if that is a fault for the checks to show."""

    def __init__(self, why: str, *, by_qos: bool = False, fallback: Route | None = None) -> None:
        super().__init__(why)
        self.by_qos, self.fallback = by_qos, fallback


class Planner:
    """A `Router` for somebody's cluster. It starts no job."""

    def __init__(self, slurm: Slurm, site: Site, run: str) -> None:
        self._slurm, self._site, self._run = slurm, site, run
        self.guard: Guard | None = None
        self.harms: dict[str, bool] = {}
        """Each that shut a way, and whether another way was found."""

    def begin(
        self, config: Mapping[str, str], partitions: Partitions, records: Mapping[str, NodeRecord]
    ) -> Planner:
        slurm, site = self._slurm, self._site
        self._config, self._partitions = config, partitions
        self._accounting = Accounting.read(slurm, config)
        self._forms = list(_FORMS if held.has_filter(config) else _FORMS[:1])
        preemption = Preemption(config, partitions, self._accounting, queries.reservations(slurm))
        if preemption.is_possible and not site.may_preempt:
            self.guard = Guard(slurm, self._run, preemption, records, site.reservation)
        return self

    def __call__(self, nodes: Sequence[Node], partitions: Sequence[str]) -> Route | LeftOut:
        node = min(nodes, key=lambda node: (bool(node.record.trouble), node.record.is_reserved))
        if self.guard and self._site.reservation:  # any will do there, and a harmless one is best
            by_partition = self.guard.preemption.by_partition
            partitions = sorted(partitions, key=lambda p: bool(by_partition(p, [node.record])))
        failures: list[NoRoute] = []
        for partition in partitions:
            for qos in self._qos_to_try():
                try:
                    route = self._through(node, partition, qos)
                except NoRoute as failure:
                    failures += [failure] * (qos is None or bool(failure.fallback))
                    if not failure.by_qos:
                        break
                else:
                    self.harms.update({str(f): True for f in failures if str(f) in self.harms})
                    return route
        if fallback := next(filter(None, (failure.fallback for failure in failures)), None):
            return fallback
        whys = "; ".join(dict.fromkeys(map(str, failures)))
        return LeftOut(Obstacle.OUT_OF_REACH, f"cannot be had: {whys}")

    def _qos_to_try(self) -> Iterator[str | None]:
        """None is the user's default, or the one of --atf-qos."""
        yield None
        for name in () if self._site.qos else self._accounting.own_qos():
            if not (self.guard and self.guard.preemption.by_qos(name)):
                yield name

    def _through(self, node: Node, partition: str, qos: str | None) -> Route:
        fields = self._partitions[partition]
        if fields.get("ReqResv") == "YES" and not self._site.reservation:
            raise NoRoute(f"partition {partition} takes only jobs of a reservation")
        if int(fields.get("MinNodes", 1)) > 1:
            raise NoRoute(f"partition {partition} takes only jobs of several nodes")
        if self.guard and not self._site.reservation:
            self._require_harmless(self.guard.preemption.by_partition(partition, [node.record]))
        may_change = held.has_filter(self._config) or has_accounting(self._config)
        is_implied = fields.get("Default") == "YES" and not (
            may_change or self.guard or self._site.partition
        )
        asked = {"partition": "" if is_implied else partition, "qos": qos or ""}
        options = tuple((name, value) for name, value in asked.items() if value)
        minutes = limits.minutes(fields.get("MaxTime", ""))
        route = Route(partition, options, limits=Limits(minutes=minutes))
        is_open = all(fields.get(key, value) == value for key, value in _OPEN.items())
        if node.record.trouble or not node.gpus or (is_open and not may_change):
            if self.guard and self._site.reservation:
                harm = self.guard.preemption.by_reservation(self._site.reservation, [node.record])
                self._require_harmless(harm)
            return route
        return self._tried(node, route)

    def _tried(self, node: Node, route: Route) -> Route:
        """The route as it turns out for a held job, in the first form that the site takes."""
        failures: list[NoRoute] = []
        for form in self._forms:
            if form.is_typed and not node.gpu_types:
                continue
            try:
                found = self._landed(node, replace(route, form=form))
            except NoRoute as failure:
                failures.append(failure)
            else:
                self._forms.sort(key=lambda each: each != form)  # the next kind is likely the same
                return found
        raise max(failures, key=lambda failure: (bool(failure.fallback), failure.by_qos))

    def _landed(self, node: Node, route: Route) -> Route:
        job = self._hold(node, route)
        if not job.record and "QOSMin" in job.answer.text:
            job = self._hold(node, replace(route, limits=self._largest_minimums(node, route)))
        if not job.record:
            said = " ".join(job.answer.text.split())
            raise NoRoute(
                f"partition {route.partition} refuses your job ({said}) {job.answer.cure}".strip(),
                by_qos="qos" in said.lower(),
                fallback=route if job.answer.kind is AnswerKind.REFUSED else None,
            )
        account, reservation = (job.record.fields.get(k, "") for k in ("Account", "Reservation"))
        if self.guard:
            self._require_harmless(
                self.guard.harm(job.partition, job.qos, reservation, [node.name])
            )
        if not job.can_be_released:
            self._require_harmless("jobs can preempt, and the filter lets no held job be released")
        landed = [p for p in job.partition.split(",") if p in node.record.members("Partitions")]
        if not landed:
            raise NoRoute(f"a submit filter moves your job to {job.partition}", fallback=route)
        fields = self._partitions[landed[0]]
        if why := why_shut(fields, job.qos, account, self._accounting):
            raise NoRoute(why, by_qos=True)
        allowed = self._accounting.limits(fields, job.qos, account, node.gpu_types)
        is_whole = replace(node, config=limits.settings_in(fields, self._config)).is_given_whole
        needed = len(node.gpus) if is_whole else max(1, allowed.least_gpus)
        if (most := allowed.gpus_of(node)).number < needed:
            limit = most.setting or f"a MinTRES of {allowed.least_gpus} GPUs"
            raise NoRoute(f"{limit} allows no job there", by_qos=True)
        options = dict(route.options)
        if (
            self.guard and self.guard.preemption.is_by_qos
        ):  # so that no other account's default holds
            options.setdefault("qos", self._site.qos or job.qos)
        return Route(landed[0], tuple(options.items()), route.form, allowed)

    def _hold(self, node: Node, route: Route) -> held.Held:
        request = Request.of(gres=f"gpu:{max(1, route.limits.least_gpus)}", node=node, time=1)
        request = route.fitted(request, [node]).with_defaults(self._site.batch_options())
        if not request.has("mem", "mem-per-cpu", "mem-per-gpu") and node.tracks_memory:
            request = request.with_defaults({"mem-per-cpu": "1"})
        options = {**request.options, **dict(route.options)}
        may_be_moved = bool(self.guard and self._config.get("jobsubmitplugins"))
        return held.submit(self._slurm, self._run, options, update=may_be_moved)

    def _largest_minimums(self, node: Node, route: Route) -> Limits:
        """Which QOS a job gets shows only once it is accepted."""
        fields = self._partitions[route.partition]
        names = [dict(route.options).get("qos") or self._site.qos or ""]
        each = [
            self._accounting.limits(fields, name, "", node.gpu_types)
            for name in (names if names[0] else [*self._accounting.own_qos(), ""])
        ]
        return Limits(
            least_gpus=max(one.least_gpus for one in each),
            least_cpus=max(one.least_cpus for one in each),
            least_memory=max(one.least_memory for one in each),
        )

    def _require_harmless(self, harm: str | None) -> None:
        if harm:
            self.harms.setdefault(harm, False)
            raise NoRoute(harm, by_qos=bool(self.guard and self.guard.preemption.is_by_qos))


def why_shut(partition: Mapping[str, str], qos: str, account: str, known: Accounting) -> str | None:
    """Without EnforcePartLimits, Slurm accepts a job that its partition will never run."""
    name = partition["PartitionName"]

    def is_shut(key: str, ours: set[str]) -> bool:
        allowed, denied = partition.get(f"Allow{key}", "ALL"), partition.get(f"Deny{key}", "")
        return bool(ours & {*denied.split(",")} or not {"ALL", *ours} & {*allowed.split(",")})

    if has_accounting(known.config) and is_shut("Qos", {qos}):
        return f"partition {name} is closed to your QOS {qos}"
    accounts = {account, *(row["Account"] for row in known.lineage(account))}
    if known.config.get("accountingstorageenforce", "none") != "none" and is_shut(
        "Accounts", accounts
    ):
        return f"partition {name} is closed to your account {account} (--atf-account names another)"
    return None
