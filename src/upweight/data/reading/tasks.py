"""Which rows give an environment the same task."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from upweight.data.columns import named
from upweight.data.reading.episodes import task_columns, task_of
from upweight.data.records import Example
from upweight.data.splits import COPY_MARK, prompt_id

_FEWEST_TASKS = 3
"""One for each split. With fewer, the environment is taken to draw its tasks at random."""
_BOOKKEEPING = (
    *("id", "_id", "uid", "uuid", "idx", "index", "row", "row_id", "row_number", "example_id"),
    *("sample_id", "unnamed:_0", "column_1", "timestamp", "created_at"),
)

log = logging.getLogger(__name__)


def with_copies_joined(examples: Sequence[Example]) -> list[Example]:
    """Each row stays an example, but those of one task get the `prompt_id` of the first."""
    for ignored in (_BOOKKEEPING, ()):  # A row's number may be all that chooses its task.
        tasks = [_task(example, ignored) for example in examples]
        if (distinct := len(set(tasks))) >= _FEWEST_TASKS:
            break
    else:
        return list(examples)
    if distinct < len(examples):
        log.info(
            f"The {len(examples):,} rows hold {distinct:,} different tasks, and each task stays in "
            "one split. If reset draws a task at random, give each row a `seed` of its own."
        )
    firsts: dict[tuple[bytes, str], Example] = {}
    return [
        one
        if (first := firsts.setdefault(task, one)) is one
        else replace(one, context=f"{first.context}{COPY_MARK}{one.context}")
        for task, one in zip(tasks, examples, strict=True)
    ]


def _task(example: Example, ignored: Sequence[str]) -> tuple[bytes, str]:
    columns = task_columns(example)
    kept = sorted(columns.keys() - named(columns, ignored))
    asked = Example(task_of(example).prompt, images=example.images)
    return prompt_id(asked), ascii([(name, columns[name]) for name in kept])
