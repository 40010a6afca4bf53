"""Langfuse's observations, scores and traces, from its API or its exports."""

from collections.abc import Iterator

from upweight.data.cells import structure
from upweight.data.dialects.turns import FAILED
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

_TRACE = ("traceId", "trace_id")
_TYPES = {"GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR"}
_TYPES |= {"EMBEDDING", "GUARDRAIL"}


def _is_observation(row: Values) -> bool:
    return not row.keys().isdisjoint(_TRACE) and str(row.get("type")) in _TYPES


def _is_score(row: Values) -> bool:
    return not row.keys().isdisjoint(_TRACE) and {"name", "value"} <= row.keys()


def _is_trace(row: Values) -> bool:
    return {"id", "timestamp", "input", "output"} <= row.keys() and not row.keys().isdisjoint(
        ("observations", "bookmarked", "htmlPath")
    )


def _read(row: Values) -> Iterator[Entry]:
    trace = first(row, *_TRACE)
    if _is_score(row):
        value = first(row, "value", "stringValue", "string_value")
        is_category = first(row, "dataType", "data_type") == "CATEGORICAL"
        if is_category and not first(row, "configId", "config_id"):  # Its value is then always 0.
            value = first(row, "stringValue", "string_value")
        yield Score(
            row["name"], value, first(row, "observationId", "observation_id"), trace, row.get("id")
        )
    elif _is_trace(row):
        # Its own input and output are those of the whole application.
        inner = (structure(row.get(name)) or [] for name in ("observations", "scores"))
        parts = [one for some in inner for one in some if isinstance(one, dict)]
        yield from (entry for one in parts for entry in _read(one)) if parts else [NOT_A_CALL]
    elif row["type"] != "GENERATION":
        yield NOT_A_CALL
    elif row.get("level") == "ERROR":
        yield Lost(FAILED, row["id"])
    else:
        columns = {"timestamp": first(row, "startTime", "start_time")}
        yield from calls(
            row.get("input"), row.get("output"), id=row["id"], trace=trace, columns=columns
        )


LANGFUSE = Source(
    "Langfuse traces", lambda row: _is_observation(row) or _is_score(row) or _is_trace(row), _read
)
