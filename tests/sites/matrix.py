"""Ordinary sites, healthy or with a fault of their settings, and what their acceptance must say."""

from dataclasses import dataclass, field

from atf import NodeShape, Shape

GPUS = NodeShape(gres="gpu:4", cpus=8)
MEMORY = {"SelectTypeParameters": "CR_Core_Memory"}
SOUND = {**MEMORY, "DefMemPerCPU": "500"}
ACCOUNTING = {
    **SOUND,
    "AccountingStorageType": "accounting_storage/slurmdbd",
    "AccountingStorageEnforce": "limits,qos",
    "AccountingStorageTRES": "gres/gpu",
}
ONE_CHECK = ("-k", "plain_job_starts")


@dataclass(frozen=True)
class Site:
    name: str
    shape: Shape
    words: tuple = ()
    """What the output must hold."""
    status: int = 0
    least_right: int = 5
    arguments: tuple = ()
    expect: str = ""
    wrappers: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    before: tuple = ()
    """Commands that bring the site into its state."""
    since: tuple = ()


def site(name, *words, nodes=(GPUS,), settings=SOUND, partitions=None, **rest):
    parts = {key: rest.pop(key) for key in ("files", "scripts", "accounts") if key in rest}
    if partitions:
        parts["partitions"] = tuple(f"PartitionName={line}" for line in partitions)
    if rest.get("status") or "-k" in rest.get("arguments", ()):
        rest.setdefault("least_right", 0 if rest.get("status") else 1)
    return Site(name, Shape(nodes, settings, **parts), words, **rest)


def filtered(body):
    """A real submit filter."""
    lua = (
        f"function slurm_job_submit(job, parts, uid)\n{body}\nreturn slurm.SUCCESS\nend\n"
        "function slurm_job_modify(job, record, parts, uid) return slurm.SUCCESS end\n"
    )
    return {"settings": {**SOUND, "JobSubmitPlugins": "lua"}, "files": {"job_submit.lua": lua}}


def refusing(condition, words):
    return f'if {condition} then slurm.log_user("{words}") return slurm.ERROR end'


def connected(plugin, *lines):
    return {
        "nodes": (NodeShape(3, "gpu:2"),),
        "settings": {**SOUND, "TopologyPlugin": f"topology/{plugin}"},
        "files": {"topology.conf": "\n".join(lines) + "\n"},
        "arguments": ("-k", "two_node"),
    }


MIXED = (NodeShape(1, ""), GPUS)
STRICT = filtered(
    refusing("not (job.tres_per_node or job.tres_per_job)", "ask for a GPU")
    + refusing("job.shared == 0", " no exclusive jobs").replace("if", " if", 1)
)
STRICT_CHECKS = ("test_gpu_jobs.py", "-k", "(srun and no_gpu) or plain_job_starts")
STRICT_POLICIES = """
[[policy]]
request = "-n 1"
refused = "Ask for a GPU"
[[policy]]
request = "--exclusive --gres=gpu:1"
refused = "no exclusive jobs"
[[policy]]
request = "--gres gpu:2 -c4"
gpus = 2
cpus = 4
memory = 2000
"""
NEEDS_WCKEY = filtered(refusing("not job.wckey", "name a wckey"))
TWO_KINDS = {
    "nodes": (NodeShape(1, ""), NodeShape(2, "gpu:a:2"), NodeShape(1, "gpu:h:2,gpu:l:1")),
    "partitions": ["cpu Nodes=n1 Default=YES", "a Nodes=n[2-3]", "h Nodes=n4"],
}
VISITS = ("test_each_kind.py", "test_routing.py")
ASKED = "local asked = (job.tres_per_node or '') .. (job.tres_per_job or '')\n"
BY_TYPE = (
    "if asked:find('gpu:a') then job.partition = 'a'\n"
    "elseif asked:find('gpu:%a') then job.partition = 'h' end\n"
)
# Only srun knows this option, and insists on it.
CONTAINED = (
    'case "$*" in *--container-image=x*) ;; *) exit 1 ;; esac\n'
    'for a; do shift; [ "$a" = --container-image=x ] || set -- "$@" "$a"; done'
)
ONCE = 'mkdir "$0.once" 2>/dev/null &&'
TIMED_OUT = "echo 'Batch job submission failed: Socket timed out on send/recv' >&2; exit 1"

