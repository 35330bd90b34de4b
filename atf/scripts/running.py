"""Runs a job with a gate in place of its script, and each of its steps with a gate as program."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from atf.cluster.polling import Backoff, ticks
from atf.cluster.request import Request
from atf.errors import CouldNotCheck
from atf.jobs.cluster import Cluster
from atf.jobs.gate import Command, Gate
from atf.jobs.job import Job
from atf.jobs.task import Task
from atf.rules.view import with_readable_gpus
from atf.scripts import admission, options, ranks, shell
from atf.scripts.bench import Bench
from atf.scripts.script import CannotTell, StepChange, Trap, changed
from atf.scripts.shell import Call
from atf.scripts.trial import Grant, Step, Trial
from atf.scripts.words import UNKNOWN, Variables
from atf.slurm import queries
from atf.slurm.accounts import amounts

# What srun reads as a request. No other variable of a script reaches it: some name a program.
_REQUESTING = re.compile(
    r"S(LURM|RUN)_(CPUS_PER_(TASK|GPU)|CPU_BIND\w*|DISTRIBUTION|EXACT|EXCLUSIVE|GPUS(_PER_\w+)?"
    r"|GPU_BIND|GRES(_FLAGS)?|HINT|JOB_NUM_NODES|MEM_PER_(CPU|GPU|NODE)|NNODES|NPROCS"
    r"|NTASKS(_PER_\w+)?|OVERCOMMIT|OVERLAP|THREADS_PER_CORE|TRES_(BIND|PER_TASK)|WHOLE)"
)
_OF_THE_JOB = ("SLURM_JOB_ID", "SLURM_JOBID")
_ELSEWHERE = ("jobid", "no-allocate", "het-group", "clusters")
_NOT_FOR_STEPS = ("time", "time-min")
_PROGRAMS = re.compile(
    r"(python|pypy|julia|java|Rscript|matlab|jupyter|gmx|namd|lmp|vllm|ray|torchrun|accelerate"
    r"|deepspeed|horovodrun|mpirun|mpiexec|apptainer|singularity|uv|poetry|pixi)\b.*|python.*"
)
_LAUNCH_TIMEOUT = 60


@dataclass
class _Launched:
    step: Step
    gate: Gate
    srun: Command


class Runner:
    """Fills a trial with what a job that has started, and its steps, were given."""

    def __init__(self, trial: Trial, bench: Bench, cluster: Cluster, job: Job) -> None:
        self._trial, self._bench, self._cluster, self._job = trial, bench, cluster, job
        self._running: list[_Launched] = []
        for name, allocation in job.allocations.items():
            node = cluster.nodes[name]
            grant = Grant(node, allocation, bench.is_amd(node), bench.is_confined(node))
            trial.grants[bench.name_of(node)] = grant

    def run(self, environ: Mapping[str, str]) -> None:
        """Stops at the first step that dies."""
        trial, script = self._trial, self._trial.script
        if script.command == "srun":
            step = Step(0, script.name, script.request, script.arguments)
            return self._note(step, self._job.tasks, {})
        course = shell.follow(script.body, self._variables(environ))
        self._tell_of(course)
        try:
            for call in course.calls:
                if call.name == "wait":
                    self._end_all()
                elif call.name != "srun":
                    is_program = _PROGRAMS.fullmatch(call.name) or re.search(r"/|\0", call.words[0])
                    trial.programs += [call] * bool(is_program)
                elif not self._launch(call):
                    return None
        finally:
            self._end_all()
        if not trial.steps:
            last = next(reversed(trial.programs or course.calls), None)
            step = Step(last.line, last.text, {}, last.words) if last else Step(0, "")
            step.is_srun = False
            self._note(step, self._job.tasks[:1], last.changes if last else {})
        return None

    def _variables(self, environ: Mapping[str, str]) -> Variables:
        script, task = self._trial.script, self._job.tasks[0]
        named = set(re.findall(r"\bS(?:LURMD?|RUN)_\w+", script.body, re.ASCII)) - {"SLURM_JWT"}
        job = {**task.env, **(ranks.variables_of(task, named) if named else {})}
        if first := re.match(r"\d+", script.options.get("array", "")):
            job.update(SLURM_ARRAY_TASK_ID=first[0], SLURM_ARRAY_JOB_ID=job["SLURM_JOB_ID"])
        given = (each.partition("=") for each in script.options.get("export", "").split(","))
        exported = {name: value for name, has_value, value in given if has_value}
        return Variables(job, environ, script.arguments, {**exported}, set(exported))

    def _tell_of(self, course: shell.Course) -> None:
        notes = self._trial.notes
        if course.passed_over:
            lines = dict.fromkeys(f"line {it.line} ({it.name})" for it in course.passed_over)
            notes.append(f"passed over, since nothing of the script is run: {', '.join(lines)}")
        notes += (
            f"${name} is taken to be unset, which makes it {value or 'empty'}"
            for name, value in course.assumed.items()
            if UNKNOWN not in value
        )
        self._trial.traps += (
            Trap(
                "broken-line",
                f"A blank follows a backslash of the srun in line {line}, so the command ends "
                "there, and the next line is a command of its own.",
                "Take the blank out.",
                line,
            )
            for line in course.cut_short
        )

    def _launch(self, call: Call) -> bool:
        """Whether the step starts."""
        step, unset = self._step_of(call)
        trial = self._trial
        if not call.is_certain:
            note = (
                f"line {call.line} was tried once, since whether and how often it runs is unknown"
            )
            trial.notes += [note] * (note not in trial.notes)
        step.said = self._objection(step)
        if step.said is None:
            gate = self._cluster.group.new_gate(is_script=False)
            confined = (it.node for it in trial.grants.values() if it.node.confines_devices)
            if (files := {it.file for node in confined for it in node.gpus}) and self._binds(step):
                gate.ask_about(filter(None, files))
            words = options.words_of(self._bench.fitting(step.options))
            argv = [*_environment(call, unset), "srun", *words, f"--job-name={gate.name}"]
            launched = _Launched(step, gate, self._job.tasks[0].spawn([*argv, *gate.argv]))
            self._watch(launched)
        if step.said is not None:
            trial.steps.append(step)
            return False
        reports = gate.reports().items()
        nodes = [self._cluster.nodes[env["SLURMD_NODENAME"]] for _, env in reports]
        tasks = [
            Task(node, rank, with_readable_gpus(env, node), True, gate)
            for node, (rank, env) in zip(nodes, reports, strict=True)
        ]
        self._note(step, tasks, call.changes, gate.name)
        if call.is_background:
            self._running.append(launched)
        else:
            _end(launched)
        return True

    def _step_of(self, call: Call) -> tuple[Step, tuple[str, ...]]:
        parsed = options.parse("srun", call.words[1:])
        change = self._trial.script.step_changes.get(call.line)
        foreign = [] if change else parsed.foreign
        change = change or StepChange({})
        asked = changed(options.only(parsed.options, options.REQUEST), change.options)
        asked = changed(asked, dict.fromkeys(_NOT_FOR_STEPS))
        unknown = [f"the value of --{name}" for name, value in asked.items() if UNKNOWN in value]
        unknown += ["an option" for word in parsed.foreign if UNKNOWN in word.partition("=")[0]]
        if parsed.rest and not parsed.rest[0].strip(UNKNOWN) and parsed.rest[0]:
            unknown.append("whether its next word is an option")
        unknown += [
            f"the value of {name}"
            for name, value in call.changes.items()
            if _REQUESTING.fullmatch(name) and UNKNOWN in (value or "")
        ]
        if unknown:
            raise CannotTell(
                call.line, f"only running the script would tell {unknown[0]}: {call.text}"
            )
        is_cut_loose = any(name in call.changes for name in _OF_THE_JOB)
        if is_cut_loose or ":" in parsed.rest[:2] or parsed.options.keys() & _ELSEWHERE:
            raise CannotTell(call.line, f"this is no plain step of the script's job: {call.text}")
        foreign = [word.replace(UNKNOWN, "x") for word in foreign]
        return Step(
            call.line, call.text, asked, parsed.rest, call=call, foreign=foreign
        ), change.unset

    def _objection(self, step: Step) -> str | None:
        for word in step.foreign:
            if said := self._bench.objection("srun", word):
                return said
            self._trial.notes.append(f"line {step.line}: {word} was left out, as a plugin's option")
        if list(step.program[:1]) == [" "]:
            self._trial.causes.append(
                "a blank follows a backslash, so srun takes it for its program"
            )
            return ""
        if not step.program:
            return self._cluster.slurm.run(["srun"]).stderr.strip()
        return None

    def _binds(self, step: Step) -> bool:
        return Request({**self._trial.script.request, **step.options}).binds_gpus

    def _watch(self, launched: _Launched) -> None:
        """Waits until every task is at its gate, or else notes why the step has died."""
        step, gate, srun = launched.step, launched.gate, launched.srun
        look, looks = Backoff(first=0.3, longest=1), 0
        for _ in ticks(_LAUNCH_TIMEOUT):
            has_ended = srun.has_ended
            if gate.all_have_reported():
                return
            if has_ended:
                step.said = admission.refusal_in(replace(srun.wait(), exit_code=1), is_step=True)
                return
            if not look.is_due():
                continue
            if not any(it.is_pending for it in queries.steps(self._cluster.slurm, self._job.id)):
                continue
            if self._running:
                earlier = self._running.pop(0)
                self._note_wait(step, earlier.step)
                _end(earlier)
            elif (looks := looks + 1) > 2:
                srun.terminate()
                self._trial.causes.append("the step waits for ever for more than its job has")
                step.said = srun.stderr.strip()
                return
        srun.terminate()
        raise CouldNotCheck(f"line {step.line}: the step did not begin in {_LAUNCH_TIMEOUT} s")

    def _note_wait(self, step: Step, earlier: Step) -> None:
        """More steps than the job has GPUs are a queue on purpose, once all of them are in use."""
        busy = {
            (rank.node, gpu)
            for each in (earlier, *(it.step for it in self._running))
            for rank in each.ranks
            for gpu in rank.gpus
        }
        held = sum(len(grant.allocation.devices) for grant in self._trial.grants.values())
        if self._running and len(busy) >= held:
            return
        trap = Trap(
            "step-waits",
            f"The step in line {step.line} waits until that in line {earlier.line} has ended, "
            "since that holds the CPUs, memory or GPUs that it needs.",
            "Give each step its part with --exact, --gpus, --cpus-per-task and --mem, or let "
            "them share with --overlap.",
            step.line,
        )
        self._trial.traps += [trap] * (trap not in self._trial.traps)

    def _note(
        self, step: Step, tasks: list[Task], changes: Mapping[str, str | None], name: str = ""
    ) -> None:
        records = queries.steps(self._cluster.slurm, self._job.id) if name else []
        tres = next((it.fields.get("TRES", "") for it in records if it.name == name), "")
        step.ranks = ranks.of_tasks(
            tasks,
            self._trial.grants,
            self._bench,
            program=step.program if step.is_srun else (),
            changes=changes,
            memory=amounts(tres).get("mem", 0),
        )
        self._trial.steps.append(step)

    def _end_all(self) -> None:
        while self._running:
            _end(self._running.pop())


def _end(launched: _Launched) -> None:
    launched.gate.release()
    launched.srun.wait()


def _environment(call: Call, unset: tuple[str, ...]) -> list[str]:
    changes = {**call.changes, **dict.fromkeys(unset)}
    passed = {name: value for name, value in changes.items() if _REQUESTING.fullmatch(name)}
    gone = [word for name, value in passed.items() if value is None for word in ("-u", name)]
    return ["env", *gone, *(f"{k}={value}" for k, value in passed.items() if value is not None)]
