"""Which nodes a visit goes to, and how many GPUs it asks of each."""

import contextlib

from atf import CouldNotCheck, NotApplicable
from atf.cluster.inventory import kinds
from atf.errors import LaunchBroke
from atf.jobs import portions
from atf.jobs.selection import try_a_job

from .rounds import trouble_of

_TRIES = 3


def every_node(cluster):
    provider, expect = cluster.provider, cluster.provider.site.expect
    records = {}
    for node, record in _look_at(provider, provider.inventory.gpu_nodes.values()).items():
        trouble = trouble_of(node, record)
        if trouble and expect and node.name in expect.out:
            remark = f"{node} was not checked: it is known to be out ({expect.out[node.name]})"
            cluster.history.observed.remarks.append(remark)
        elif trouble or node.name in cluster.nodes:
            records[node] = record
    if not records:
        raise NotApplicable("all selected GPU nodes are known to be out")
    return records


def samples(cluster):
    provider = cluster.provider
    nodes = [node for node in cluster.nodes.values() if node.gpus]
    records = _look_at(provider, nodes)
    usable = {
        node: record for node, record in records.items() if _takes_jobs(provider, node, record)
    }
    return {node: usable[node] for node in portions.samples(provider, kinds(usable), usable)}


def counts(cluster, records, rounds):
    provider = cluster.provider
    usable = {
        node: record for node, record in records.items() if _takes_jobs(provider, node, record)
    }
    if not usable:
        raise CouldNotCheck("no selected GPU node takes jobs")
    found = {}
    for node, portion in portions.portions(provider, usable, only_free=rounds.only_free).items():
        if usable[node].is_reserved and not (rounds.only_free or provider.site.reservation):
            rounds.could_not_check(node, "reserved; to run inside, give --atf-reservation=NAME")
        else:
            rounds.plan(node, portion)
            found[node] = portion.gpus
    # The first job shows whether the nodes share the work folder.
    for node in [node for node in found if found[node]][:_TRIES]:
        if not (provider.has_run_a_job or provider.workspace.is_local):
            with contextlib.suppress(NotApplicable, LaunchBroke):  # the visit meets that again
                try_a_job(provider, node)
    return found


def _look_at(provider, nodes):
    if not (nodes := list(nodes)):
        raise NotApplicable("no node with GPUs among those selected")
    now = provider.look_at(node.name for node in nodes)
    return {node: now[node.name] for node in nodes if node.name in now}


def _takes_jobs(provider, node, record):
    return not trouble_of(node, record) and node.name not in provider.node_faults