HEALTHY = [
    site("whole GPUs", least_right=7),
    site("whole nodes", partitions=["gpu Nodes=ALL Default=YES OverSubscribe=EXCLUSIVE"]),
    site(
        "threads, and defaults per GPU in the partition",
        nodes=(NodeShape(gres="gpu:a:2,shard:8", cpus=16, sockets=2, threads=2),),
        settings={**MEMORY, "DefMemPerCPU": "100"},
        partitions=["gpu Nodes=ALL Default=YES DefCpuPerGPU=4 DefMemPerCPU=300"],
        least_right=9,
    ),
    site(
        "memory by the GPU, and a task a core",
        nodes=(NodeShape(1, "gpu:2", cpus=16, threads=2),),
        settings={
            "SelectTypeParameters": "CR_Core_Memory,CR_ONE_TASK_PER_CORE",
            "DefCpuPerGPU": "3",
            "DefMemPerGPU": "3000",
        },
        arguments=("-k", "plain_job"),
        least_right=3,
    ),
    site(
        "no default for memory",
        "Set DefMemPerCPU or DefMemPerGPU",
        settings=MEMORY,
        arguments=("-k", "plain_job"),
    ),
    site(
        "GPUs in a hidden partition beside the default",
        "so the jobs went to partition gpu",
        nodes=MIXED,
        partitions=["cpu Nodes=n1 Default=YES", "gpu Nodes=n[2-3] Hidden=YES"],
        arguments=ONE_CHECK,
    ),
    site(
        "two partitions with GPUs beside a default without",
        "5 right, 2 not sampled",
        **TWO_KINDS,
        arguments=(*VISITS, "-k", "each_kind or routing"),
        least_right=2,
    ),
    site(
        "a filter that demands a type, and routes by it",
        "only as --gres=gpu:TYPE:N",
        **TWO_KINDS,
        **filtered(ASKED + refusing("asked:find('gpu:%d')", "name a type") + "\n" + BY_TYPE),
        arguments=VISITS,
        expect='[[policy]]\nrequest = "--gpus=h:1"\npartition = "h"\ngpus = 1',
        least_right=13,
    ),
    site(
        "a filter that demands --gpus",
        "only as --gpus=N",
        **filtered(refusing("(job.tres_per_node or ''):find('gpu')", "use --gpus")),
        arguments=VISITS,
        least_right=10,
    ),
    site(
        "separate switches",
        **connected("tree", "SwitchName=a Nodes=n[1-2]", "SwitchName=b Nodes=n3"),
    ),
    site(
        "blocks",
        since=(23, 11),
        **connected("block", "BlockName=a Nodes=n[1-2]", "BlockName=b Nodes=n3", "BlockSizes=1"),
    ),
    site(
        "a filter that talks of accounts",
        **filtered('slurm.log_user("using your default account; the Prolog is not responding")'),
        arguments=("-k", "never_runs or plain_job_starts"),
        least_right=3,
    ),
    site(
        "a filter that bars jobs, and says so",
        "says that the site refuses",
        **STRICT,
        arguments=STRICT_CHECKS,
        expect=STRICT_POLICIES,
        least_right=4,
    ),
    site(
        "an option that every job must have",
        **NEEDS_WCKEY,
        nodes=(NodeShape(1, "gpu:2", features="ib"), NodeShape(1, "gpu:2")),
        arguments=(*ONE_CHECK, "--atf-job-option=--wckey=lab", "--atf-job-option=-C ib"),
    ),
    site(
        "a container for every task",
        wrappers={"srun": CONTAINED},
        arguments=("-k", "plain_job_starts or all_gpus", "--atf-job-option=--container-image=x"),
        least_right=2,
    ),
    site(
        "a slow Prolog and Epilog",
        scripts={"Prolog": "/bin/sleep 2", "Epilog": "/bin/sleep 2"},
        arguments=ONE_CHECK,
    ),
    site(
        "a limit on a user's jobs",
        "MaxSubmitJobs",
        settings=ACCOUNTING,
        accounts=["add account lab", "add user {user} account=lab MaxSubmitJobs=2"],
        arguments=("-k", "as_many or plain_job_starts", "-rs"),
    ),
    site(
        "answers that get lost once",
        wrappers={
            "sbatch": f'{ONCE} {{ "$real" "$@" >/dev/null; {TIMED_OUT}; }}',
            "srun": f"{ONCE} {{ {TIMED_OUT}; }}",
        },
        arguments=ONE_CHECK,
    ),
    site(
        "its own name in SLURM_CLUSTERS", variables={"SLURM_CLUSTERS": "atf"}, arguments=ONE_CHECK
    ),
]

