"""Where the acceptance tests are: inside the package in a wheel, and beside it in a checkout."""

from pathlib import Path


def suite_folder() -> Path:
    package = Path(__file__).resolve().parent
    return (
        package / "testsuite" if (package / "testsuite").is_dir() else package.parent / "testsuite"
    )
