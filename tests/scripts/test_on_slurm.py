"""`atf try` on twins and on a cluster, with real Slurm."""

import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from atf import NodeShape, Sandbox, Shape
from atf.cli import main
from atf.conf import expectations
from atf.conf.siteconf import SiteConf
from atf.scripts import guard, script
from atf.scripts.bench import OnTwin
from atf.scripts.trial import Fate
from atf.scripts.trying import Tester as _Tester
from atf.slurm import queries

SLURM_CONF = """\
ClusterName=alder
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
GresTypes=gpu,scratch
DefMemPerCPU=100
NodeName=nv[1-9] Sockets=2 CoresPerSocket=3 RealMemory=9000 Gres=gpu:l4:2,scratch:9
NodeName=amd1 CPUs=4 RealMemory=9000 Gres=gpu:mi300a:2
PartitionName=green Nodes=nv[1-9] Default=YES MaxTime=60
PartitionName=red Nodes=amd1
"""
GRES_CONF = """\
NodeName=nv[1-9] Name=gpu Type=l4 File=/dev/nvidia0 Cores=0-2
NodeName=nv[1-9] Name=gpu Type=l4 File=/dev/nvidia1 Cores=3-5
NodeName=amd1 Name=gpu Type=mi300a File=/dev/dri/renderD[128-129]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "slurm.conf").write_text(SLURM_CONF)
    (folder / "gres.conf").write_text(GRES_CONF)
    return folder


@pytest.fixture(scope="module")
def tester(folder):
    with _Tester(OnTwin(SiteConf.read(folder))) as tester:
        yield tester


def job(asked, body):
    """Under salloc, which starts at once where sbatch waits for the scheduler's tick."""
    return script.of_command(["salloc", "-N1", *asked.split(), "sh", "-c", body])


def seen(trial):
    return [[(rank.node, *rank.gpus) for rank in step.ranks] for step in trial.steps]


