"""The promises that hold alike for MPS shares and for shards."""

import pytest

from atf import Refused, needs

from .support import (
    EQUALLY_NEAR,
    EVEN_SHARES,
    INVALID_GRES,
    NO_STEP,
    NO_SUCH_NODE,
    ONE_GPU_PER_REQUEST,
    OVERLAP,
    TWO_SHARES,
    case,
    due,
    is_refused,
    sandbox_of,
    seen,
)


def check_third_step_waits(allocate, node, kind):
    half, core = node.shares_per_gpu(kind) // 2, node.threads
    job = allocate(gres=f"{kind}:{2 * half}", node=node, cpus=3 * core)
    first, second = (job.step(gres=f"{kind}:{half}", cpus=core).started() for _ in "ab")
    # There is room for a third step, so what it waits for below can only be shares.
    job.step(gres="none", cpus=core).release()

    third = job.step(gres=f"{kind}:{half}", cpus=core)
    assert third.is_waiting()

    first.release()
    assert [seen(second), seen(third)] == [due(half, job, node)] * 2


def share_checks(kind):
    """The test class for `mps` or for `shard`."""

    def counts_per_gpu(*counts, typed):
        """Needs a node whose GPUs have counts of their own."""
        types = [f"t{index}" if typed else None for index in range(len(counts))]
        gpus = ",".join(f"gpu:{name}:1" for name in types) if typed else f"gpu:{len(counts)}"
        lines = [
            f"Name=gpu File={{dev}}/gpu{index}" + (f" Type={name}" if name else "")
            for index, name in enumerate(types)
        ]
        lines += [f"Name={kind} File={{dev}}/gpu{i} Count={n}" for i, n in enumerate(counts)]
        return {"shape": sandbox_of(f"{gpus},{kind}:{sum(counts)}", *lines)}

    uneven = {"GPUs of different share counts": lambda node: len(set(node.shares) - {0}) > 1}

    class ShareChecks:
        @needs(having=TWO_SHARES)
        def test_job_sees_the_share_that_it_asked_for(self, launch, node):
            """Under every command, a job's tasks see its one GPU and its share of that."""
            half = node.shares_per_gpu(kind) // 2
            job = launch(gres=f"{kind}:{half}", node=node)

            assert (job.allocation.kind, list(job.allocation.shares.values())) == (kind, [half])
            assert [seen(task) for task in job.work()] == [due(half, job, node)]

        @needs(types=2)
        def test_typed_request_gets_a_gpu_of_that_type(self, cluster, node):
            """Shares have the type of their GPU, and can be asked for by it."""
            gpu = next(gpu for gpu in reversed(node.gpus) if node.shares[gpu.index])
            job = cluster.salloc(gres=f"{kind}:{gpu.type}:1", node=node)

            assert [node.gpus[index].type for index in job.allocation.shares] == [gpu.type]
            assert seen(job.step(gres=f"{kind}:1")) == due(1, job, node)

        @needs(
            shape=sandbox_of(f"gpu:3,{kind}:100"),
            gpus=2,
            having={
                # By the file alone: what the controller shows is what is to be checked.
                "one count for all GPUs in gres.conf": lambda node: (
                    node.gres_conf
                    and not any(line.files for line in node.gres_lines(kind))
                    and len(node.gpu_types) < 2
                ),
                **ONE_GPU_PER_REQUEST,
            },
        )
        def test_count_is_spread_evenly_over_the_gpus(self, cluster, node):
            """100 shares over three GPUs are 33, 33 and 34, so 34 fit on the last alone."""
            most = -(-sum(node.shares) // len(node.gpus))
            assert max(node.shares) - min(node.shares) <= 1
            job = cluster.srun(gres=f"{kind}:{most}", node=node)

            (gpu,) = job.allocation.shares
            assert node.shares[gpu] == most
            assert seen(job) == due(most, job, node)

        @pytest.mark.parametrize(
            "exposed",
            [
                case(False, id="typed", types=2, **counts_per_gpu(100, 300, typed=True)),
                case(True, id="untyped", **counts_per_gpu(100, 300, typed=False)),
            ],
        )
        @needs(having={**uneven, **ONE_GPU_PER_REQUEST})
        def test_each_device_has_its_own_count(self, cluster, node, known_defect, exposed):
            """With File= and Count= per GPU, a request goes to a GPU that is large enough."""
            shares = (node.shares_per_gpu(kind) + 1 + max(node.shares)) // 2
            job = cluster.srun(gres=f"{kind}:{shares}", node=node)

            (gpu,) = job.allocation.shares
            if exposed:
                known_defect("share-exceeds-gpu", shows=node.shares[gpu] < shares)
            assert node.shares[gpu] >= shares
            assert seen(job) == due(shares, job, node)

        @pytest.mark.parametrize(
            "exposed",
            [
                case(False, id="typed", types=2, **counts_per_gpu(0, 100, typed=True)),
                case(True, id="untyped", **counts_per_gpu(0, 100, typed=False)),
            ],
        )
        @needs(having={"a GPU whose count is 0": lambda node: not all(node.shares)})
        def test_device_with_a_count_of_zero_is_not_shared(
            self, cluster, node, known_defect, exposed
        ):
            """Count=0 keeps a GPU out of sharing."""
            job = cluster.srun(gres=f"{kind}:1", node=node)

            (gpu,) = job.allocation.shares
            if exposed:
                known_defect("share-on-gpu-without-shares", shows=node.shares[gpu] == 0)
            assert node.shares[gpu] > 0
            assert seen(job) == due(1, job, node)

        @needs(jobs=6, having={**EVEN_SHARES, "4 shares per GPU": lambda node: node.shares[0] >= 4})
        def test_jobs_fill_a_gpu_and_the_next_waits(self, cluster, node):
            """Jobs share a GPU until its count is used up. The next waits for one of them."""
            if len(node.gpus) > 1:
                cluster.srun(gres=f"gpu:{len(node.gpus) - 1}", node=node).started()
            quarter = node.shares[0] // 4
            amounts = [quarter] * 3 + [node.shares[0] - 3 * quarter]
            jobs = [cluster.srun(gres=f"{kind}:{n}", node=node).started() for n in amounts]
            assert [seen(job) for job in jobs] == [due(n, jobs[0], node) for n in amounts]

            extra = cluster.srun(gres=f"{kind}:1", node=node)
            assert extra.is_waiting()

            jobs[1].release()
            assert seen(extra) == due(1, jobs[0], node)

        @needs(
            gpus=2,
            jobs=2,
            having={
                **EVEN_SHARES,
                **TWO_SHARES,
                **EQUALLY_NEAR,
                "LL_SHARED_GRES off": lambda node: (
                    not node.has_setting("SelectTypeParameters", "LL_SHARED_GRES")
                ),
            },
        )
        def test_one_gpu_is_filled_before_the_next(self, cluster, node):
            """A second job joins the GPU that the first is on, although another is idle."""
            first, second = (cluster.srun(gres=f"{kind}:1", node=node).started() for _ in "ab")

            assert seen(second) == due(1, first, node)

        @needs(gpus=2, alone=True, having={**EVEN_SHARES, **ONE_GPU_PER_REQUEST})
        def test_request_that_fits_no_single_gpu_never_runs(self, cluster, node):
            """The shares of several GPUs are not added up: such a job is refused, or waits."""
            job = cluster.srun(gres=f"{kind}:{node.shares[0] + 1}", node=node)

            assert is_refused(job, NO_SUCH_NODE) or job.is_waiting()

        def test_request_beyond_the_node_is_refused(self, launch, node):
            """A job of more shares than the node has is refused at submission."""
            with pytest.raises(Refused, match=NO_SUCH_NODE):
                launch(gres=f"{kind}:{sum(node.shares) + 1}", node=node).started()

        def test_request_with_a_gpu_is_refused(self, launch, node):
            """One job cannot ask for both a whole GPU and shares."""
            with pytest.raises(Refused, match=INVALID_GRES):
                launch(gres=f"gpu:1,{kind}:1", node=node).started()

        def test_request_with_a_gpu_frequency_is_refused(self, launch, node):
            """A job that shares a GPU may not set its frequency."""
            with pytest.raises(Refused, match=INVALID_GRES):
                launch(gres=f"{kind}:1", gpu_freq="medium", node=node).started()

        @needs(having=TWO_SHARES)
        def test_step_inherits_its_jobs_share(self, cluster, node):
            """A step that names no GRES sees what its job has."""
            half = node.shares_per_gpu(kind) // 2
            job = cluster.salloc(gres=f"{kind}:{half}", node=node)

            assert seen(job.step()) == due(half, job, node)

        def test_step_of_a_whole_gpu_is_refused(self, cluster, node):
            """A job that has shares has no whole GPU to give to a step."""
            job = cluster.salloc(gres=f"{kind}:{node.shares_per_gpu(kind)}", node=node)

            with pytest.raises(Refused, match=NO_STEP):
                job.step(gres="gpu:1").started()

        @needs(cores=2)
        @OVERLAP
        def test_overlapping_steps_do_not_use_up_shares(self, cluster, node):
            """Two steps with --overlap each have all of the job's shares, at once."""
            whole = node.shares_per_gpu(kind)
            job = cluster.salloc(gres=f"{kind}:{whole}", node=node, cpus=2 * node.threads)
            steps = [job.step(gres=f"{kind}:{whole}", cpus=1, overlap=True) for _ in "ab"]

            assert [seen(step) for step in steps] == [due(whole, job, node)] * 2

    return ShareChecks
