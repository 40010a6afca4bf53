"""A comparison in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from upweight.evaluation.comparison import Comparison
from upweight.evaluation.intervals import Interval
from upweight.evaluation.labels import MISSING, duration, label, number, span
from upweight.evaluation.verdict import outcome_of
from upweight.evaluation.win_rate import WinRate
from upweight.runtime.terminal import printable

COLOURS = {"gain": "bold green", "loss": "bold red"}


def show(comparison: Comparison) -> None:
    console = Console()
    console.print(_table(comparison))
    legend = "Under each change is its paired 95% interval. If it includes zero, it may be chance."
    if any(run.difference or run.results.summary.gain for run in comparison.runs):
        console.print(Text(legend, "dim"))
    for run in comparison.runs:
        if run.note:
            console.print(_text(f"{run.name}: {run.note}"))
        for warning in run.results.summary.warnings:
            console.print(_text(f"{run.name}: {warning}", "yellow"))
    for run in comparison.runs:
        if run.win_rate:
            console.print(_text(run.win_rate.conclusion(run.name, comparison.runs[0].name), "bold"))


def _table(comparison: Comparison) -> Table:
    runs = comparison.runs
    summaries = [run.results.summary for run in runs]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(overflow="fold")
    for run in runs:
        table.add_column(_text(run.name), justify="right", overflow="fold")

    table.add_row("Method", *(_text(summary.method) for summary in summaries))
    table.add_row("Model", *(_text(summary.model) for summary in summaries))
    table.add_row("Time", *(duration(summary.seconds) for summary in summaries))
    for title, intervals in (
        ("Gain over its start", [summary.gain for summary in summaries]),
        ("Against the first run", [run.difference for run in runs]),
    ):
        if any(intervals):
            table.add_row(title, *map(_change, intervals))
    for name in comparison.components:
        changes = (_change(run.component_differences.get(name)) for run in runs)
        table.add_row(_text(f"  {name}"), *changes)
    if comparison.judge:
        table.add_row("Win rate against the first", *(_wins(run.win_rate) for run in runs))
    for name in comparison.metrics:
        values = (number(summary.after.get(name), name) for summary in summaries)
        table.add_row(_text(label(name)), *values)
    return table


def _change(interval: Interval | None) -> Text:
    if interval is None:
        return Text(MISSING)
    mean = (number(interval.mean, signed=True), COLOURS.get(outcome_of(interval), ""))
    return Text.assemble(mean, "\n", (span(interval, signed=True), "dim"))


def _wins(won: WinRate | None) -> Text:
    if won is None:
        return Text(MISSING)
    if not (rate := won.rate):
        return Text.assemble(MISSING, "\n", (str(won), "dim"))
    colour = COLOURS.get(outcome_of(rate, 0.5), "")
    details = f"{rate.low:.1%} to {rate.high:.1%}\n{won}"
    return Text.assemble((f"{rate.mean:.1%}", colour), "\n", (details, "dim"))


def _text(text: str | None, style: str = "") -> Text:
    """Text objects are never read as rich markup."""
    return Text(printable(text or MISSING), style)
