import pytest

from atf.cluster.request import Request
from atf.explore.operations import Operation, Verb


@pytest.fixture
def operations():
    """Reads `allocate A gres=mps:10; cancel A`, with the verbs by their names."""

    def operation(text):
        verb, *rest = text.split()
        options = {key: value for key, _, value in (word.partition("=") for word in rest[1:])}
        if verb == "start_step":
            options = {"nodes": "1", "ntasks": "1", "cpus-per-task": "1", **options}
        return Operation(Verb[verb.upper()], rest[0] if rest else "", Request(options))

    return lambda text: [operation(part) for part in text.split(";")]
