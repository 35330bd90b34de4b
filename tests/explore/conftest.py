import pytest

from atf.explore.operations import Operation, Verb


@pytest.fixture
def operations():
    """Reads `allocate A gres=mps:10; cancel A`, with the verbs by their names."""

    def operation(text):
        parsed = Operation.parse(text)
        size = {"nodes": "1", "ntasks": "1", "cpus-per-task": "1"}
        is_step = parsed.verb is Verb.START_STEP
        return parsed.asking({**size, **parsed.request.options}) if is_step else parsed

    return lambda text: [operation(part) for part in text.split(";")]
