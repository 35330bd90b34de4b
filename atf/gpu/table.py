"""`watch`'s samples as a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from atf.conf.conffile import printable
from atf.gpu.processes import Process
from atf.gpu.sizes import show_size
from atf.gpu.watch import Sample

# Fixed columns hold still from one sample to the next, and cost a fraction of a laid-out table.
_COLUMNS = "{:>3}  {:>4}  {:>4}  {:>21}  "


def show(rounds: Iterable[Sequence[Sample]]) -> None:
    """Redrawn in place on a terminal; one table after another anywhere else."""
    console = Console()
    if not console.is_terminal:
        for samples in rounds:
            print(_table(samples).plain, flush=True)
        return
    with Live(console=console, auto_refresh=False) as live:
        for samples in rounds:
            live.update(_table(samples), refresh=True)


def _table(samples: Sequence[Sample]) -> Text:
    table = Text(no_wrap=True, overflow="ellipsis")
    table.append(_COLUMNS.format("GPU", "Util", "Mean", "Memory") + "In use by", "bold")
    for sample in samples:
        memory = "-"
        if sample.memory_used is not None and sample.memory_total is not None:
            memory = f"{show_size(sample.memory_used)} / {show_size(sample.memory_total)}"
        left = _COLUMNS.format(
            sample.gpu, _percent(sample.utilisation), _percent(sample.mean), memory
        )
        for words, style in list(_users(sample)) or [("-", "")]:
            table.append(f"\n{left}").append(printable(words), style)
            left = " " * len(left)
    return table


def _users(sample: Sample) -> Iterator[tuple[str, str]]:
    for process in sample.processes:
        if process.pid in sample.unaccounted:
            yield f"no claim or job: {_process(process)}", "bold red"
        else:
            yield f"job {process.job}: " * bool(process.job) + _process(process), ""
    for claim in sample.claims:
        yield f"claim of {claim.holder}", "cyan"
    if sample.filler:
        yield "filler load", "dim"


def _process(process: Process) -> str:
    memory = "" if process.memory is None else f" {show_size(process.memory)}"
    return f"{process.user or '?'} {process.name or '?'}[{process.pid}]{memory}"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"
