"""Tries a job: asks whether it is accepted, runs it where that is harmless, and judges it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace

from atf.errors import AtfError, CouldNotCheck, Forbidden, NeverStarts, Refused
from atf.jobs.cluster import Cluster
from atf.scripts import admission, causes, nearest, options, traps
from atf.scripts.admission import Admission
from atf.scripts.bench import Bench, OnCluster, OnTwin
from atf.scripts.running import Runner
from atf.scripts.script import CannotTell, Script
from atf.scripts.trial import Fate, Step, Trial

_NEVER_ACTED_ON = ("array", "dependency", "output", "error", "mail-type", "begin", "hold")


class Tester:
    """Use it in a `with` block. `environ` has the variables that scripts inherit."""

    def __init__(self, bench: OnCluster | OnTwin, environ: Mapping[str, str] | None = None):
        self.bench, self._environ = bench, environ or {}
        self._cleanup = contextlib.ExitStack()
        self._twin: OnTwin | None = None

    def __enter__(self) -> Tester:
        if isinstance(self.bench, OnTwin):
            self._cleanup.enter_context(self.bench)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def with_cures(self, trial: Trial) -> Trial:
        """Adds the nearest requests that work, if the job does not."""
        if trial.exit_code == 1:
            trial.nearest = nearest.search(trial, self.try_, self.admits, self.bench.site)
        return trial

    def try_(self, script: Script) -> Trial:
        trial = Trial(script, traps=list(script.traps), notes=list(script.notes))
        try:
            self._try(trial)
        except CouldNotCheck as error:
            trial.fate, trial.causes = Fate.UNKNOWN, [str(error)]
        if not_acted_on := [f"--{name}" for name in script.options if name in _NEVER_ACTED_ON]:
            trial.notes.append(f"not acted on: {', '.join(not_acted_on)}")
        trial.notes = list(dict.fromkeys(trial.notes))
        return trial

    def admits(self, script: Script) -> bool:
        """Whether it would be accepted, and could start. No job runs."""
        with contextlib.suppress(CouldNotCheck):
            return self._admission(Trial(script), self.bench, script)[1].is_clear
        return False

    def _try(self, trial: Trial) -> None:
        bench: Bench = self.bench
        script, answer = self._admission(trial, bench, trial.script)
        if isinstance(bench, OnCluster) and not (answer.refusal or answer.obstacles):
            try:
                if not answer.doubt:
                    return self._run(trial, bench, script, answer)
                trial.why_there = "no node that is up could run it"
            except CannotTell:
                raise
            except AtfError as error:
                trial.why_there = str(error)
            script, answer, bench = self._on_a_twin(trial, bench, script, answer)
        if answer.is_clear:
            return self._run(trial, bench, script, answer)
        trial.fate = Fate.REFUSED if answer.refusal else Fate.NEVER_STARTS
        trial.said = answer.refusal or answer.doubt
        trial.causes += answer.obstacles
        return causes.of_job(trial, bench, script)

    def _on_a_twin(
        self, trial: Trial, cluster: OnCluster, script: Script, answer: Admission
    ) -> tuple[Script, Admission, Bench]:
        """Of a job that the cluster has accepted."""
        nodes = cluster.nodes(answer.record.fields["Partition"] if answer.record else "")
        if answer.doubt and not any(node.record.trouble for node in nodes):
            trial.why_there = ""
            return script, answer, cluster
        if not self._twin:
            is_confined = any(node.confines_devices for node in nodes)
            self._twin = self._cleanup.enter_context(OnTwin(cluster.site, is_confined=is_confined))
        if answer.record:
            script = script.asking({"partition": answer.record.fields["Partition"]})
        trial.grants, trial.steps, trial.traps = {}, [], list(trial.script.traps)
        script, second = self._admission(trial, self._twin, replace(script, foreign=()))
        if self._twin.version[:2] != cluster.version[:2]:
            trial.notes.append(f"the cluster runs Slurm {cluster.version}, which is not at hand")
        if second.is_clear:
            return script, second, self._twin
        if not answer.doubt:
            said = second.refusal or second.doubt or second.obstacles[0]
            raise CouldNotCheck(f"the cluster accepts it, but its twin does not: {said}")
        return script, replace(second, refusal="", doubt=answer.doubt), self._twin

    def _admission(self, trial: Trial, bench: Bench, script: Script) -> tuple[Script, Admission]:
        trial.place = bench.place
        prepared = bench.prepare(script)
        trial.version = bench.version
        trial.notes += bench.notes(script)
        for flaw in script.flaws[:1]:
            result = bench.slurm.run(["sbatch", "--test-only"], input=flaw.sample)
            return prepared, Admission(result.stderr.strip() or flaw.cause)
        for word in script.foreign:
            if said := bench.objection(script.command, word):
                return prepared, Admission(said)
            trial.notes.append(f"{word} was left out, as a plugin's option")
        return prepared, admission.ask(bench.slurm, prepared, bench.config)

    def _run(self, trial: Trial, bench: Bench, script: Script, answer: Admission) -> None:
        with bench.opened(script, answer.record) as (provider, request):
            cluster = Cluster(provider)
            try:
                self._run_on(cluster, trial, bench, request)
            finally:
                cluster.group.abandon()
        if step := trial.dead_step:
            if step.call and not step.call.is_certain:
                raise CannotTell(
                    step.line, f"this step dies, if the script gets to it: {step.said}"
                )
            trial.fate, trial.said = Fate.STEP_DIES, step.said or ""
            causes.of_step(trial, step, bench)
        elif trial.fate is Fate.NEVER_STARTS:
            causes.of_job(trial, bench, script)
        else:
            trial.fate = Fate.WORKS
            trial.traps += traps.find(trial)

    def _run_on(
        self, cluster: Cluster, trial: Trial, bench: Bench, request: Mapping[str, str]
    ) -> None:
        script = trial.script
        keywords = {k: v or True for k, v in request.items() if v or not options.needs_value(k)}
        job = getattr(cluster, script.command)(as_typed=True, **keywords)
        try:
            job.started()
        except Refused:
            said = job.gate.read("log").strip()
            if not re.search("step|fatal", said):
                raise CouldNotCheck(f"Slurm accepted it at first, and then said: {said}") from None
            return trial.steps.append(Step(0, script.name, script.request, said=said))
        except (NeverStarts, Forbidden) as error:
            if isinstance(bench, OnCluster):
                raise
            trial.fate, trial.said = Fate.NEVER_STARTS, error.words
            return None
        return Runner(trial, bench, cluster, job).run(self._environ)
