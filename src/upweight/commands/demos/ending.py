"""How a demo ends: answers side by side, and the verdict once more."""

import logging

from rich import box
from rich.table import Column, Table
from rich.text import Text

from upweight.evaluation.records import Output
from upweight.evaluation.report import pick_samples
from upweight.evaluation.results import Results
from upweight.evaluation.sample_text import prompt_text
from upweight.run import Run
from upweight.runtime.progress import console
from upweight.runtime.terminal import printable

_SHOWN = 4

log = logging.getLogger(__name__)


def show_ending(run: Run) -> None:
    results = Results.load(run.path)
    log.info("\nAnswers to unseen prompts, from the best change to the worst:")
    for before, after in pick_samples(results.before, results.after, _SHOWN):
        assert before
        sides = (Column(overflow="fold", ratio=1) for _ in range(2))
        table = Table(*sides, box=box.SQUARE, show_header=False, expand=True)
        table.add_row(_scored("Before", before), _scored("After", after))
        console.print("", _text(prompt_text(after.prompt)), table, sep="\n")
    log.info("\n%s", results.summary.verdict)
    for warning in results.summary.warnings:
        log.warning("%s", warning)


def _scored(side: str, output: Output) -> Text:
    reward = output.reward or 0
    heading = f"{side}: reward {reward:.2f}{'' if output.stopped else ', cut off'}\n"
    return Text.assemble((heading, "green" if reward > 0.5 else "red"), _text(output.completion))


def _text(text: str) -> Text:
    return Text(printable(text.strip(), console.encoding))
