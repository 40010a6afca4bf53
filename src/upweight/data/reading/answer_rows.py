"""The row that a model's answer is written as."""

from typing import Any

from upweight.data.reading.columns import ABOUT_ANSWERS, named
from upweight.data.reading.pictures import image_cells
from upweight.data.reading.rows import jsonable
from upweight.data.records import Answer


def answer_row(answer: Answer, replaces_another: bool) -> dict[str, Any]:
    """JSON values. Columns about an answer that the row had before are left out."""
    stale = named(answer.columns, ABOUT_ANSWERS) if replaces_another else []
    columns = {name: value for name, value in answer.columns.items() if name not in stale}
    columns |= image_cells(answer.images)
    own = {"prompt": answer.prompt, "completion": answer.text}
    return jsonable(own | ({"gold": answer.gold} if answer.gold else {}) | columns | own)
