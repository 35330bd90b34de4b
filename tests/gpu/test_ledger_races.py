"""Many processes at one ledger. Each crowd is forked from a single interpreter, to be quick."""

import json
import os
import signal
import sys

from atf.gpu.ledger import Ledger

CROWD = """
import os, sys
from atf.gpu.ledger import Ledger
from atf.gpu.ledger.claims import Gpu, this_host

def say(*words):
    os.write(1, (str(list(words)) + "\\n").encode())

for number in range(20):
    if os.fork() == 0:
        ledger, me = Ledger(), (this_host(), os.getpid())
        {}
        os._exit(0)
for _ in range(20):
    os.wait()
"""


def crowd(machine, *lines):
    return machine.spawn(sys.executable, "-c", CROWD.format("\n        ".join(lines)))


def test_twenty_writers_some_killed_lose_no_live_claim(machine):
    writers = crowd(
        machine,
        "ledger.add([Gpu(f'h{number}', 0)], *me)",
        "say(number, os.getpid())",
        "while number % 4 == 0 and ledger.path.exists():  # until killed, often in mid-write",
        "    ledger.add([Gpu('churn', number)], *me); ledger.remove([Gpu('churn', number)], *me)",
        "for gpu in (1, 2): ledger.add([Gpu(f'h{number}', gpu)], *me); ledger.query()",
        "say(number, 0)",
        "sys.stdin.read()",
    )
    for _ in range(20 + 15):
        number, pid = json.loads(writers.stdout.readline())
        if number % 4 == 0:
            os.kill(pid, signal.SIGKILL)
    expected = sorted((f"h{n}", gpu) for n in range(20) if n % 4 for gpu in range(3))
    machine.eventually(lambda: len(Ledger().live()) <= len(expected))
    assert [claim.gpu for claim in Ledger().live()] == expected
    assert list(machine.ledger.glob("*.json.d*")) == []  # no draft left, and nothing damaged
    assert writers.communicate() == ("", "")


def test_of_twenty_who_borrow_at_once_no_two_get_the_same_gpu(machine):
    borrowers = crowd(
        machine,
        "with ledger.borrow([number % 5]) as taken:",
        "    say(*{number % 5} - taken.keys())",
        "    sys.stdin.read()",
    )
    got = [gpu for _ in range(20) for gpu in json.loads(borrowers.stdout.readline())]
    assert len(got) == len(set(got)) > 0
    assert borrowers.communicate() == ("", "")
    assert Ledger().recorded() == []
