"""The cluster is what the file of --atf-expect says, and keeps the policies in it."""

import contextlib
import dataclasses

import pytest

from atf import Attached, Cluster, NotApplicable, Refused, Wrong
from atf.conf.expectations import ANY_TYPE, gpus_by_type, says
from atf.plugin.clusters import clusters_of
from atf.rules.holds import judge
from atf.slurm import hostlist, queries
from atf.slurm.gres import SHARED, total

pytestmark = pytest.mark.atf_expect


def pytest_generate_tests(metafunc):
    expect = clusters_of(metafunc.config).site.expect
    if "policy" in metafunc.fixturenames:
        policies = expect.policies if expect else ()
        ids = [str(policy).strip("`") for policy in policies]
        metafunc.parametrize("policy", policies or [None], ids=ids or ["none"])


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
        for text in () if name in expect.out else differences(groups.get(name), records.get(name)):
            found.setdefault(text, []).append(name)
    if found:
        raise Wrong(
            "\n".join(f"{hostlist.compress(nodes)} {text}" for text, nodes in found.items())
        )


@contextlib.contextmanager
def reaching(cluster, policy):
    """A cluster that has the nodes of the partition that the request names."""
    provider, partition = cluster.provider, policy.request.get("partition")
    if policy.refused or partition in (None, *provider.inventory.partitions):
        yield cluster
        return
    if not isinstance(provider, Attached):
        raise NotApplicable(f"a sandbox runs no jobs in partition {partition}")
    site = dataclasses.replace(provider.site, partition=partition, nodes=None, reservation=None)
    with Attached(site) as there, Cluster(there) as other:
        yield other
    assert judge(other.history.holds) == []


def submitted(cluster, policy):
    """The job, or else what refused it."""
    options = {name: value or True for name, value in policy.request.items()}
    try:
        return cluster.sbatch(as_typed=True, **options), None
    except Refused as refusal:
        return None, str(refusal).rpartition("Slurm said: ")[2].rpartition("was refused: ")[2]


def test_policy_holds(cluster, policy):
    """A request, sent as a user would, is refused with the site's words or gets what it says."""
    if policy is None:
        raise NotApplicable("the file of --atf-expect has no policies")
    if cluster.provider.site.free_gpus and not policy.refused:
        raise NotApplicable("its job might wait, and delay somebody, under --atf-free-gpus")
    with reaching(cluster, policy) as there:
        job, refusal = submitted(there, policy)
        if policy.refused:
            if job or not says(refusal, policy.refused):
                seen = "was accepted" if job else f"Slurm said: {refusal}"
                raise Wrong(f"{policy} should be refused with {policy.refused!r}, but {seen}")
            return
        if not job:
            raise Wrong(f"{policy} should run, but was refused: {refusal}")
        parts = job.allocations.values()
        granted = {
            "gpus": sum(len(part.gpus) for part in parts),
            "cpus": int(job.last_record.fields["NumCPUs"]),
            "memory": sum(part.memory for part in parts),
        }

    due = {name: getattr(policy, name) for name in granted if getattr(policy, name) is not None}
    assert {name: granted[name] for name in due} == due
