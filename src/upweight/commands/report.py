"""`report`: a run's page, also while the run is still going."""

import logging
from datetime import datetime
from pathlib import Path

from upweight.errors import UserError
from upweight.evaluation.labels import duration
from upweight.evaluation.lengths import truncation_warnings
from upweight.evaluation.records import Rows
from upweight.evaluation.report import render_report
from upweight.evaluation.results import Results
from upweight.evaluation.summary import Summary
from upweight.evaluation.verdict import Verdict
from upweight.evaluation.warnings import training_warnings
from upweight.planning.recipes import load_recipe
from upweight.run import Run
from upweight.runtime.files import write_text
from upweight.trainer_state import seconds_left
from upweight.training.run_folder import PROGRESS_PAGE, is_run_folder

log = logging.getLogger(__name__)


def report(run: Run) -> Path:
    """Write the run's report.html. It takes no lock, and a run that is going is not disturbed."""
    page = run.report
    if not run.finished:
        _require_begun(run)
        page = run.path / PROGRESS_PAGE if run.has_results else page
        write_text(page, _page_so_far(run))
    if run.finished:  # It may have finished just now, and the page above replaced its own.
        page = run.report
        results = Results.load(run.path)
        if not results.summary.verdict:  # Other programs write a summary.json too.
            raise UserError(f"{run.path} holds no run. Name the --out folder of `train`.")
        write_text(page, results.page())
        log.info("%s", results.summary.verdict)
    log.info("Report: %s", page)
    return page


def _require_begun(run: Run) -> None:
    if is_run_folder(run):
        if not run.begun:
            raise UserError(f"{run.path} has made no update yet. Try again after its first.")
    elif stages := [str(path) for path in run.path.glob("*") if is_run_folder(Run(path))]:
        raise UserError(f"{run.path} holds runs. Name one: {', '.join(sorted(stages))}.")
    else:
        raise UserError(f"{run.path} holds no run. Name the --out folder of `train`.")


def _page_so_far(run: Run) -> str:
    """The first and the latest validation stand for before and after."""
    metrics, settings = run.path / "metrics.jsonl", load_recipe(run.config)
    rows = run.metrics
    if not (updates := [row for row in rows if "loss" in row]):
        raise UserError(f"{metrics} holds no update. Try again after the run's next.")
    validations = [
        {name.removeprefix("val/"): value for name, value in row.items() if name != "step"}
        for row in rows
        if "loss" not in row
    ]
    summary = Summary(
        before=validations[0] if validations[1:] else {},
        after=validations[-1] if validations else {},
        warnings=[*training_warnings(rows), *truncation_warnings([], rows, 0, 0)],
        method=settings.get("method"),
        model=settings.get("model"),
        steps=updates[-1]["step"],
        seconds=updates[-1]["seconds"],
        select=settings.get("select"),
    )
    verdict = _no_verdict_yet(rows, datetime.fromtimestamp(metrics.stat().st_mtime))
    log.info("%s", verdict)
    return render_report(summary, [], [], [], rows, verdict)


def _no_verdict_yet(rows: Rows, written: datetime) -> Verdict:
    last = [row for row in rows if "loss" in row][-1]
    step, planned = last["step"], last.get("max_steps")
    place = f"update {step:,} of {planned:,}" if planned else f"update {step:,}"
    left = seconds_left(step, planned or step, last["seconds"])
    sentences = [
        f"The run was at {place} on {written:%Y-%m-%d at %H:%M}"
        + (f", with about {duration(left)} of training left." if left else "."),
        "If it has stopped, continue it with --resume.",
    ]
    if validated := [row["step"] for row in rows if "loss" not in row]:
        sentences.append(
            f"The figures below are from validation, last at update {validated[-1]:,}."
        )
    return Verdict("not_measured", "No verdict yet", " ".join(sentences))
