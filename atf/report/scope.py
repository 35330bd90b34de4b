"""The part of a cluster to which a run's options keep it."""

from __future__ import annotations

import os
from collections.abc import Callable

from atf.slurm.environment import submit_default


def of(setting: Callable[[str], str | None]) -> dict[str, str]:
    """As `Report.scope` has it. Runs of different parts get different series of metrics."""
    names = ("partition", "reservation")
    scope = {name: setting(name) or submit_default(os.environ, name) for name in names}
    return {key: value for key, value in {**scope, "nodelist": setting("nodes")}.items() if value}
