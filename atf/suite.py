"""Where the acceptance tests are: inside the package in a wheel, and beside it in a checkout."""

import functools
from pathlib import Path


@functools.cache
def suite_folder() -> Path:
    package = Path(__file__).resolve().parent
    return (
        package / "testsuite" if (package / "testsuite").is_dir() else package.parent / "testsuite"
    )


def is_in_suite(path: Path) -> bool:
    return path.resolve().is_relative_to(suite_folder())
