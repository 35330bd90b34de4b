"""The cluster is what the file of --atf-expect says, and keeps the policies in it."""

import pytest

from atf import NotApplicable, Wrong
from atf.conf.expectations import ANY_TYPE, gpus_by_type, says
from atf.plugin.clusters import clusters_of
from atf.slurm import hostlist, queries
from atf.slurm.gres import SHARED, total

from . import policies

pytestmark = pytest.mark.atf_expect


def pytest_generate_tests(metafunc):
    expect = clusters_of(metafunc.config).site.expect
    if "policy" in metafunc.fixturenames:
        stated = expect.policies if expect else ()
        ids = [str(policy).strip("`") for policy in stated]
        metafunc.parametrize("policy", stated or [None], ids=ids or ["none"])


def described(gpus):
    counts = (f"{count} {type_}".removesuffix(f" {ANY_TYPE}") for type_, count in gpus.items())
    return f"{' and '.join(counts) or 0} GPUs"


def differences(group, record):
    if record is None:
        yield "is not in the cluster"
        return
    gpus = gpus_by_type(record.gres)
    if group is None:
        yield from [f"has {described(gpus)}, but is not in the file"] * bool(gpus)
        return
    if group.gpus != ({ANY_TYPE: sum(gpus.values())} if ANY_TYPE in group.gpus else gpus):
        yield f"has {described(gpus)}, and should have {described(group.gpus)}"
    for kind in SHARED:
        if (count := total(record.gres, kind)) != getattr(group, kind):
            yield f"has {kind}:{count}, and should have {kind}:{getattr(group, kind)}"
    partitions = set(record.members("Partitions"))
    if group.partitions is not None and set(group.partitions) != partitions:
        seen, due = (",".join(sorted(each)) or "none" for each in (partitions, group.partitions))
        yield f"is in partition {seen}, and should be in {due}"
    if record.trouble:
        yield f"takes no jobs, and is not listed under [out]: it {record.trouble.partition(' ')[2]}"


@pytest.mark.atf_reads_only
def test_nodes_are_as_the_site_expects(cluster, pytestconfig):
    """Each node has the GPUs, shares and partitions that the file gives it, and takes jobs."""
    clusters = clusters_of(pytestconfig)
    expect, only = clusters.site.expect, clusters.site.nodes
    if clusters.twin:
        raise NotApplicable("a twin's nodes only stand for those of the file")
    name = cluster.provider.inventory.config.get("clustername", "")
    if expect.cluster and expect.cluster.lower() != name.lower():
        raise Wrong(f"{expect.path.name} is about the cluster {expect.cluster}, and this is {name}")
    if not expect.groups:
        raise NotApplicable(f"{expect.path.name} lists no nodes")

    records = queries.nodes(cluster.slurm)
    groups = {name: group for group in expect.groups for name in group.names}
    found = {}
    for name in hostlist.expand(only) if only else {**groups, **records}:
        record = records.get(name)
        is_out = not record or record.trouble or not record.members("Partitions")
        for text in () if name in expect.out and is_out else differences(groups.get(name), record):
            found.setdefault(text, []).append(name)
            cluster.history.observed.blamed.add(name)
    if found:
        raise Wrong(
            "\n".join(f"{hostlist.compress(nodes)} {text}" for text, nodes in found.items())
        )


@pytest.mark.atf_reads_only
def test_policy_holds(cluster, policy):
    """A request, sent as a user would, is refused with the site's words or gets what it says."""
    if policy is None:
        raise NotApplicable("the file of --atf-expect has no policies")
    job = policies.hold(cluster, policy.request)
    said = " ".join(job.answer.text.split())
    if policy.refused:
        if job.record or not says(said, policy.refused):
            seen = "was accepted" if job.record else f"Slurm said: {said}"
            raise Wrong(f"{policy} should be refused with {policy.refused!r}, but {seen}")
        return
    if not job.record:
        raise Wrong(f"{policy} should run, but was refused: {said}")

    faults = []
    for name, word, found in (("partition", "partition", job.partition), ("qos", "QOS", job.qos)):
        if (due := getattr(policy, name)) and {*due.split(",")} != {*found.split(",")}:
            faults.append(f"goes to {word} {found}, and should go to {due}")
    if policy.max_gpus is not None and (fault := policies.limit_fault(cluster, policy, job)):
        faults.append(f"{fault}, and should be held to {policy.max_gpus}")
    if not faults and policy.promises.keys() & policies.AMOUNTS:
        for name, (least, most) in policies.amounts(cluster, policy, job).items():
            if not least <= (due := policy.promises.get(name, least)) <= most:
                found = least if least == most else f"{least} to {most}"
                faults.append(f"gets {name} = {found}, and should get {due}")
    if faults:
        raise Wrong("\n".join(f"{policy} {fault}" for fault in faults))