FAULTY = [
    site(
        "a default that lets no job start",
        "no job of --gres=gpu:1 starts on n1. With DefMemPerCPU=9000",
        nodes=(NodeShape(1, "gpu:2"), NodeShape(1, "gpu:2", memory=64000)),
        settings={**MEMORY, "DefMemPerCPU": "9000"},
        arguments=ONE_CHECK,
        status=1,
    ),
    site(
        "a default that strands GPUs",
        "only 2 jobs of --gres=gpu:1 fit on n2, which has 4 GPUs. With DefCpuPerGPU=3",
        settings={**SOUND, "DefCpuPerGPU": "3"},
        arguments=("-k", "as_many"),
        status=1,
    ),
    site(
        "defaults that are not applied",
        "gets 100 MB, where DefMemPerCPU=500 gives 500",
        wrappers={"srun": 'case "$*" in *--mem*) ;; *) set -- --mem=100 "$@" ;; esac'},
        arguments=("-k", "default_cpus"),
        status=1,
    ),
    site(
        "GPUs that tasks are not shown",
        "5 failed",
        nodes=(NodeShape(gres="gpu:a:2,shard:8"),),
        scripts={"TaskProlog": "echo unset CUDA_VISIBLE_DEVICES"},
        arguments=("-k", "plain_job_starts or all_gpus or a_type or two_node or shard_job"),
        status=1,
    ),
    site(
        "requests that are cut down in silence",
        "2 failed",
        wrappers={"srun": 'for a; do shift; set -- "$@" "$(echo "$a" | sed s/gpu:5/gpu:1/)"; done'},
        arguments=("-k", "never_runs"),
        status=1,
    ),
    site(
        "a filter that bars jobs, and does not say so",
        "list the request as refused in the file of --atf-expect",
        **STRICT,
        arguments=STRICT_CHECKS,
        status=1,
    ),
    site(
        "policies that do not hold",
        "should be refused with 'Ask for a GPU', but was accepted",
        "3 failed",
        settings={**MEMORY, "DefMemPerCPU": "100"},
        arguments=ONE_CHECK,
        expect=STRICT_POLICIES,
        status=1,
    ),
    site(
        "nodes that differ from the file",
        "n2 has 3 untyped GPUs, and should have 4 untyped GPUs",
        "n3 has 0 GPUs, and should have 4 untyped GPUs",
        "n4 takes no jobs",
        "n6 has 1 untyped GPUs, but is not in the file",
        "n7 is not in the cluster",
        nodes=tuple(
            NodeShape(1, gres) for gres in ("gpu:4", "gpu:3", "", "gpu:4", "gpu:4", "gpu:1")
        ),
        before=("scontrol update node=n[4-5] state=drain reason=hot",),
        arguments=ONE_CHECK,
        expect='[[nodes]]\nnames = "n[1-5,7]"\ngpus = { untyped = 4 }\n[out]\nn5 = "known"',
        status=1,
    ),
    site(
        "a filter that spells GPUs as older releases did",
        "job_submit.lua:3 looks for gres:gpu",
        "should run, but was refused",
        **TWO_KINDS,
        **filtered(
            ASKED + "if asked:find('gres:gpu') then job.partition = job.partition or 'a' end"
        ),
        arguments=("test_routing.py", "-k", "spells"),
        expect='[[policy]]\nrequest = "--gres=gpu:1"\ngpus = 1',
        since=(23, 11),
        status=1,
    ),
    site(
        "a filter that routes --gres and not --gpus",
        "a job of --gres=gpu:a:1 goes to partition a, but one of --gpus=a:1 is refused",
        "goes to partition a, and should go to h",
        **TWO_KINDS,
        **filtered("local asked = job.tres_per_node or ''\n" + BY_TYPE),
        arguments=("test_routing.py", "-k", "alike"),
        expect='[[policy]]\nrequest = "--gres=gpu:a:1"\npartition = "h"',
        status=1,
    ),
    site(
        "a default of another partition that refuses every plain job",
        "no job of --gres=gpu:1 starts on n1 in partition big. With DefMemPerCPU=9000",
        "raise MaxCPUsPerNode=2",
        partitions=[
            "gpu Nodes=ALL Default=YES",
            "big Nodes=ALL DefMemPerCPU=9000",
            "few Nodes=ALL DefCpuPerGPU=4 MaxCPUsPerNode=2",
        ],
        arguments=("test_routing.py", "--atf-free-gpus"),
        status=1,
    ),
    site(
        "idle nodes under a reservation",
        "--atf-reservation=fix",
        before=("scontrol create reservation=fix nodes=ALL users=root start=now duration=9",),
        arguments=ONE_CHECK,
        status=1,
    ),
    site(
        "another cluster in SLURM_CLUSTERS",
        "SLURM_CLUSTERS=other sends your jobs elsewhere",
        variables={"SLURM_CLUSTERS": "other"},
        status=1,
    ),
]
