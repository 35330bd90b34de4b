"""No known defect excuses a fault that Slurm does not have. It takes no Slurm to show that."""

from collections import Counter

import pytest

from atf.cluster import fit
from atf.cluster.node import Node
from atf.conf.gresconf import GresConf
from atf.defects import find, seen
from atf.errors import Outcome
from atf.explore import commands
from atf.explore.combinations import SITES, fixed_set
from atf.explore.single import Run
from atf.judge import judge
from atf.rules.history import History
from atf.sandbox.files import node_keys
from atf.slurm.records import JobRecord, NodeRecord, parse_fields
from atf.slurm.releases import NEWEST, RELEASES
from atf.slurm.version import Version

# Each changes one thing about a grant of what was asked for, or turns the request down.
FAULTS = {
    "job refused": {"gpus": None, "refusal": "Out of paper"},
    "step refused": {"refusal": "Out of paper"},
    "a GPU too few": {"gpus": -1},
    "a GPU too many": {"gpus": +1},
    "CPUs": {"cpus": 37},
    "memory": {"memory": 3},
    "tasks": {"tasks": 19},
    "a task sees a stranger's GPU": {"sees": "9"},
    "record": {"field": "TresPerNode=gres/gpu:9 TresPerJob=gres/gpu:9 TresPerTask=gres/gpu:9"},
}


def nodes_of(shape, folder):
    config = {key.lower(): value for key, value in shape.settings.items()}
    nodes = {}
    for name, each in shape.named_nodes().items():
        (folder / name).write_text("\n".join(each.gres_lines()).replace("{dev}", "/dev"))
        fields = {key: str(value) for key, value in node_keys(each).items()}
        record = NodeRecord({**fields, "NodeName": name, "CPUTot": str(each.cpus)})
        nodes[name] = Node(record, config, GresConf.read(folder / name))
    return nodes


def history_of(operation, nodes, gpus=0, refusal="", **wrong):
    """The job runs on the last node, with a CPU count that no listed answer has."""
    node, record, told = [*nodes.values()][-1], None, []
    if gpus is not None:
        part = fit.even_part(operation.request, 1)
        indices = ",".join(map(str, range(min(len(node.gpus), max(0, part.gpus + gpus)))))
        gres = f"gpu:{indices.count(',') + 1}(IDX:{indices})" if indices else ""
        cpus = f"0-{wrong.get('cpus', 7) - 1}"
        given = f"Nodes={node} CPU_IDs={cpus} Mem={wrong.get('memory', 7000)} GRES={gres}"
        fields = wrong.get("field", "")
        record = JobRecord(f"{fields}\n  {given}", parse_fields(fields))
        names = (*node.device_variables, "SLURM_STEP_GPUS")
        sees = " ".join(f"{name}={wrong.get('sees', indices)}" for name in names)
        tasks = 0 if refusal else wrong.get("tasks", part.tasks)
        told = [f"SLURMD_NODENAME={node} SLURM_CPUS_ON_NODE=7 {sees}"] * tasks
    Run(operation, record, told, refusal).enter(history := History(), nodes, [*nodes.values()])
    return history


def listed_anywhere(site, typed):
    each = (seen.listed(site, typed, release.latest) for release in RELEASES)
    return {answer: defect for listed in each for answer, defect in listed.items()}


@pytest.mark.parametrize("site", SITES)
def test_made_up_fault_of_any_generated_request_is_not_excused(site, tmp_path):
    nodes, caught = nodes_of(SITES[site].shape, tmp_path), Counter()
    operations = fixed_set(site, NEWEST)
    for operation in operations:
        listed = listed_anywhere(site, typed := commands.as_typed(operation))
        for name, fault in FAULTS.items():
            found = judge(history_of(operation, nodes, **fault), listed=listed)
            assert (typed, name, found.defects) == (typed, name, [])
            caught[name] += found.outcome is Outcome.WRONG

    assert min(caught[name] for name in FAULTS) > len(operations) / 3, caught


def test_real_words_excuse_only_the_request_and_series_that_they_were_seen_on(tmp_path):
    nodes, words = nodes_of(SITES["unlike"].shape, tmp_path), "Requested nodes are busy"

    def excused(version):
        for operation in fixed_set("unlike", NEWEST):
            listed = seen.listed("unlike", typed := commands.as_typed(operation), version)
            if judge(history_of(operation, nodes, None, words), listed=listed).defects:
                yield typed

    assert list(excused(Version(24, 11, 7))) == ["srun --gpus=2 --ntasks=1"]
    assert list(excused(Version(27, 5, 0))) == []


def test_each_listed_row_is_of_a_generated_request_and_of_its_defects_releases():
    typed = {(site, commands.as_typed(op)) for site in SITES for op in fixed_set(site, NEWEST)}
    for each, releases in seen.sightings().items():
        assert (each.site, each.request) in typed
        assert all(map(find(each.defect).was_seen_on, releases)), each
    recorded = {release[:2] for releases in seen.sightings().values() for release in releases}
    assert recorded == {release.latest[:2] for release in RELEASES}
