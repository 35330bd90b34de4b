"""Requests: what the controller makes of each option, and which it turns down."""

import re

import pytest

from atf import needs
from atf.cluster.request import Request
from atf.rules import records
from atf.rules.history import Hold
from atf.slurm.gres import Allocation

from .support import NO_STEP, NO_SUCH_NODE, case, is_refused, sandbox_of, scontrol

pytestmark = needs(gpus=2, cpus=2)

TRES_OPTIONS = needs(features=("--tres-bind",))
WITH_DEFAULTS = sandbox_of(
    "gpu:2", count=2, settings={"SelectTypeParameters": "CR_Core_Memory", "DefMemPerGPU": "1000"}
)


def held(cluster, text):
    """A job that is never to start."""
    return cluster.sbatch(hold=True, as_typed=True, **Request.parse(text).options)


@pytest.mark.parametrize(
    "options",
    [
        "gpus=2 cpus-per-gpu=1 gpu-bind=closest",
        "gpus-per-node=2 mem-per-gpu=100 gpu-bind=map_gpu:1*2,0",
        "gpus-per-task=1 ntasks=2 gres-flags=enforce-binding",
        "gpus-per-socket=1 sockets-per-node=1 gpu-freq=low",
    ],
)
@needs(sandbox="requests that no submit filter changes")
def test_record_repeats_each_gpu_option(cluster, node, options):
    """A job's record shows its counts, CPUs and memory per GPU, binding and frequency."""
    record = held(cluster, options).record
    job = Hold(record.id, node, Request.parse(options), (), Allocation())

    assert list(map(str, records.as_requested(job, record))) == []


@TRES_OPTIONS
def test_record_shows_that_tasks_may_share_their_gpus(cluster, node, known_defect):
    """srun's --gres-flags=allow-task-sharing is in the record too, and tasks stay bound."""
    job = cluster.srun(gpus_per_task=1, ntasks=2, gres_flags="allow-task-sharing", node=node)

    assert sorted(task.devices for task in job.tasks) == [(gpu,) for gpu in job.allocation.gpus]
    record = job.record.text
    known_defect("task-sharing-not-recorded", shows="GresAllowTaskSharing" not in record)
    assert "GresAllowTaskSharing=Yes" in record


@pytest.mark.parametrize(
    ("options", "tres", "due"),
    [
        ("gpus=2", "mem", "2000M"),
        ("gpus=2 mem-per-gpu=300", "mem", "600M"),
        ("gres=gpu:2 nodes=2 mem-per-gpu=300", "mem", "1200M"),
        ("gpus=2 cpus-per-gpu=3", "cpu", "6"),
        ("gpus=2 ntasks-per-gpu=2", "cpu", "4"),
    ],
)
@needs(shape=WITH_DEFAULTS, sandbox="DefMemPerGPU=1000")
def test_waiting_job_counts_what_goes_with_its_gpus(cluster, options, tres, due, known_defect):
    """Limits and priorities go by a job's request, which has the CPUs and memory of its GPUs."""
    fields = held(cluster, options).record.fields
    counted = dict(re.findall(r"(\w+)=(\w+)", fields.get("ReqTRES") or fields["TRES"]))

    if options == "gpus=2":
        known_defect("request-counts-node-memory", shows=counted["mem"] == "8G")
    if "cpus-per-gpu" in options:
        known_defect("request-lacks-cpus-per-gpu", shows=counted["cpu"] == "1")
    assert counted[tres] == due


@pytest.mark.parametrize(
    "option",
    [
        "gpu-bind=nearest",
        "gpu-bind=map_gpu:a",
        "gpu-bind=mask_gpu:0xg",
        "gpu-bind=mask_gpu:1*x",
        "gpu-freq=fast",
        "gpu-freq=12x",
    ],
)
def test_malformed_value_is_refused(cluster, option, known_defect):
    """A binding, frequency or count that cannot be read is refused at submission."""
    refused = is_refused(lambda: held(cluster, f"gpus=1 ntasks=1 {option}"), "[Ii]nvalid")

    if option == "gpu-bind=nearest":
        known_defect("unknown-binding-accepted", shows=not refused)
    assert refused


@TRES_OPTIONS
def test_binding_of_a_waiting_job_can_be_changed_to_a_valid_one_only(cluster):
    """`scontrol update` stores a valid binding as it is given, and refuses a malformed one."""
    job = held(cluster, "gpus=2")
    scontrol(cluster, "update", f"JobId={job.id}", "TresBind=gres/gpu:map_gpu:1*2,0")
    cluster.slurm.run(["scontrol", "update", f"JobId={job.id}", "TresBind=gres/gpu:map_gpu:a"])

    assert job.record.fields["TresBind"] == "gres/gpu:map_gpu:1*2,0"


