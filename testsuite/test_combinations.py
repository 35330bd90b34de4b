"""Combinations: every pair of options, on sites that vary what Slurm weighs.

The requests are generated, always the same, by `atf.explore.combinations`. The rules judge them.
"""

import pytest

from atf import Wrong, needs
from atf.defects import KnownDefect, seen
from atf.errors import Outcome
from atf.explore import commands
from atf.explore.combinations import SITES, fixed_set
from atf.explore.driver import Driver, driving_on
from atf.judge import judge

from .support import case


@pytest.mark.parametrize(
    "site",
    [case(name, id=name, shape=site.shape, features=site.needs) for name, site in SITES.items()],
)
@needs(sandbox="some sixty requests on nodes that nobody else uses")
def test_request_that_fits_starts_and_gets_what_it_asks_for(cluster, site):
    """It has its GPUs, CPUs and memory, its tasks lie and are bound as asked, and its step runs."""
    wrong, known = [], {}
    with driving_on(cluster.provider, Driver) as driver:
        for operation in fixed_set(site, cluster.version):
            typed = commands.as_typed(operation)
            history = driver.perform(operation).history
            found = judge(history, listed=seen.listed(site, typed, cluster.version))
            known |= dict.fromkeys(found.defects)
            due = set(seen.listed(site, typed, cluster.version, exactly=True).values())
            if found.outcome is Outcome.WRONG:
                cluster.history.commands.append(typed)
                wrong.append(f"{typed}\n    {found.error}")
            elif gone := due - {each.id for each in found.defects}:
                wrong.append(f"{typed}\n    is listed with {min(gone)}, but does not show it")

    if wrong:
        raise Wrong("\n".join(wrong))
    if known:
        raise KnownDefect(*known)
