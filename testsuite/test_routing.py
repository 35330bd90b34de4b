"""What the site's partitions, submit filter and accounting make of users' requests.

None of these jobs starts, so they also show the partitions in which a job could preempt.
"""

import re

import pytest

from atf import NotApplicable, Wrong
from atf.cluster.inventory import kinds
from atf.cluster.plan import held
from atf.cluster.plan.accounting import Accounting
from atf.cluster.request import Request
from atf.cluster.route import Form
from atf.cluster.survey import nodes_in
from atf.conf.siteconf import locate
from atf.slurm.answers import AnswerKind

from .plain_jobs import plain_request, why_few_fit
from .policies import hold

pytestmark = [pytest.mark.smoke, pytest.mark.atf_reads_only]


@pytest.fixture
def gpu_nodes(cluster):
    """One of each kind that takes jobs."""
    nodes = cluster.provider.inventory.gpu_nodes.values()
    up = [node for node in nodes if node.gpus and not node.record.trouble]
    if not up:
        raise NotApplicable("no node with GPUs takes jobs")
    return [min(kind, key=lambda node: node.record.is_reserved) for kind in kinds(up)]


@pytest.fixture
def filtered(cluster):
    if not held.has_filter(cluster.provider.inventory.config):
        raise NotApplicable("the site has no submit filter")


def open_partitions(cluster, node):
    inventory, named = cluster.provider.inventory, cluster.provider.site.partition
    for name in node.record.members("Partitions"):
        fields = inventory.all_partitions[name]
        takes_small_jobs = fields.get("State") == "UP" and int(fields.get("MinNodes", 1)) <= 1
        if takes_small_jobs and (not named or name in named.split(",")):
            yield name, fields


def test_plain_job_is_accepted_in_each_partition(cluster, gpu_nodes):
    """Wherever the site lets a user submit, a job that names only its GPU fits the node."""
    provider, faults, accepted = cluster.provider, [], 0
    for node in gpu_nodes:
        if node.record.is_reserved and not provider.site.reservation:
            continue
        route = provider.route_to([node])
        for name, fields in open_partitions(cluster, node):
            is_ours = node.name in cluster.nodes and name == route.partition
            way = dict(route.options) if is_ours else {"partition": name}
            options = {**provider.site.batch_options(), **plain_request(provider, node), **way}
            cluster.history.note(["sbatch", "--test-only", *Request(options).argv, "--wrap=true"])
            answer = held.could_start(cluster.slurm, options)
            accepted += answer.kind is AnswerKind.ACCEPTED
            # The site may keep this user out of a partition, but ours has taken a small job.
            if answer.kind is AnswerKind.REFUSED or (is_ours and answer.reason):
                records, config = {node.name: node.record}, provider.inventory.config
                there = nodes_in({name: fields}, records, cluster.slurm, config)[node.name]
                faults.append(
                    f"no job of --gres=gpu:1 starts on {node} in partition {name}. "
                    f"{why_few_fit(there)} Slurm said: {' '.join(answer.text.split())}"
                )
    if faults:
        raise Wrong("\n".join(faults), cure="Mend that setting of the partition, or of slurm.conf.")
    if not accepted:
        raise NotApplicable("the site lets this user send no such job")


def fate(cluster, request):
    """The partition that it would run in; else Slurm's refusal; None if the site forbids it."""
    job = hold(cluster, {**request.options, "time": "1"})
    if job.answer.kind is AnswerKind.FORBIDDEN:
        return None
    return (
        f"goes to partition {job.partition}" if job.record else f"is refused: {job.answer.reason}"
    )


