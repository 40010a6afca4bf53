"""OpenTelemetry's `gen_ai` spans and evaluations, one a row or in OTLP's JSON."""

from collections.abc import Iterator
from typing import Any

from upweight.data.cells import structure, structure_or_text
from upweight.data.dialects.turns import FAILED
from upweight.data.lookup import lookup
from upweight.data.reading.traces.records import (
    NOT_A_CALL,
    Entry,
    Lost,
    Score,
    Source,
    Values,
    calls,
    first,
)

_BATCHES = {"resourceSpans": ("scopeSpans", "spans"), "resourceLogs": ("scopeLogs", "logRecords")}
_INFERENCE = (None, "chat", "generate_content", "text_completion")


def _matches(row: Values) -> bool:
    is_span = "attributes" in row and not row.keys().isdisjoint(("context", "spanId", "span_id"))
    return not row.keys().isdisjoint(_BATCHES) or (is_span and _id(row, "span") is not None)


def _read(row: Values) -> Iterator[Entry]:
    for batch, (scopes, items) in _BATCHES.items():
        if batch in row:
            listed = (scope for resource in row[batch] for scope in resource.get(scopes, ()))
            yield from (entry for s in listed for one in s.get(items, ()) for entry in _read(one))
            return
    span, trace, attributes = _id(row, "span"), _id(row, "trace"), _attributes(row)
    records = [attributes, *map(_attributes, structure(row.get("events")) or [])]
    scores = [one for one in records if "gen_ai.evaluation.name" in one]
    for one in scores:
        value = first(one, "gen_ai.evaluation.score.value", "gen_ai.evaluation.score.label")
        yield Score(one["gen_ai.evaluation.name"], value, span, trace)
    # The messages are on the span, or on an event of it.
    found = {key: value for one in records for key, value in one.items()}
    asked = structure(found.get("gen_ai.input.messages"))
    if not asked or found.get("gen_ai.operation.name") not in _INFERENCE:
        yield from [] if scores else [NOT_A_CALL]
    elif "error.type" in found:
        yield Lost(FAILED, span)
    else:
        system = structure_or_text(found.get("gen_ai.system_instructions"))
        answers = [{"message": one} for one in structure(found.get("gen_ai.output.messages")) or []]
        request, tools = {"system": system, "messages": asked}, found.get("gen_ai.tool.definitions")
        yield from calls(request, answers and {"choices": answers}, tools, id=span, trace=trace)


def _id(row: Values, kind: str) -> str | None:
    return first(row, f"{kind}Id", f"{kind}_id") or lookup(row, f"context.{kind}_id")


def _attributes(record: Values) -> Values:
    given = structure(record.get("attributes")) or {}
    return given if isinstance(given, dict) else {one["key"]: _plain(one["value"]) for one in given}


def _plain(value: Values) -> Any:
    """OTLP wraps each value in an object that names its type."""
    kind, inner = next(iter((value or {"": None}).items()))
    if kind == "arrayValue":
        return list(map(_plain, inner.get("values", ())))
    if kind == "kvlistValue":
        return _attributes({"attributes": inner.get("values")})
    return int(inner) if kind == "intValue" else inner


OTEL = Source("OpenTelemetry spans", _matches, _read)
