"""The job scripts that the file of --atf-expect lists still get what it says."""

import pytest

from atf import Attached, NotApplicable, Wrong
from atf.conf.siteconf import SiteConf
from atf.plugin.clusters import clusters_of
from atf.plugin.options import path

pytestmark = pytest.mark.atf_expect


def pytest_generate_tests(metafunc):
    expect = clusters_of(metafunc.config).site.expect
    listed = expect.scripts if expect else ()
    metafunc.parametrize(
        "expected", listed or [None], ids=[s.path.name for s in listed] or ["none"]
    )


def test_script_gets_what_it_did(cluster, expected, pytestconfig):
    """A user's script, with a gate for its programs, has the outcome and the amounts listed."""
    if expected is None:
        raise NotApplicable("the file of --atf-expect lists no scripts")
    from atf.scripts import guard, script, text
    from atf.scripts.bench import OnCluster, OnTwin
    from atf.scripts.trying import Tester

    if isinstance(cluster.provider, Attached):
        bench = OnCluster(cluster.provider.site)
    elif folder := path(pytestconfig, "like"):
        bench = OnTwin(SiteConf.read(folder))
    else:
        raise NotApplicable("a site's scripts need its cluster, or its twin")
    with Tester(bench) as tester:
        trial = tester.try_(script.read(expected.path))

    if found := list(guard.differences(expected, trial)):
        details = [f"{label}: {words}" for label, words in text.findings(trial)]
        heading = f"{expected.path}, tried on the {trial.place}: {'; '.join(found)}"
        raise Wrong("\n".join([heading, *details]))
