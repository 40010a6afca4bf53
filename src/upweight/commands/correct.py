"""`correct`: have a teacher mend generated answers, to fine-tune on."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from upweight.data.reading.answer_rows import answer_row, stale_by_name
from upweight.data.reading.dataset import stream
from upweight.data.records import Answer
from upweight.data.sentences import sentence_spans
from upweight.errors import UserError
from upweight.judges.context import request_about
from upweight.judges.judge import command_judge
from upweight.judges.records import Reply
from upweight.judges.rubrics import rubric_text
from upweight.runtime.files import json_line, new_text_file, require_unused
from upweight.runtime.progress import progress
from upweight.runtime.terminal import counted
from upweight.settings.judges import CorrectSettings

Outcome = Literal["corrected", "unchanged", "empty", "pointer", "short", "failed"]

_OPENING = re.compile(r"\s*(?:Solution:\s*)?")
_SUBJECT = r"(?:original|given|provided|above|previous|answer|rationale|solution|text)"
_CHANGES = r"(?:changes?|corrections?|edits?|modifications?)"
_POINTER = re.compile(
    rf"""\W*(?:
        (?:the\ )?same(?:\ as\b.{{0,40}})? | unchanged | n/a | (?:as|see)\ above | original
      | (?:see|use|keep|as\ in|refer\ to|identical\ to)\ (?:the\ )?{_SUBJECT}\b.{{0,40}}
      | (?:the\ )?original\ {_SUBJECT}
      | (?:.{{0,80}}\b(?:needs?|requires?)\ (?:no|any)|(?:i\ made\ )?no)\ {_CHANGES}
      | .{{0,80}}\bno\ {_CHANGES}(?:\ (?:is|are|was|were))?\ (?:needed|necessary|required|made)
      | (?:the\ |this\ )?(?:{_SUBJECT}\ )+(?:is|was|looks)\ (?:already\ )?
        (?:correct|right|fine|accurate|good)(?:\ as\ (?:it\ )?(?:is|written))?(?:[,.;].{{0,60}})?
    )\W*""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)

log = logging.getLogger(__name__)


def correct(settings: CorrectSettings) -> Path:
    """Write a row for each answer. `out` appears only once it is complete."""
    out = Path(settings.out).expanduser()
    require_unused(out)
    answers = _answers(settings)
    deduplicate = str if settings.keep_repeats else without_repeats
    texts = [deduplicate(answer.text) for answer in answers]
    rubric = rubric_text(settings.rubric)
    requests = [
        request_about(answer, "correction", rubric, [_body(text)], settings.reference_column)
        for answer, text in zip(answers, texts, strict=True)
    ]
    teacher = command_judge(settings.teacher, settings)
    with progress("Correcting", len({request.id for request in requests})) as advance:
        replies = teacher(requests, lambda request, reply: advance(1))
    _report_failures(replies)

    outcomes: Counter[Outcome] = Counter()
    with new_text_file(out) as file:
        for answer, text, reply in zip(answers, texts, replies, strict=True):
            rewrite = replace(reply, text=_body(deduplicate(reply.text)))
            outcome = outcome_of(_body(text), rewrite, settings.min_length_ratio)
            outcomes[outcome] += 1
            if outcome == "corrected":
                text = text.removesuffix(_body(text)) + rewrite.text
            row = answer_row(replace(answer, text=text), stale=stale_by_name(answer.columns))
            file.write(json_line(row | {"original": answer.text, "correction": outcome}))
    counts = ", ".join(f"{name} {count:,}" for name, count in outcomes.most_common())
    written = counted(len(answers), "answer")
    log.info("Wrote %s to %s: %s. Teacher: %s.", written, out, counts, teacher.meter)
    return out


def without_repeats(text: str) -> str:
    """The text with only the first occurrence of each sentence."""
    body = _body(text)
    kept: dict[str, str] = {}
    previous_end = 0
    for start, end in sentence_spans(body):
        kept.setdefault(body[start:end], body[previous_end:end])
        previous_end = end
    return text.removesuffix(body) + "".join(kept.values())


def outcome_of(original: str, reply: Reply, min_length_ratio: float) -> Outcome:
    text = _body(reply.text)
    if reply.failure:
        return "failed"
    if text.split() == original.split():
        return "unchanged"
    if not text:
        return "empty"
    if _POINTER.fullmatch(text) and not _POINTER.fullmatch(original):
        return "pointer"
    return "short" if len(text) < min_length_ratio * len(original) else "corrected"


def _body(text: str) -> str:
    """Without leading whitespace or `Solution:`, which the teacher neither sees nor changes."""
    return _OPENING.sub("", text, count=1)


def _answers(settings: CorrectSettings) -> list[Answer]:
    answers = [answer for row in stream(settings.data, settings) for answer in row.answers]
    if not answers:
        raise UserError(
            f"{settings.data} has no answer to correct. Name their column with "
            "--completion-column, or write answers first with `upweight generate`."
        )
    return answers


def _report_failures(replies: Sequence[Reply]) -> None:
    failures = [reply.failure for reply in replies if reply.failure]
    if len(failures) == len(replies):
        raise UserError(
            f"The teacher failed on every answer. On the last, it {failures[-1]}. "
            "Choose another --teacher or --rubric."
        )
    if failures:
        message = "The teacher failed on %s, left uncorrected. On the last, it %s."
        log.warning(message, counted(len(failures), "answer"), failures[-1])
