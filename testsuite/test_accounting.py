"""What the accounting database records of GPUs, MPS shares and shards, and its limits on them.

These tests only read the database. Those of limits run only where `accounts` has filled it: in a
sandbox, and on the throwaway cluster of `docker/run --profile accounting`.
"""

import pytest

from atf import NodeShape, Refused, Shape, needs
from atf.cluster.polling import ticks
from atf.cluster.shape import SLURMDBD
from atf.errors import CouldNotCheck
from atf.slurm.records import FINAL_STATES

from .support import case

KINDS = "gpu", "mps", "shard"


def accounts(shares):
    """Command lines for sacctmgr, which set the limits that the tests look for."""
    limits = f"gres/gpu=2,gres/{shares}=12"
    return (
        f"add qos atf-total GrpTRES={limits}",
        f"add qos atf-per-user MaxTRESPerUser={limits}",
        f"add qos atf-per-job MaxTRESPerJob={limits}",
        "add account unlimited",
        f"add account atf-total GrpTRES={limits}",
        f"add account atf-per-job MaxTRESPerJob={limits}",
        "add user {user} Account=unlimited,atf-total,atf-per-job DefaultAccount=unlimited "
        "QOS=normal,atf-total,atf-per-user,atf-per-job DefaultQOS=normal",
    )


def sandbox_for(kind, tracking):
    """Tests share these, since each starts a database."""
    shares = "shard" if kind == "shard" else "mps"
    nodes = (NodeShape(gres=f"gpu:4,{shares}:96"),)
    settings = {"AccountingStorageType": SLURMDBD, "AccountingStorageTRES": "gres/gpu"}
    if not tracking:
        return Shape(nodes, settings)
    settings |= {
        "AccountingStorageTRES": f"gres/gpu,gres/{shares}",
        "AccountingStorageEnforce": "associations,limits,qos",
        "ClusterName": "atf-limits",
    }
    return Shape(nodes, settings, accounts=accounts(shares))


def needs_database(kind, *, tracking=True):
    def suits(node):
        has_database = node.has_setting("AccountingStorageType", SLURMDBD)
        is_tracked = node.has_setting("AccountingStorageTRES", f"gres/{kind}")
        return has_database and is_tracked == tracking

    words = f"an accounting database that {'tracks' if tracking else 'leaves out'} gres/{kind}"
    shape = sandbox_for(kind, tracking)
    return needs(mps=kind == "mps", shard=kind == "shard", having={words: suits}, shape=shape)


each_kind = pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=needs_database(kind)) for kind in KINDS]
)
on_our_own_cluster = needs(
    having={
        "the limits that atf sets on clusters of its own": (
            lambda node: node.config.get("clustername") in ("atf-limits", "atf-docker")
        )
    }
)


def gres_in(tres):
    """`cpu=1,gres/gpu=2` is {"gpu": 2}."""
    counts = dict(item.split("=") for item in tres.split(",") if item)
    return {kind: int(counts[f"gres/{kind}"]) for kind in KINDS if f"gres/{kind}" in counts}


def recorded(cluster, job, field, *steps):
    """One TRES field of an ended job and of these steps, in that order."""
    wanted = [job.id, *(step.id for step in steps)]
    columns = f"--format=JobID,State,{field}"
    # The controller hands its records to the database in its own time.
    for _ in ticks(60, first=0.1, longest=2):
        text = cluster.slurm.query(
            "sacct", "--noheader", "--parsable2", f"--jobs={job.id}", columns
        )
        rows = (line.split("|") for line in text.splitlines())
        # 22.05 may record a short job's end before its start, which brings the TRES.
        ended = {name: tres for name, state, tres in rows if state in FINAL_STATES and tres}
        if ended.keys() >= set(wanted):
            return [gres_in(ended[name]) for name in wanted]
    raise CouldNotCheck(f"after 60 s sacct has not seen the end of {', '.join(wanted)}:\n{text}")


def amount(node, kind):
    """A count that a job can have, and a step half of."""
    return 2 if kind == "gpu" else node.shares_per_gpu(kind) // 2 * 2


def limit_of(cluster, holder, field, kind):
    """The limit of {"account": NAME} or {"qos": NAME}."""
    ((option, name),) = holder.items()
    what = ["qos", name] if option == "qos" else ["association", f"account={name}"]
    text = cluster.slurm.query("sacctmgr", "-nP", "show", *what, f"format={field}")
    return gres_in(text.splitlines()[0])[kind]


@each_kind
@needs(gpus=2)
def test_job_is_recorded_with_what_it_asked_and_got(cluster, node, kind, launch):
    """sacct shows a job's GPUs or shares as requested and as allocated, and none of the other."""
    count = amount(node, kind)
    job = launch(node=node, gres=f"{kind}:{count}")
    job.release()

    assert recorded(cluster, job, "ReqTRES") == [{kind: count}]
    assert recorded(cluster, job, "AllocTRES") == [{kind: count}]


@needs_database("shard", tracking=False)
def test_shards_are_not_recorded_unless_tracked(cluster, node):
    """Without gres/shard in AccountingStorageTRES, sacct shows no shards for a job of one."""
    job = cluster.srun(node=node, gres="shard:1")
    job.release()

    assert recorded(cluster, job, "AllocTRES") == [{}]