def test_filter_treats_gres_and_gpus_alike(cluster, gpu_nodes, filtered):
    """A job of --gpus=1 goes to the same partition as one of --gres=gpu:1."""
    if not gpu_nodes[0].has_setting("SelectType", "select/cons_tres"):
        raise NotApplicable("only select/cons_tres takes --gpus")
    types = dict.fromkeys(name for node in gpu_nodes for name in node.gpu_types[:1])
    faults, compared = [], 0
    for amount in ["1", *(f"{name}:1" for name in types)]:
        pair = Request.of(gres=f"gpu:{amount}"), Request.of(gpus=amount)
        one, other = (fate(cluster, request) for request in pair)
        compared += bool(one and other)
        if one and other and one != other and "goes to" in one + other:
            faults.append(f"a job of {pair[0]} {one}, but one of {pair[1]} {other}")
    if faults:
        cure = (
            "Have the submit filter read tres_per_job (--gpus) as well as tres_per_node (--gres)."
        )
        raise Wrong("\n".join(faults), cure=cure)
    if not compared:
        raise NotApplicable("the site does not allow both forms")


def lines_that_want_a_colon(source):
    """Those of a Lua filter that look for `gres:gpu`, if it nowhere allows for `gres/gpu`."""
    source = re.sub(r"--\[\[.*?\]\]", lambda text: "\n" * text[0].count("\n"), source, flags=re.S)
    strings = r""""[^"]*"|'[^']*'"""
    code = [re.match(rf"(?:{strings}|[^-]|-(?!-))*", line)[0] for line in source.split("\n")]
    code = ["" if re.search(r"log_\w+|gsub", line) and "if " not in line else line for line in code]
    conditions = (re.findall(strings, re.split(r"\bthen\b", line)[0]) for line in code)
    about_gpus = [[text for text in line if re.search("gpu|gres", text)] for line in conditions]
    if any(re.search(r"gres[/\[.%]", text) for line in about_gpus for text in line):
        return []
    numbered = enumerate(about_gpus, 1)
    return [at for at, line in numbered if line and all("gres:gpu" in text for text in line)]


def test_filter_spells_gpus_as_this_release_does(cluster, gpu_nodes, filtered):
    """job_submit.lua does not look for gres:gpu where Slurm shows it gres/gpu."""
    provider = cluster.provider
    conf = locate(cluster.slurm.environment, provider.inventory.config)
    if not (conf and gpu_nodes[0].has_setting("JobSubmitPlugins", "lua")):
        raise NotApplicable("there is no job_submit.lua here")
    try:
        source = conf.with_name("job_submit.lua").read_text(errors="replace")
    except OSError as error:
        raise NotApplicable(f"job_submit.lua cannot be read here: {error.strerror}") from None
    node = next((node for node in gpu_nodes if node.name in cluster.nodes), gpu_nodes[0])
    route = provider.route_to([node])
    request = Form("gres", route.form.is_typed).applied(Request.of(gres="gpu:1", time=1), [node])
    options = {**plain_request(provider, node), **dict(route.options)}
    job = hold(cluster, options)
    if not job.record:
        raise NotApplicable(f"no job shows how Slurm spells GPUs: {job.answer.reason}")
    shown = " ".join(job.record.fields.get(key, "") for key in ("TresPerNode", "TresPerJob"))

    if "gres/gpu" in shown and (lines := lines_that_want_a_colon(source)):
        raise Wrong(
            f"job_submit.lua:{lines[0]} looks for gres:gpu, but Slurm {cluster.version} shows it "
            f"{shown.strip()}, so that rule meets no job. A job of {request.without('time')} "
            f"{fate(cluster, request) or 'is forbidden'}.",
            cure='Match "gres[:/]gpu" in job_submit.lua, and reconfigure.',
        )


def test_limits_on_gpus_are_in_force(cluster):
    """Slurm counts the GPUs that a QOS or an association has a limit on."""
    accounting = Accounting.read(cluster.slurm, cluster.provider.inventory.config)
    if not (limits := sorted(accounting.gpu_limits())):
        raise NotApplicable(accounting.unreadable or "the site has no limit on GPUs")
    if not accounting.enforces_limits:
        raise NotApplicable("AccountingStorageEnforce lacks limits, so the site enforces none")
    lost = {tres: limit for tres, limit in limits if not accounting.tracks(tres)}

    if lost:
        names = ",".join(lost)
        raise Wrong(
            f"AccountingStorageTRES lacks {names}, so Slurm ignores {' and '.join(lost.values())}",
            cure=f"Add {names} to AccountingStorageTRES, and restart slurmctld.",
        )
