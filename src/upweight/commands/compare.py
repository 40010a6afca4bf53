"""Put finished runs side by side."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from upweight.errors import UserError
from upweight.evaluation.comparison import Comparison, side_by_side
from upweight.evaluation.comparison_files import as_csv, as_html
from upweight.evaluation.results import Results
from upweight.evaluation.win_rate import win_rate
from upweight.judges.judge import command_judge
from upweight.judges.rubrics import rubric_text
from upweight.runtime.files import Place, created, require_unused, write_text
from upweight.settings.judges import CompareSettings

log = logging.getLogger(__name__)


def compare(
    runs: Sequence[Place], out: Place | None = None, settings: CompareSettings | None = None
) -> Comparison:
    """Pair each `train` or `evaluate` folder with the first, on the prompts that they share.

    With `out`, also write compare.csv and compare.html into that new folder.
    """
    if isinstance(runs, str | PathLike) or len(runs) < 2:
        raise UserError("compare needs at least two runs, as in `upweight compare runs/a runs/b`.")
    folders = [Path(run).expanduser() for run in runs]
    target = None if out is None else Path(out).expanduser()
    if target:
        require_unused(target)
    comparison = side_by_side(dict(zip(_names(folders), map(Results.load, folders), strict=True)))
    if settings and settings.judge:
        comparison = _judged(comparison, settings.judge, settings)
    if target:
        with created(target) as folder:
            write_text(folder / "compare.csv", as_csv(comparison))
            write_text(folder / "compare.html", as_html(comparison))
    return comparison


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
    judged = [
        replace(run, win_rate=win_rate(first.results.after, run.results.after, judge, rubric))
        for run in others
    ]
    log.info("Judge: %s.", judge.meter)
    return Comparison([first, *judged], settings.judge_model or address)


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    paths = [folder.absolute().parts for folder in folders]
    for depth in range(1, max(map(len, paths)) + 1):
        names = [str(Path(*parts[-depth:])) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{parts[-1]} ({place})" for place, parts in enumerate(paths, start=1)]
