"""Metrics for each category of prompts, such as each subject."""

from collections.abc import Mapping, Sequence
from typing import Any

from upweight.data.lookup import lookup
from upweight.evaluation.intervals import paired_gain, reward_interval
from upweight.evaluation.measures import answer_metrics
from upweight.evaluation.records import Output, prompt_scores, score_range
from upweight.evaluation.summary import Category
from upweight.rewards.base import Bounds


def categories_of(row: Mapping[str, Any], columns: Sequence[str]) -> dict[str, list[str]]:
    """A list puts a row in several categories, and an empty cell in none."""
    cells = {column: lookup(row, column) for column in columns}
    listed = {key: cell if isinstance(cell, list) else [cell] for key, cell in cells.items()}
    return {
        column: [str(value) for value in values if value not in (None, "")]
        for column, values in listed.items()
    }


def break_down(
    before: Sequence[Output],
    after: Sequence[Output],
    text_metrics: Sequence[str] = (),
    bounds: Bounds | None = None,
) -> list[Category]:
    categories, bounds = [], score_range([*before, *after], bounds)
    for column in dict.fromkeys(name for output in after for name in output.categories):
        for value in sorted({value for output in after for value in output.categories[column]}):
            old = [output for output in before if value in output.categories[column]]
            new = [output for output in after if value in output.categories[column]]
            categories.append(
                Category(
                    column=column,
                    value=value,
                    prompts=len({output.key for output in new}),
                    before=answer_metrics(old, text_metrics),
                    after=answer_metrics(new, text_metrics),
                    interval=reward_interval(prompt_scores(new).values(), bounds),
                    gain=paired_gain(old, new, bounds=bounds),
                )
            )
    return categories
