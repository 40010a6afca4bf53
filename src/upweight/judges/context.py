"""What a judge is shown beside the text: the question, its images and the right answer."""

from collections.abc import Sequence

from upweight.data.lookup import has_column, lookup
from upweight.data.prompt_templates import plain_text
from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.judges.records import Request, Task


def request_about(
    answer: Answer, task: Task, rubric: str, texts: Sequence[str], column: str | None = None
) -> Request:
    """`column` holds the right answers."""
    prompt = answer.prompt
    question = prompt if isinstance(prompt, str) else plain_text(prompt).removesuffix("Assistant:")
    reference = _reference(answer, column)
    # A picture that only names stored features cannot be shown.
    images = [picture for picture in answer.images if picture.path or picture.content]
    return Request(task, rubric, question.strip(), texts, reference, images)


def _reference(answer: Answer, column: str | None) -> list[str]:
    if column == "none":
        return []
    if column and not has_column(answer.columns, column):
        known = ", ".join(answer.columns) or "none"
        raise UserError(
            f"The judge's reference answer is to come from the column {column!r}, which a row "
            f"lacks. Give it to every row, as null where there is none. That row has: {known}."
        )
    if column or "gold" in answer.columns:
        found = lookup(answer.columns, column or "gold")
    else:
        # A logged answer must not be shown as its own reference.
        is_logged = answer.token_ids is None and answer.text in answer.gold
        found = [] if is_logged else answer.gold
    values = found if isinstance(found, list | tuple) else [found]
    return [text for value in values if value is not None and (text := str(value).strip())]
