"""The row that a model's answer is written as."""

from typing import Any

from upweight.data.columns import ABOUT_ANSWERS, named
from upweight.data.pictures import image_cells
from upweight.data.records import Example
from upweight.data.rows import jsonable


def answer_row(example: Example, text: str) -> dict[str, Any]:
    """JSON values: the prompt, the answer, and those of the prompt's columns that still hold."""
    stale = named(example.columns, ABOUT_ANSWERS) if example.completions else []
    columns = {name: value for name, value in example.columns.items() if name not in stale}
    columns |= image_cells(example.images)
    own = {"prompt": example.prompt, "completion": text}
    return jsonable(own | ({"gold": example.gold} if example.gold else {}) | columns | own)
