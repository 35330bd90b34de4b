"""Plays a scenario of the explorer as a check."""

from atf import Wrong
from atf.explore import bugreport
from atf.explore.driver import Driver, driving_on
from atf.explore.findings import play
from atf.explore.operations import Operation

_SHOWN = 3


def operations(text):
    """One on each line, as in `allocate A gres=gpu:1`."""
    return [Operation.parse(line) for line in text.strip().splitlines()]


def played(cluster, scenario):
    """What came of each operation. The first to break a rule fails the test."""
    with driving_on(cluster.provider, Driver) as driver:
        events = play(driver, scenario)
        if events[-1].violations:
            cluster.history.commands += (f"# {event.operation}" for event in events)
            raise Wrong(bugreport.told(events[-_SHOWN:]))
        assert driver.is_idle()
    return events
