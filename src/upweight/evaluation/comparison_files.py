"""A comparison as a spreadsheet and as a page."""

import csv
import io
from typing import Any

from upweight.evaluation import charts
from upweight.evaluation.comparison import ComparedRun, Comparison
from upweight.evaluation.intervals import Interval
from upweight.evaluation.records import series
from upweight.evaluation.report import render
from upweight.runtime.terminal import printable

FORMAT_VERSION = 1
COLOURS = 6


def as_csv(comparison: Comparison) -> str:
    """One row per run."""
    rows = [_row(run, comparison) for run in comparison.runs]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_escape_formula, rows[0]))
    writer.writerows(map(_escape_formula, row.values()) for row in rows)
    return text.getvalue()


def as_html(comparison: Comparison) -> str:
    runs = comparison.runs
    styles = [f"run-{place % COLOURS}" for place in range(len(runs))]
    curves = {}
    for name in dict.fromkeys(run.results.summary.select for run in runs):
        lines = [series(run.results.rows, f"val/{name}") for run in runs]
        # The index keeps the keys distinct when there are more runs than colours.
        if drawn := {f"{styles[i]} nth-{i}": line for i, line in enumerate(lines) if line}:
            curves[name] = charts.curves(drawn)
    return render(
        "compare.html.jinja",
        comparison=comparison,
        styles=styles,
        differences=[run.difference for run in runs if run.difference],
        curves=curves,
    )


def _row(run: ComparedRun, comparison: Comparison) -> dict[str, Any]:
    summary = run.results.summary
    validation = [value for _, value in series(run.results.rows, f"val/{summary.select}")]
    row = {
        "run": run.name,
        **summary.model_dump(
            include={"method", "model", "steps", "best_step", "select", "seconds"}
        ),
        "val_min": min(validation, default=None),
        "val_max": max(validation, default=None),
        "outcome": summary.outcome,
        "reward_before": summary.before["reward"],
        **{name: summary.after.get(name) for name in comparison.metrics},
        **_columns("gain", summary.gain),
        **_columns("difference", run.difference),
    }
    for name in comparison.components:
        row |= _columns(f"difference/{name}", run.component_differences.get(name))
    if comparison.judge:
        won = run.win_rate
        row |= {"judge": comparison.judge, **_columns("win_rate", won.rate if won else None)}
        row |= {name: getattr(won, name, None) for name in ("wins", "ties", "losses", "failures")}
    return row | {
        "shared_prompts": run.shared_prompts,
        "note": run.note,
        "warnings": " ".join(summary.warnings),
        "format_version": FORMAT_VERSION,
    }


def _columns(name: str, interval: Interval | None) -> dict[str, float | None]:
    return {f"{name}_{part}": getattr(interval, part, None) for part in ("mean", "low", "high")}


def _escape_formula(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
