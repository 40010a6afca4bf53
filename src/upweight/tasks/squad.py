"""SQuAD v2: questions on a paragraph, some of which it does not answer."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from upweight.tasks.source import SourceRow, Split, TaskSource
from upweight.tasks.task import Converted, Dropped, PreparedRow

NO_ANSWER = "No answer available"


class Question(NamedTuple):
    """A question on a paragraph, with its right and wrong answers."""

    text: str
    context: str
    article: str
    split: Split | None
    answers: Sequence[str]
    """Empty where the paragraph does not answer it."""
    decoys: Sequence[str]
    """What the question's writer marked as a plausible wrong answer."""


def convert(source: TaskSource) -> Converted:
    questions = [question for record in source.records() for question in _questions(record)]
    spans: dict[str, list[str]] = defaultdict(list)
    for question in questions:
        spans[question.context] += [*question.answers[:1], *question.decoys]

    rng = random.Random(source.seed)
    for question in questions:
        if not question.text or not question.context:
            yield Dropped("the question or its paragraph is empty")
            continue
        # The question comes last, where truncation spares it.
        prompt = f"Context: {question.context}\n\nQuestion: {question.text}"
        answers = list(dict.fromkeys(question.answers)) or [NO_ANSWER]
        right = f" {answers[0]}"  # It follows "Answer:".
        values = {"prompt": prompt, "completion": right, "answers": answers}
        values |= {"question": question.text, "context": question.context}
        yield PreparedRow(values, question.split, question.article)
        for wrong in _wrong_answers(question, spans[question.context], rng):
            pair = {"prompt": prompt, "chosen": right, "rejected": f" {wrong}"}
            yield PreparedRow(pair, question.split, question.article, folder="pairs")


def _wrong_answers(question: Question, spans: Sequence[str], rng: random.Random) -> Iterator[str]:
    """A span of the same paragraph, and abstaining, so that abstaining does not always win."""
    right = {word for answer in question.answers for word in answer.lower().split()}
    if wrong := question.decoys or [s for s in spans if right.isdisjoint(s.lower().split())]:
        yield rng.choice(wrong)
    if question.answers:
        yield NO_ANSWER


def _questions(record: SourceRow) -> Iterator[Question]:
    if record.has("data"):
        for article in record.children("data"):
            yield from _questions(article)
    elif record.has("paragraphs"):
        for paragraph in record.children("paragraphs"):
            for asked in paragraph.children("qas"):
                yield _question(asked, paragraph.text("context"), record)
    else:
        yield _question(record, record.text("context"), record)


def _question(asked: SourceRow, context: str, article: SourceRow) -> Question:
    return Question(
        text=asked.text("question"),
        context=context,
        article=article.text("title") if article.has("title") else context,
        split=asked.split,
        answers=_spans(asked, "answers"),
        decoys=_spans(asked, "plausible_answers") if asked.has("plausible_answers") else [],
    )


def _spans(asked: SourceRow, column: str) -> list[str]:
    if isinstance(asked.get(column), dict):  # The hub's copy holds parallel lists.
        texts = asked.child(column).items("text", str)
    else:
        texts = [span.text("text") for span in asked.children(column)]
    return [text.strip() for text in texts if text.strip()]
