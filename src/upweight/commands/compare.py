"""Put finished runs side by side."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from upweight.errors import UserError
from upweight.evaluation.comparison import Comparison, side_by_side
from upweight.evaluation.comparison_files import as_csv, as_html
from upweight.evaluation.measures import Measured
from upweight.evaluation.records import Output
from upweight.evaluation.results import Results, conclude
from upweight.evaluation.win_rate import win_rate
from upweight.judges.judge import command_judge
from upweight.judges.rubrics import rubric_text
from upweight.runtime.files import Place, created, require_unused, write_text
from upweight.runtime.terminal import counted
from upweight.settings.judges import PERSON, CompareSettings

_START = "the starting model"

log = logging.getLogger(__name__)


def compare(
    runs: Sequence[Place], out: Place | None = None, settings: CompareSettings | None = None
) -> Comparison:
    """Pair each `train` or `evaluate` folder with the first, on the prompts that they share.

    A judge also takes one folder, and compares its model's answers with the starting model's.
    With `out`, also write compare.csv and compare.html into that new folder.
    """
    runs = [runs] if isinstance(runs, str | PathLike) else runs
    if len(runs) < (1 if settings and settings.judge else 2):
        raise UserError(
            "compare needs at least two runs, as in `upweight compare runs/a runs/b`, "
            f"or one run and a judge, as in `upweight compare runs/a --judge {PERSON}`."
        )
    folders = [Path(run).expanduser() for run in runs]
    target = None if out is None else Path(out).expanduser()
    if target:
        require_unused(target)
    results = dict(zip(_names(folders), map(Results.load, folders), strict=True))
    comparison = side_by_side(results if len(folders) > 1 else _with_start(*results.popitem()))
    if settings and settings.judge:
        comparison = _judged(comparison, settings.judge, settings)
    if target:
        with created(target) as folder:
            write_text(folder / "compare.csv", as_csv(comparison))
            write_text(folder / "compare.html", as_html(comparison))
    return comparison


def _with_start(name: str, run: Results) -> dict[str, Results]:
    if not run.before:
        raise UserError(
            f"{name} holds no answers of a starting model. Name a second run, or make them with "
            "`upweight evaluate --model MODEL --reference START`."
        )
    shared = run.summary.model_dump(include={"scored_by", "decoding", "report_only"})
    measured = Measured(run.summary.sides.get("before", {}))
    start = conclude(after=run.before, measured_after=measured, **shared)
    start.summary.warnings = []  # The run's own warnings already cover both sides.
    return {_START + " (before)" * (name == _START): start, name: run}


def _judged(comparison: Comparison, address: str, settings: CompareSettings) -> Comparison:
    first, *others = comparison.runs
    prompts = {output.key for output in first.results.after}
    for run in others:
        if prompts.isdisjoint(output.key for output in run.results.after):
            raise UserError(
                f"{run.name} and {first.name} answered no prompt in common, so there is nothing "
                "to judge. Run `upweight evaluate` on both models with the same --data."
            )
    judge, rubric = command_judge(address, settings), rubric_text(settings.rubric)
    is_person, judged = address == PERSON, []
    if is_person:
        log.info("Answers come in random order. Ctrl-C stops, and the same command continues.")
    for run in others:
        answers = _for_judging(run.results)
        won = win_rate(first.results.after, answers, judge, rubric, both_orders=not is_person)
        is_scored = any(one.results.summary.after["reward"] is not None for one in (first, run))
        judged.append(replace(run, win_rate=won, note=run.note if is_scored else None))
    if not is_person:
        log.info("Judge: %s.", judge.meter)
    elif reused := judge.meter.counts["reused"]:
        choices = counted(reused, "earlier choice")
        log.info("Reused your %s. To start afresh, name a new --cache-dir.", choices)
    return Comparison([first, *judged], "you" if is_person else settings.judge_model or address)


def _for_judging(run: Results) -> list[Output]:
    """A rated log's answers are not shown to the judge as the right ones."""
    return (
        [replace(output, gold=()) for output in run.after] if run.summary.agreement else run.after
    )


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    paths = [folder.absolute().parts for folder in folders]
    for depth in range(1, max(map(len, paths)) + 1):
        names = [str(Path(*parts[-depth:])) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{parts[-1]} ({place})" for place, parts in enumerate(paths, start=1)]
