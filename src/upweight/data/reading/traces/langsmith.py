"""LangSmith's runs and feedback."""

from collections.abc import Iterator

from upweight.data.cells import structure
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


def _is_feedback(row: Values) -> bool:
    return {"run_id", "key"} <= row.keys() and not row.keys().isdisjoint(("score", "value"))


def _read(row: Values) -> Iterator[Entry]:
    if _is_feedback(row):
        run = row["run_id"]  # A trace has the id of its first run.
        yield Score(row["key"], first(row, "score", "value"), run, run, row.get("id"))
        return
    run, trace = row["id"], row.get("trace_id")
    for name, stats in (structure(row.get("feedback_stats")) or {}).items():
        if stats and stats.get("avg") is not None:
            yield Score(name, stats["avg"], run, run)
    for child in structure(row.get("child_runs")) or []:
        yield from _read(child)
    if row["run_type"] != "llm":
        yield NOT_A_CALL
    elif row.get("error"):
        yield Lost(FAILED, run)
    else:
        tools, columns = (
            lookup(row, "extra.invocation_params.tools"),
            {"timestamp": row.get("start_time")},
        )
        yield from calls(
            row["inputs"], row.get("outputs"), tools, id=run, trace=trace, columns=columns
        )


LANGSMITH = Source(
    "LangSmith runs", lambda row: {"run_type", "inputs"} <= row.keys() or _is_feedback(row), _read
)