@each_kind
@needs(gpus=2)
def test_each_step_is_recorded_with_its_own_part(cluster, node, kind):
    """A step is charged what it asked for, all of its job's if it inherits, or nothing."""
    count = amount(node, kind)
    job = cluster.sbatch(node=node, gres=f"{kind}:{count}")
    steps = []
    for gres in (f"{kind}:{count // 2}", None, "none"):
        steps.append(job.step(gres=gres))
        steps[-1].release()
    job.release()

    seen = recorded(cluster, job, "AllocTRES", *steps)
    assert seen == [{kind: count}, {kind: count // 2}, {kind: count}, {}]


@each_kind
@needs(nodes=2, gpus=2)
def test_record_adds_up_over_nodes(cluster, nodes, kind):
    """--gres is per node, so a job and a step on two nodes are charged twice that."""
    count = min(amount(node, kind) for node in nodes)
    job = cluster.sbatch(nodes=nodes, gres=f"{kind}:{count}")
    step = job.step().started()
    job.release()

    assert recorded(cluster, job, "AllocTRES", step) == [{kind: 2 * count}] * 2


@each_kind
@on_our_own_cluster
@needs(gpus=3, jobs=2)
@pytest.mark.parametrize(
    ("holder", "field", "reason"),
    [
        ({"account": "atf-total"}, "GrpTRES", "AssocGrpGRES"),
        ({"qos": "atf-total"}, "GrpTRES", "QOSGrpGRES"),
        ({"qos": "atf-per-user"}, "MaxTRESPerUser", "QOSMaxGRESPerUser"),
    ],
    ids=["association", "qos", "qos-per-user"],
)
def test_limit_on_the_total_holds_the_next_job(cluster, node, kind, holder, field, reason):
    """Jobs can use a limit up. The next waits beside free devices, says why, and starts after."""
    limit = limit_of(cluster, holder, field, kind)
    first = cluster.sbatch(node=node, gres=f"{kind}:{limit}", **holder).started()

    second = cluster.sbatch(node=node, gres=f"{kind}:1", **holder)
    assert second.pending_reason() == reason

    first.release()
    assert second.devices == second.allocation.devices


@each_kind
@on_our_own_cluster
@needs(gpus=3, alone=True)
@pytest.mark.parametrize(
    ("holder", "reason"),
    [
        ({"account": "atf-per-job"}, "AssocMaxGRESPerJob"),
        ({"qos": "atf-per-job"}, "QOSMaxGRESPerJob"),
    ],
    ids=["association", "qos"],
)
def test_limit_per_job_holds_a_job_of_one_more(cluster, node, kind, holder, reason):
    """A job of exactly the limit runs. One of one more waits on an idle node, and says why."""
    limit = limit_of(cluster, holder, "MaxTRESPerJob", kind)
    cluster.sbatch(node=node, gres=f"{kind}:{limit}", **holder).release()

    too_large = cluster.sbatch(node=node, gres=f"{kind}:{limit + 1}", **holder)
    assert too_large.pending_reason() == reason


@needs_database("gpu")
@on_our_own_cluster
@needs(nodes=2, gpus=3, alone=True, features=("limits for each component of a heterogeneous job",))
def test_each_heterogeneous_component_is_held_to_its_own_limit(cluster, nodes):
    """A component is free of the first one's QOS, and is refused if it exceeds its own."""
    limited = {"qos": "atf-per-job"}
    limit = limit_of(cluster, limited, "MaxTRESPerJob", "gpu")

    def submit(first, second):
        return cluster.heterogeneous(
            {"node": nodes[0], "gres": "gpu:1", **first},
            {"node": nodes[1], "gres": f"gpu:{limit + 1}", **second},
        )

    jobs = submit(limited, {"qos": "normal"})
    assert [len(job.allocation.gpus) for job in jobs] == [1, limit + 1]
    jobs[0].release()

    with pytest.raises(Refused, match=r"QOSMaxGRESPerJob|accounting/QOS policy"):
        submit({"qos": "normal"}, limited)[0].is_waiting()


def weighing(flags, **settings):
    weights = "TRESBillingWeights=CPU=1,Mem=4G,GRES/gpu=10"
    settings |= {"AccountingStorageType": SLURMDBD, "AccountingStorageTRES": "gres/gpu"}
    settings |= {"PriorityFlags": flags, "SelectTypeParameters": "CR_Core_Memory"}
    partitions = (f"PartitionName=main Nodes=ALL Default=YES {weights}",)
    return Shape((NodeShape(1, "gpu:2"),), settings, partitions=partitions)


_BY_SUM = weighing("", PriorityType="priority/multifactor", PriorityWeightTRES="GRES/gpu=1000")


@pytest.mark.parametrize(
    "due",
    [
        case(3 + 4 + 20, id="sum", shape=_BY_SUM),
        case(20, id="most", shape=weighing("MAX_TRES")),
        case(
            4 + 20, id="most-and-gres", shape=weighing("MAX_TRES_GRES"), features=("MAX_TRES_GRES",)
        ),
    ],
)
@needs(sandbox="TRESBillingWeights")
def test_job_is_billed_for_its_gpus(cluster, due):
    """TRESBillingWeights weighs CPUs, memory and GPUs, and PriorityFlags says how they add up."""
    fields = cluster.srun(gres="gpu:2", cpus=3, mem=1024).started().record.fields

    assert f"billing={due}" in (fields.get("AllocTRES") or fields["TRES"]).split(",")


@needs(shape=_BY_SUM, sandbox="PriorityWeightTRES")
def test_priority_grows_with_the_part_of_the_gpus_that_a_job_asks_for(cluster):
    """Half of the partition's GPUs earn half of their PriorityWeightTRES."""
    jobs = [cluster.sbatch(gres=f"gpu:{count}", begin="now+1hour") for count in (1, 2)]
    half, whole = (int(job.record.fields["Priority"]) for job in jobs)

    assert whole - half == 500
