"""The hardware tests' load, run in a job: `jobload SECONDS`.

It prints a status in JSON five times a second, and ends with 1 if a device fails.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import closing
from dataclasses import asdict

from atf.gpu import driver
from atf.gpu.errors import DeviceFailed
from atf.gpu.hold import Plan, hold
from atf.gpu.stop import Stop

FAILED = "The device failed: "


def main(duration: float) -> None:
    plan = Plan(fraction=0, sleep=0, interval=0.2)
    with Stop(duration) as stop, closing(hold(driver.visible_devices(), plan, stop)) as statuses:
        for status in statuses:
            print(json.dumps(asdict(status)), flush=True)
            os.close(os.dup(1))  # NFS shows other hosts what was written only after a close


if __name__ == "__main__":
    try:
        main(float(sys.argv[1]))
    except DeviceFailed as error:
        sys.exit(f"{FAILED}{error}")
