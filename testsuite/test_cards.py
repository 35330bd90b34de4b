"""Real NVIDIA cards are what Slurm says of them. Skipped where there is no card to ask.

Each look at a card also checks that it is empty, healthy, and what site.toml demands.
The smoke tests take from here only what test_each_kind.py does not see.
"""

import pytest

from atf import NotApplicable, Refused, needs
from atf.errors import Forbidden
from atf.gpu.inspection import Cards, binds_to_sockets
from atf.rules.cards.promises import trespass

from .support import case


@pytest.fixture
def ask(cluster, node):
    """Checks the cards of some jobs, and returns what each was granted and shown."""
    cards = Cards(cluster)
    cards.require(node)

    def ask(*jobs, **options):
        __tracebackhide__ = True
        looks = cards.check(*jobs, **options)
        cards.require(node)
        return looks

    return ask


@pytest.mark.parametrize(
    "gres",
    [
        case("gpu:1", id="one GPU", whole_nodes_too=True),
        pytest.param(
            "gpu:2", id="two GPUs", marks=[needs(gpus=2, whole_nodes_too=True), pytest.mark.smoke]
        ),
        case("shard:1", id="a shard", shard=True),
    ],
)
def test_job_computes_on_as_many_cards_as_it_was_granted(cluster, node, ask, gres):
    """The driver shows a job the very cards that it was granted, and each computes rightly."""
    job = cluster.srun(gres=gres, node=node, ntasks=1)

    (look,) = ask(job)
    assert len(look.gpus) >= int(gres.partition(":")[2])  # more where nodes are given whole


@needs(gpus=2, jobs=2)
def test_jobs_at_once_compute_on_different_cards(cluster, node, ask):
    """Jobs of one GPU each that run side by side have cards of different UUIDs."""
    jobs = [cluster.srun(gres="gpu:1", node=node) for _ in "ab"]

    first, second = ask(*jobs)
    assert first.uuids != second.uuids


@needs(types=1, whole_nodes_too=True)
def test_card_is_of_the_type_that_slurm_calls_it(cluster, node, ask):
    """Where a type names a model, as a100 does, a job of that type gets a card of that model."""
    for name in node.gpu_types:
        job = cluster.srun(gres=f"gpu:{name}:1", node=node)
        (look,) = ask(job)
        assert name in [node.gpus[index].type for index in look.gpus]
        job.release()


@pytest.mark.smoke
def test_job_reaches_only_its_own_cards(cluster, node, ask):
    """A confined job that ignores its variables finds no other card. Unconfined is a warning."""
    if len(node.gpus) > 1:
        job = cluster.srun(gres="gpu:1", node=node)
    else:
        try:
            job = cluster.srun(node=node).started()
        except (Forbidden, Refused):
            raise NotApplicable(f"{node} has one GPU, and takes no job without it") from None
        if job.allocation.devices:
            raise NotApplicable(f"{node} has one GPU, and every job is given it")

    (look,) = ask(job, reach=True)
    if trespass(look):
        raise NotApplicable("jobs are not confined, and can reach each other's cards")


@pytest.mark.smoke
@needs(
    alone=True,
    having={"tasks that are bound to CPUs, and GPUs that are bound to sockets": binds_to_sockets},
)
def test_task_runs_on_the_socket_of_its_card(cluster, node, ask):
    """Under enforce-binding, the CPUs that the kernel gives a task are on its card's socket."""
    options = {"gres": "gpu:1", "gres_flags": "enforce-binding", "ntasks": 1, "node": node}
    count = min(len(node.gpus), node.max_jobs // node.sockets)

    (look,) = ask(cluster.srun(**options), sockets=True)
    if not look.socket_of:
        raise NotApplicable(f"jobs on {node} cannot see which socket a card is on")
    ask(*[cluster.srun(**options).started() for _ in range(count - 1)], sockets=True)
