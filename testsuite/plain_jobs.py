"""A job as users send it: one GPU, and the site's defaults for the rest."""

from atf.cluster import fit
from atf.cluster.request import Request

PLAIN = Request.of(gres="gpu:1")


def plain_request(provider, node, gpu_type=None):
    """In the form that the site demands. The time limit lets backfill fit it in."""
    route = provider.route_to([node])
    gres = ":".join(filter(None, ["gpu", gpu_type, str(max(1, route.limits.least_gpus))]))
    request = Request.of(gres=gres, node=node)
    request = request.with_defaults({"time": provider.job_options(request)["time"]})
    return dict(route.fitted(request, [node]).options)


def how_many_fit(node):
    """On the idle node, and what runs out first."""
    return fit.Room.idle(node).holds(fit.least(PLAIN, node))


def why_few_fit(node):
    (count, lack), has = how_many_fit(node), f"{node.cpus} CPUs and {node.memory} MB"
    if count >= len(node.gpus):
        return f"The site's defaults leave room in its {has}; a submit filter may ask for more."
    cures = [f"lower {lack.needs.setting}"] * ("=" in lack.needs.setting)
    cures += [f"raise {lack.has.setting}"] * bool(lack.has.setting)
    if not (settings := " and ".join(filter(None, (lack.needs.setting, lack.has.setting)))):
        return f"It has only {has} for {len(node.gpus)} GPUs."
    cure = ", or ".join(cures) or "change that"
    return f"With {settings}, its {has} hold {count} such jobs: {cure}."
