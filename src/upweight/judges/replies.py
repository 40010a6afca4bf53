"""From what a judge wrote to a `Reply`. An ambiguous reply is a failure, never a score."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from upweight.data.rows import quote
from upweight.data.thinking import split_thinking
from upweight.judges.records import Reply, Request
from upweight.judges.rubrics import Scale
from upweight.judges.wording import FIELDS, LISTS, WINNERS
from upweight.runtime.terminal import counted

_REFUSAL = re.compile(
    r"\W*(i'?m sorry|i am sorry|sorry,|i apologi[sz]e|as an ai|i (can't|cannot|won't|am unable))",
    re.IGNORECASE,
)
_FENCED = re.compile(r"\A```\w*\s(.*)```\Z", re.DOTALL)


def from_text(request: Request, text: str) -> Reply:
    """Read a model's message: JSON, perhaps amid prose, or a bare verdict such as `Score: 1`."""
    field = FIELDS[request.task]
    whole, text = text.strip(), _FENCED.sub(r"\1", _without_thinking(text)).strip()
    # A judged text that holds a closing tag could pass its own verdict off as the final one.
    is_forgeable = any(split_thinking(f"x{judged}").thinking for judged in request.texts)
    alone = whole if is_forgeable and request.task != "correction" else text
    values = [
        found[field]
        for found, start, end in json_objects(text)
        # An object amid other text may be quoted from the judged text, and is then no verdict.
        if field in found and (text[start:end] == alone or not _quotes(request, field, found))
    ]
    if values:
        agree = all(repr(value) == repr(values[0]) for value in values)
        return from_value(request, values[0]) if agree else _failed("gave several verdicts", text)
    if _refuses(text):
        return _failed("refused", text)
    bare = re.fullmatch(rf"(?i)(?:{field}\s*[:=]\s*)?(-?\d+(?:\.\d+)?|\[.*\]|A|B|tie)\.?", text)
    if bare and request.task != "correction":
        return from_value(request, bare[1])
    return _failed("gave a malformed reply", text)


def from_value(request: Request, value: Any) -> Reply:
    """Check the value of the task's field, as a model or a person gave it."""
    if request.task == "correction":
        if not isinstance(value, str):
            return _failed("gave a correction that is not text", value)
        refused = _refuses(value) and not _refuses(request.texts[0])
        return _failed("refused", value) if refused else Reply(text=value.strip())
    if request.task == "pair":
        chosen = [p for name, p in WINNERS.items() if name.lower() == str(value).strip().lower()]
        return Reply(chosen) if chosen else _failed("named no winner", value)

    if isinstance(value, str) and request.task in LISTS:
        # Outside a JSON list, the comma in 0,5 is a decimal one.
        between = "," if re.fullmatch(r"\[[^\s;]*\]", value) else r"[,;]?\s+|;|(?<=\.\d),"
        value = re.split(between, value.strip("[] \t"))
    scores = [_number(one) for one in (value if isinstance(value, list) else [value])]
    scale = Scale.of(request.rubric)
    if not all(map(math.isfinite, scores)):
        return _failed("gave a score that is not a number", value)
    if len(scores) != len(request.texts):
        return Reply(failure=f"gave {counted(len(scores), 'score')}, not {len(request.texts)}")
    if not all(scale.low <= score <= scale.high for score in scores):
        return _failed(f"gave a score off the scale {scale}", value)
    return Reply([scale.to_unit(score) for score in scores])


def as_value(request: Request, reply: Reply) -> Any:
    """The inverse of `from_value`. A pair's preference becomes a plain verdict."""
    if request.task == "correction":
        return reply.text
    if request.task == "pair":
        return "tie" if reply.scores[0] == 0.5 else "A" if reply.scores[0] > 0.5 else "B"
    scores = [Scale.of(request.rubric).from_unit(score) for score in reply.scores]
    return scores if request.task in LISTS else scores[0]


def json_objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each outermost JSON object in a text, with where it starts and ends."""
    decoder, end = json.JSONDecoder(strict=False), 0
    for opening in re.finditer(r'\{\s*"', text):
        if opening.start() >= end:
            try:
                found, end = decoder.raw_decode(text, opening.start())
            except (ValueError, RecursionError):
                continue
            yield found, opening.start(), end


def _without_thinking(text: str) -> str:
    """Tags within the JSON object that ends the reply are its content, as in a correction."""
    closing = [start for _, start, end in json_objects(text) if not text[end:].strip("` \n")]
    start = closing[0] if closing else len(text)
    _, before, unclosed = split_thinking(text[:start])
    return "" if unclosed else f"{before} {text[start:]}".strip()


def _quotes(request: Request, field: str, found: dict[str, Any]) -> bool:
    planted = (one for one, _, _ in json_objects(" ".join(request.texts)))
    return any(one.get(field) == found[field] for one in planted)


def _refuses(text: str) -> bool:
    return bool(_REFUSAL.match(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")))


def _number(value: Any) -> float:
    if isinstance(value, str) and re.fullmatch(r"\s*-?\d*[.,]?\d+\s*", value):
        return float(value.replace(",", "."))
    try:
        return float(value) if type(value) in (int, float) else math.nan
    except OverflowError:
        return math.nan


def _failed(problem: str, written: Any) -> Reply:
    return Reply(failure=f"{problem}: {quote(written)}")
