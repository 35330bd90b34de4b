"""Real devices. Only `driver` and `nvml` touch NVIDIA's libraries, and only when called."""

import sys
from pathlib import Path


def python_module(name: str) -> list[str]:
    """The command that runs a module of this very copy of atf, installed or not."""
    start = (
        "import runpy, sys; sys.path = [sys.argv.pop(1), *filter(None, sys.path)]; "
        "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    )
    return [sys.executable, "-c", start, str(Path(__file__).parents[2]), name]