@pytest.mark.parametrize(
    "tres", ["gres/gpu:1", "gres/gpu", case("gres/shard:2", id="shards", shard=True)]
)
@TRES_OPTIONS
def test_tres_per_task_counts_for_each_task(cluster, node, tres):
    """Each task has its amount, 1 if none is named, and a step cannot have more than its job."""
    job = cluster.salloc(tres_per_task=tres, ntasks=2, node=node)
    each = 2 if "shard" in tres else 1
    assert len(job.allocation.gpus) + sum(job.allocation.shares.values()) == 2 * each

    step = job.step()
    assert [len(task.devices) for task in step.tasks] == [1, 1]
    assert step.tasks[0].run(["printenv", "SLURM_TRES_PER_TASK"]).stdout.startswith(tres[:8])
    step.release()
    greedy = job.step(tres_per_task=f"{tres.partition(':')[0]}:{each + 1}", ntasks=2)
    assert is_refused(greedy, NO_STEP)


def test_option_of_a_step_overrides_its_rival_in_the_environment(cluster, node):
    """In a job of --cpus-per-gpu a step may ask with --cpus-per-task."""
    job = cluster.salloc(gres="gpu:2", cpus_per_gpu=node.threads, node=node)

    assert job.step(cpus=1, ntasks=1).devices == job.allocation.gpus


@needs(sandbox="requests that no submit filter changes")
def test_cpus_per_task_overrides_cpus_per_gpu_in_the_environment(cluster, known_defect):
    """Of two options that exclude each other, the one on the command line counts."""
    cluster.history.note(argv := ["srun", "--gpus=1", "--cpus-per-task=1", "true"])
    result = cluster.slurm.run(argv, environment={"SLURM_CPUS_PER_GPU": "2"})

    known_defect("cpus-per-gpu-variable-clashes", shows="mutually exclusive" in result.stderr)
    assert result.ok, result.stderr


@pytest.mark.parametrize("name", ["A100", "1g.10gb", "rtx-6000", "progres"])
@needs(
    shape=sandbox_of("gpu:A100:1,gpu:1g.10gb:1,gpu:rtx-6000:1,gpu:progres:1"),
    sandbox="GPU types with awkward names",
)
@pytest.mark.parametrize("option", ["gres", "gpus"])
def test_type_can_have_any_name(cluster, node, name, option):
    """A type may have capitals, dots and hyphens, begin with a digit, and end in `gres`."""
    job = cluster.srun(node=node, **{option: "gpu:" * (option == "gres") + f"{name}:1"})

    assert [node.gpus[gpu].type for gpu in job.devices] == [name]


@pytest.mark.parametrize(
    "options",
    [
        "gpus-per-task=1 ntasks=2",
        "gpus=2 ntasks-per-gpu=1",
        "gpus=2 ntasks-per-gpu=1 cpus-per-task=2",
    ],
)
@needs(
    shape=sandbox_of("gpu:2", settings={"LaunchParameters": "use_interactive_step"}),
    sandbox="LaunchParameters=use_interactive_step",
)
def test_interactive_shell_sees_the_gpus_of_its_job(cluster, options, known_defect):
    """Where salloc opens its shell on the node, that starts, and has all of the job's GPUs."""
    cluster.history.note(argv := ["salloc", *Request.parse(options).argv])
    shell = cluster.provider.path / "shell"
    shell.write_text("#!/bin/sh\nprintenv CUDA_VISIBLE_DEVICES\n")
    shell.chmod(0o700)

    result = cluster.slurm.run(argv, environment={"SHELL": str(shell)})

    if "cpus-per-task" in options and not result.ok:
        known_defect("ntasks-per-gpu-short-of-cpus", shows=NO_SUCH_NODE in result.stderr)
        known_defect("ntasks-per-gpu-step-fatal", shows="SLURM_TRES_PER_TASK" in result.stderr)
    assert result.stdout.split() == ["0,1"], result.stderr


_ROOMY = needs(shape=sandbox_of("gpu:4", count=3, cpus=8), sandbox="three idle nodes")


@_ROOMY
@needs(features=("--exclusive=allocation",))
def test_step_of_an_exclusive_allocation_has_all_of_its_cpus(cluster):
    """--exclusive=allocation takes the whole node, like --exclusive, but implies no --exact."""
    for value, cpus in (("allocation", "8"), (True, "1")):
        job = cluster.srun(gres="gpu:1", ntasks=1, exclusive=value)
        assert (len(job.allocation.gpus), job.task.env["SLURM_CPUS_ON_NODE"]) == (4, cpus)


@_ROOMY
def test_each_heterogeneous_component_has_its_own_gpu_options(cluster):
    """A count per task or in total, and CPUs per GPU, hold for their component alone."""
    jobs = cluster.heterogeneous(
        {"gpus_per_task": 1, "ntasks": 3, "nodes": 1},
        {"gpus": 2, "cpus_per_gpu": 3, "nodes": 1},
        {"ntasks": 1},
    )

    given = [(len(job.allocation.gpus), len(job.allocation.cpus)) for job in jobs]
    assert given == [(3, 3), (2, 6), (0, 1)]