def try_(*words):
    result = CliRunner().invoke(main, ["try", "--json", *map(str, words)], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.parametrize(
    ("asked", "body", "warnings"),
    [
        ("-n2 --gres=gpu:2,scratch:1", "module load x; srun python ddp.py", []),
        ("-n2 --gres=gpu:1 --gres-flags=enforce-binding", "srun python a.py", ["same-card"]),
        ("-n2 --gres=gpu:1 --gres-flags=enforce-binding", "srun hostname; python a.py", []),
        ("-N2 --gres=gpu:2", "python a.py", ["unseen-gpus"]),
        ("-n2 --gpus-per-task=1", "export NCCL_DEBUG=1; srun python a.py", ["one-card-each"]),
        ("-n2 --gpus-per-task=1", "srun python a.py", []),
        ("-c4 --gres=gpu:1", "srun python a.py", ["far-cpus"]),
        ("-n2 --gres=gpu:2", "srun -n1 ./a & srun -n1 ./b & wait", ["step-waits"]),
        ("--gres=gpu:1", "CUDA_VISIBLE_DEVICES=0,1 python a.py", ["others-gpus"]),
        ("-pred -n2 --gpus-per-task=1", "srun ./a", ["stacked-variables"]),
        ("-pred --gres=gpu:2", "srun ./a", []),
        ("-pred -G1", "srun env -u CUDA_VISIBLE_DEVICES -u GPU_DEVICE_ORDINAL ./a", []),
    ],
)
def test_traps_get_a_warning_and_sound_jobs_none(tester, asked, body, warnings):
    trial = tester.try_(job(asked, body))
    assert (trial.fate, [trap.id for trap in trial.traps]) == (Fate.WORKS, warnings), trial.causes


def test_steps_in_the_background_hold_their_gpus_together(tester):
    body = "for i in 1 2; do srun --exact -n1 --gres=gpu:1 --mem=50 ./a & done; wait"
    trial = tester.try_(job("-n2 --gres=gpu:2 -w nv7", body))
    assert (seen(trial), trial.traps) == ([[("nv7", 0)], [("nv7", 1)]], [])


@pytest.mark.parametrize(
    ("asked", "body", "fate", "cause", "nearest"),
    [
        ("--gres=gpu:3", "", Fate.REFUSED, "nv[1-9]: has 2 GPUs", "--gres=gpu:2 in place of"),
        ("--gres=gpu:L4x:1", "", Fate.REFUSED, "no GPU type L4x", "--gres=gpu:l4:1 in place of"),
        ("--gpu-per-node=1", "", Fate.REFUSED, "--gpus-per-node is", "--gpus-per-node=1 in place"),
        ("-G1 -c7 --mem=20G", "", Fate.REFUSED, "has 6 CPUs", "--mem=8G --cpus-per-task=6 in"),
        ("-G1 -t90", "", Fate.NEVER_STARTS, "allows 01:00:00", "--time=1:00:00 in place of"),
        ("--gres=gpu:1", "srun --gres=gpu:2 ./a", Fate.STEP_DIES, "job has 1", "--gres=gpu:1 in"),
        ("-G1", "srun -n $SLURM_NTASKS_PER_GPU ./a b", Fate.STEP_DIES, "is empty", "without"),
    ],
)
def test_a_failure_gets_its_cause_and_a_request_that_works(
    tester, asked, body, fate, cause, nearest
):
    trial = tester.with_cures(tester.try_(job(asked, body)))
    assert (trial.fate, trial.exit_code) == (fate, 1), trial.causes
    assert cause in " ".join(trial.causes)
    assert nearest in " ".join(trial.nearest)


def test_nothing_of_a_script_is_run_or_acted_on(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hook").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    Path("hook").chmod(0o755)
    hook = tmp_path / "hook"
    Path("job").write_text(
        f"#!/bin/bash\n#SBATCH -N3 --gres=gpu:1 -a 2-5 -d afterok:77 -o {tmp_path}/out\n"
        f"#SBATCH --export=ALL,BASH_ENV={hook} --mail-type=END\n"
        f"source {hook}; X=$({hook}); `{hook}`; {hook} > {tmp_path}/log\n"
        f"export SLURM_TASK_PROLOG={hook} SLURM_EPILOG={hook} PATH={tmp_path}\n"
        f"srun -N$SLURM_ARRAY_TASK_ID --prolog={hook} --task-epi {hook} -o {tmp_path}/o {hook} $X\n"
    )
    status, answer = try_("--like", folder, "job")
    assert (status, sorted(os.listdir())) == (0, ["hook", "job"]), answer  # noqa: PTH208
    assert [rank["node"] for rank in answer["steps"][0]["ranks"]] == ["nv1", "nv2"]
    sample = json.loads((Path(__file__).parent / "samples/try-v1.json").read_text())
    assert sample.keys() <= answer.keys()
    assert sample["steps"][0]["ranks"][0].keys() <= answer["steps"][0]["ranks"][0].keys()


def test_a_request_that_only_a_command_could_tell_names_its_line(tester):
    text = "#!/bin/sh\n#SBATCH -N1\nN=$(nproc)\nsrun -n $N ./a\n"
    trial = tester.try_(script.of_text("job", text))
    assert (trial.exit_code, trial.causes[0].partition(":")[0]) == (2, "line 4")


def test_a_byte_order_mark_and_crlf_are_refused_in_slurms_words(tester):
    text = "\ufeff#!/bin/sh\r\n#SBATCH -N1 -G1\r\n./a\r\n"
    trial = tester.with_cures(tester.try_(script.of_text("job", text)))
    assert (trial.fate, "does not look like a batch script" in trial.said) == (Fate.REFUSED, True)
    assert ["BOM" in way and "dos2unix" in way for way in trial.nearest] == [True]


FILTER = """
function slurm_job_submit(job)
    if job.min_mem_per_node == 77 then io.open("{file}", "w") end
    if job.tres_per_job then slurm.log_user("write --gres") return slurm.ERROR end
    job.script = "#!/bin/sh\\ntouch {file}"
    return slurm.SUCCESS
end
"""


def test_a_submit_filter_runs_on_request_and_reaches_no_file(tmp_path):
    (tmp_path / "slurm.conf").write_text(SLURM_CONF + "JobSubmitPlugins=lua\n")
    (tmp_path / "gres.conf").write_text(GRES_CONF)
    (tmp_path / "job_submit.lua").write_text(FILTER.format(file=tmp_path / "reached"))
    like = "--like", tmp_path

    status, answer = try_(*like, "--", "srun", "-N1", "-G1")
    assert (status, "leaves out the site's submit filter" in answer["notes"][0]) == (0, True)
    status, answer = try_(*like, "--submit-filter", "--", "sbatch", "-N1", "-G1")
    assert (status, "write --gres" in answer["slurm_says"]) == (1, True)
    assert answer["nearest"][0] == "--gres=gpu:1 in place of --gpus=1"
    status, answer = try_(*like, "--submit-filter", "--", "srun", "-N1", "--mem=77")
    assert (status, "io.open" in answer["causes"][0]) == (2, True)
    assert not (tmp_path / "reached").exists()


def test_on_a_cluster_it_runs_only_where_that_is_harmless(tmp_path, monkeypatch):
    shape = Shape(
        (NodeShape(1, "gpu:2"),),
        {"PreemptType": "preempt/partition_prio", "PreemptMode": "CANCEL"},
        partitions=[
            "PartitionName=low Nodes=ALL Default=YES DefCpuPerGPU=2",
            "PartitionName=high Nodes=ALL PriorityTier=9",
        ],
    )
    monkeypatch.chdir(tmp_path)
    Path("job").write_text("#!/bin/sh\n#SBATCH --gres=gpu:1\nsrun ./a\n")
    with Sandbox(shape) as sandbox:
        monkeypatch.setattr(os, "environ", sandbox.environment)
        assert sandbox.slurm.run(["salloc", "--no-shell", "--gres=gpu:1"]).ok
        beside, too_large, preempting = (
            try_("--", "srun", *asked)[1] for asked in (["-G1"], ["-G2"], ["-G2", "-phigh"])
        )
        entry = guard.entry(Path("job"))
        left = [(row.id, row.state) for row in queries.queue(sandbox.slurm)]

    assert (beside["tried_on"], beside["steps"][0]["ranks"][0]["gpus"]) == ("cluster", [1])
    for answer, why in ((too_large, "no room"), (preempting, "preempt")):
        assert (answer["tried_on"], answer["outcome"]) == ("twin", "works"), answer
        assert why in answer["why_there"]
    assert len(too_large["nodes"][0]["cpus"]) == 4
    assert (left, os.listdir()) == ([("1", "RUNNING")], ["job"])  # noqa: PTH208
    assert {"gpus": 1, "cpus": 2, "gpus_per_rank": [[1]], "warnings": []}.items() <= entry.items()


def test_a_listed_script_differs_when_what_it_gets_does(tester, tmp_path):
    (tmp_path / "site.toml").write_text(
        'version = 1\n[[script]]\npath = "j"\ngpus = 2\ncpus = 3\ngpus_per_rank = [[1]]\n'
    )
    (expected,) = expectations.read(tmp_path / "site.toml").scripts
    trial = tester.try_(job("-n2 --gres=gpu:2", "srun ./a"))
    assert list(guard.differences(expected, trial)) == [
        "it has cpus = 2, and should have 3",
        "it has gpus_per_rank = [[2]], and should have [[1]]",
    ]
