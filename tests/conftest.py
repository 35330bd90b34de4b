"""Property tests try the same examples in every run, and do not mind a busy machine.

`--hypothesis-profile=default` tries new ones.
"""

from hypothesis import HealthCheck, settings

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)


def pytest_configure(config):
    if not config.getoption("hypothesis_profile", None):
        settings.load_profile("repeatable")
