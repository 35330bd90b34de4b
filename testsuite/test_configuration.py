"""Configuration: what slurm.conf and gres.conf must say for a GPU to be handed out."""

import pytest

from atf import NodeShape, Refused, Shape, needs

from .support import COUNTS_CHECKED, INVALID_GRES, NO_SUCH_NODE, is_refused, sandbox_of

TWO_FILES = "Name=gpu File={dev}/gpu[0-1]"


def beside_a_sound_node(gres, *gres_conf, **node):
    """Needs a sandbox whose node `odd2` is configured so."""
    odd = NodeShape(count=1, gres=gres, gres_conf=gres_conf, prefix="odd", **node)
    return needs(shape=Shape((NodeShape(count=1, gres="gpu:2"), odd)), sandbox="a faulty node")


@beside_a_sound_node("", TWO_FILES)
def test_gpus_that_slurm_conf_does_not_name_are_not_given_out(launch):
    """gres.conf alone schedules nothing: the node's Gres= must name its GPUs."""
    with pytest.raises(Refused, match=NO_SUCH_NODE):
        launch(gres="gpu:1", node="odd2").started()


@pytest.mark.parametrize(
    "found",
    [
        pytest.param(2, id="too-few-files", marks=beside_a_sound_node("gpu:4", TWO_FILES)),
        pytest.param(0, id="no-files", marks=beside_a_sound_node("gpu:4", "Name=gpu Count=4")),
    ],
)
@COUNTS_CHECKED
def test_node_with_fewer_devices_than_configured_takes_no_jobs(cluster, found):
    """A node that reports fewer GPUs than slurm.conf says is drained. A GPU needs a file."""
    trouble = cluster.nodes["odd2"].record.trouble or "it takes jobs"

    assert f"count reported lower than configured ({found} < 4)" in trouble


@pytest.mark.parametrize(
    "cores",
    [
        pytest.param(
            cores,
            marks=beside_a_sound_node("gpu:2", f"{TWO_FILES} Cores={cores}", cpus=8, sockets=2),
        )
        for cores in ("0-1", "6-7", "2-5")
    ],
)
@needs(features=("the rule that Cores= is whole sockets",))
def test_cores_of_half_a_socket_make_the_node_invalid(cluster, cores):
    """Cores= must cover a whole socket."""
    assert "socket boundaries" in (cluster.nodes["odd2"].record.trouble or "it takes jobs")


@needs(
    shape=sandbox_of("gpu:2", "name=gpu  FILE={dev}/gpu[0-1]  # Count=9"),
    sandbox="a gres.conf in mixed case with a comment",
)
def test_keys_ignore_case_and_comments_are_skipped(cluster, node):
    """gres.conf is read in any letter case, and the count defaults to the number of files."""
    assert cluster.srun(gres="gpu:2", node=node).devices == (0, 1)


@needs(
    shape=sandbox_of(
        "gpu:2",
        "Name=gpu MultipleFiles={dev}/card0,{dev}/render8",
        "Name=gpu MultipleFiles={dev}/card1,{dev}/render9",
    ),
    jobs=2,
    gpus=2,
    having={
        "MultipleFiles= in gres.conf": lambda node: any(
            line.multiple_files for line in node.gres_lines("gpu") or ()
        )
    },
)
def test_multiple_files_line_is_one_gpu(cluster, node):
    """A GPU of several device files is given out, and shown, as one."""
    jobs = [cluster.srun(gres="gpu:1", node=node).started() for _ in "ab"]

    assert [job.devices for job in jobs] == [job.allocation.gpus for job in jobs]
    assert len({job.devices for job in jobs}) == 2


@needs(
    shape=sandbox_of(
        "gpu:a100:1,mps:100", "Name=gpu Type=a100 File={dev}/gpu0", "Name=mps Type=v100 Count=100"
    ),
    sandbox="an mps line with a Type of its own",
)
def test_shares_have_the_type_of_their_gpu(cluster, node):
    """Type on an mps line is ignored, and copied from the GPU."""
    assert [(item.name, item.type) for item in node.record.gres] == [
        ("gpu", "a100"),
        ("mps", "a100"),
    ]


LINEAR = needs(
    shape=sandbox_of(
        "gpu:2", settings={"SelectType": "select/linear", "SelectTypeParameters": "CR_Memory"}
    ),
    whole_nodes_too=True,
    having={"select/linear": lambda node: node.has_setting("SelectType", "select/linear")},
)
UNSUPPORTED = f"unsupported by configured SelectType|{INVALID_GRES}"


@pytest.mark.parametrize("option", ["gpus", "gpus_per_node"])
@LINEAR
def test_gpu_options_need_cons_tres(cluster, node, option):
    """Under another select plugin the --gpu* options are refused, not ignored."""
    with pytest.raises(Refused, match=UNSUPPORTED):
        cluster.srun(node=node, **{option: 1}).started()


@LINEAR
def test_batch_job_of_gpus_needs_cons_tres(cluster, node, known_defect):
    """The job itself is refused. Under srun, the refusal of its step would look the same."""
    refused = is_refused(lambda: cluster.sbatch(gpus=1, hold=True, node=node), UNSUPPORTED)

    known_defect("linear-takes-gpu-options", shows=not refused)
    assert refused
