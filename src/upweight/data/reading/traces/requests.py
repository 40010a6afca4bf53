"""Logs of raw requests with their responses, and tables of scores that name those by an id."""

from collections.abc import Iterator

from upweight.data.cells import is_unscored, structure_or_text
from upweight.data.columns import NAMES, looks_like_scores, named
from upweight.data.dialects.payloads import body_of, is_request, is_response
from upweight.data.dialects.turns import FAILED
from upweight.data.lookup import lookup
from upweight.data.reading.traces.records import Entry, Lost, Score, Source, Values, calls, first

_PAIRS = (("request", "response"), ("request_body", "response_body"), ("input", "output"))
_IDS = ("response_id", "request_id", "custom_id", "generation_id", "span_id", "id")
_OF_REQUEST = ("input", "instructions", "tools", "previous_response_id")
_TEXTS = (*NAMES["prompt"], *NAMES["messages"], *NAMES["completion"], *NAMES["chosen"])
_NOT_TEXTS = ("user", "source", "message", "text")  # A table of scores has raters and remarks.


def _columns(row: Values) -> tuple[str, str] | None:
    for asked, answered in _PAIRS:
        is_answered = is_response(row.get(answered)) or (asked != "input" and answered in row)
        if is_answered and is_request(row.get(asked)):
            return asked, answered
    return None


def _is_responses_call(row: Values) -> bool:
    """The Responses API's own fields, side by side."""
    output = structure_or_text(row.get("output"))
    is_item = output and isinstance(output, list) and isinstance(output[0], dict)
    return (
        "input" in row
        and bool(is_item)
        and output[0].get("type") in ("message", "reasoning", "function_call")
    )


def _read(row: Values) -> Iterator[Entry]:
    if pair := _columns(row):
        used, (request, response) = list(pair), (body_of(row[name]) for name in pair)
    else:
        used, request = [*_OF_REQUEST, "output"], {name: row.get(name) for name in _OF_REQUEST}
        request["input"] = _if_items(request["input"])
        response = row | {"output": structure_or_text(row["output"])}
    if row.get("error") or lookup({"response": response}, "response.error"):
        yield Lost(FAILED, first(row, *_IDS))
        return
    others = {name: value for name, value in row.items() if name not in used}
    scores = {name: value for name, value in others.items() if _is_score(name, value)}
    own = lookup({"response": response}, "response.id")
    columns = {name: value for name, value in others.items() if name not in scores}
    ids = [row[name] for name in _IDS if row.get(name) is not None]
    about = {"scores": scores, "columns": columns, "previous": request.get("previous_response_id")}
    yield from calls(
        request,
        response,
        id=own or first(row, *_IDS),
        other_ids=ids,
        trace=row.get("trace_id"),
        **about,
    )


def _if_items(given: object) -> object:
    found = structure_or_text(given)
    return found if isinstance(found, list) else given


def _is_score(name: str, value: object) -> bool:
    return looks_like_scores(name) and not isinstance(value, dict | list)


def _is_score_row(row: Values) -> bool:
    has_text = named(row, [name for name in _TEXTS if name not in _NOT_TEXTS])
    has_id = not row.keys().isdisjoint(("trace_id", *_IDS))
    return has_id and not has_text and any(map(_is_score, row, row.values()))


def _read_scores(row: Values) -> Iterator[Entry]:
    target = first(row, *_IDS[:-1], "trace_id", "id")
    for name, value in row.items():
        if _is_score(name, value) and not is_unscored(value):
            yield Score(name, value, target, row.get("trace_id") or target)


REQUESTS = Source(
    "requests and responses", lambda row: bool(_columns(row)) or _is_responses_call(row), _read
)
SCORES = Source("scores", _is_score_row, _read_scores)
