"""`watch`'s samples as a table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from atf.gpu.processes import Process
from atf.gpu.sizes import show_size
from atf.gpu.text import printable
from atf.gpu.watch import Sample


def show(rounds: Iterable[Sequence[Sample]]) -> None:
    """Redrawn in place on a terminal; one table after another anywhere else."""
    console = Console()
    if not console.is_terminal:
        console.width = 200
        for samples in rounds:
            console.print(_table(samples))
        return
    with Live(console=console, auto_refresh=False) as live:
        for samples in rounds:
            live.update(_table(samples), refresh=True)


def _table(samples: Sequence[Sample]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("GPU", "Util", "Mean", "Memory"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("In use by")
    for sample in samples:
        memory = "-"
        if sample.memory_used is not None and sample.memory_total is not None:
            memory = f"{show_size(sample.memory_used)} / {show_size(sample.memory_total)}"
        lines = [_process(process, sample) for process in sample.processes]
        lines += [Text(printable(f"claim of {claim.holder}"), "cyan") for claim in sample.claims]
        if sample.filler:
            lines.append(Text("filler load", "dim"))
        table.add_row(
            str(sample.gpu),
            _percent(sample.utilisation),
            _percent(sample.mean),
            memory,
            Text("\n").join(lines),
        )
    return table


def _process(process: Process, sample: Sample) -> Text:
    words = [process.user or "?", f"{process.name or '?'}[{process.pid}]"]
    if process.memory is not None:
        words.append(show_size(process.memory))
    if process.job:
        words.append(f"job {process.job}")
    line = Text(printable("  ".join(words)))
    if process.pid in sample.unaccounted:
        line.append("  no claim or job", "bold red")
    return line


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"
