"""The nightly check's own work, and `atf compare`, on 1,000 and 10,000 nodes: about a minute.

No Slurm runs. Each node has 8 GPUs with cards. A third of the GPUs are busy, and one node in a
hundred has a wrong GPU or is drained. Each step is a process of its own, whose peak is measured.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from measure import Targets

CHECKS = 3
"""So many of a night's checks visit each node."""


def findings(nodes, day):
    """What the checks of one night send to the report, as their JSON."""
    import msgspec

    from atf.report.model import Card, Check, Gpu, Mark, Node, Outcome, Shape
    from atf.report.results import Seen

    chance, names = random.Random(day), [f"gpu{number:05}" for number in range(nodes)]
    marks = {name: chance.choices([Mark.RIGHT, Mark.BUSY], [2, 1], k=8) for name in names}
    for name in names[day::200]:
        marks[name][chance.randrange(8)] = Mark.WRONG
    for number in range(CHECKS):
        check = Check(f"testsuite/test_every_node.py::test_{number}", "", Outcome.RIGHT)
        check.shape, seen = "site", Seen(check, [])
        if number == 0:
            seen.shape = Shape("site", "orion", "24.11.5", {}, [])
            seen.out = {
                name: (f"IDLE+DRAIN (Xid {name})", False) for name in names[99 + day :: 200]
            }
        for at, name in enumerate(names):
            job = str(9_000_000 + number * nodes + at)
            check.jobs.append(job)
            if seen.shape:
                gpus = [Gpu(index, "h200", 100) for index in range(8)]
                node = Node(name, "gpu:h200:8", 224, 2, 2_000_000, gpus, partitions=["gpu"])
                seen.shape.nodes.append(node)
            had = [i for i, mark in enumerate(marks[name]) if mark is not Mark.BUSY]
            had = had[:1] if number else had
            seen.cards[name] = [Card(i, f"GPU-{at:032}-{i}", "H200", 143771, "570") for i in had]
            seen.gpus[name] = [
                Gpu(i, None, 0, marks[name][i], [job])
                if i in had
                else Gpu(i, None, 0, Mark.BUSY, why="has other people's jobs")
                for i in range(8)
            ]
        yield msgspec.json.encode(seen).decode()


def night(folder, day):
    """The steps of atf/report/plugin.py, from the earlier report to the files."""
    from atf.cluster.kind import ClusterKind
    from atf.report import folder as report_folder
    from atf.report import making, metrics, nodes, past
    from atf.report.model import Report
    from atf.report.results import Results

    report = Report("", f"2026-01-0{day}T02:00:00+00:00", ClusterKind.ATTACHED, is_nightly=True)
    (earlier := past.Earlier(report.started)).read([folder / str(day - 1)])
    earlier.carry_on(report)
    report_folder.write(report, folder / str(day))
    report.past = []
    with (folder / f"{day}.findings").open() as lines:
        sent = [SimpleNamespace(atf_seen=line) for line in lines]
    results = Results(SimpleNamespace(reports=sent, interruption=None), "[]")
    report.checks, report.shapes = list(results.checks.values()), results.shapes()
    nodes.account_for(report, results)
    making.censor(report)
    earlier.carry_on(report)
    report.faults += past.unresolved(report)
    report.problems += past.overdue(report, past.parse_age("7d"))
    metrics.write(report, folder / "atf.prom")
    report_folder.write(report, folder / str(day))


def measured(*arguments):
    """CPU seconds and peak megabytes."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(process.returncode) == ("compare" in arguments), arguments
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def site_of(nodes):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for day in (1, 2, 3):
            measured(__file__, "findings", folder, day, nodes)
            seconds, megabytes = measured(__file__, "night", folder, day)
        comparing, its_megabytes = measured("-m", "atf", "compare", folder / "2", folder / "3")
        page = (folder / "3/report.html").stat().st_size / 2**20
    print(
        f"{nodes} nodes: the night {seconds:.1f} s, {megabytes:.0f} MB, a page of {page:.2f} MB; "
        f"compare {comparing:.1f} s, {its_megabytes:.0f} MB"
    )
    memory = max(megabytes, its_megabytes)
    return SimpleNamespace(night=seconds, compare=comparing, memory=memory, page=page)


def main():
    targets, few, many = Targets(), site_of(1_000), site_of(10_000)
    targets.at_most("atf compare, 10,000 nodes over 1,000", many.compare / few.compare, 12, "x")
    targets.at_most("the night's own work, the same", many.night / few.night, 12, "x")
    targets.at_most("peak memory on 10,000 nodes", many.memory, 250, "MB")
    targets.at_most("the page of 10,000 nodes", many.page, 2, "MB")
    return targets.missed


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["findings", folder, day, nodes]:
            Path(folder, f"{day}.findings").write_text("\n".join(findings(int(nodes), int(day))))
        case ["night", folder, day]:
            night(Path(folder), int(day))
        case _:
            sys.exit(bool(main()))
