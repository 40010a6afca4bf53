"""Telling traces from other data, and reading them as rows of conversations."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from upweight.data.cells import is_unscored, mostly_scores
from upweight.data.columns import NAMES, named, plain
from upweight.data.dialects.unknown import Remarks
from upweight.data.lookup import lookup
from upweight.data.reading.traces.joining import attach, conversations, with_histories
from upweight.data.reading.traces.langfuse import LANGFUSE
from upweight.data.reading.traces.langsmith import LANGSMITH
from upweight.data.reading.traces.otel import OTEL
from upweight.data.reading.traces.records import Call, Lost, Score, Source
from upweight.data.reading.traces.requests import REQUESTS, SCORES
from upweight.data.rows import Row, errors_named
from upweight.errors import UserError
from upweight.runtime.terminal import counted

_SOURCES = (LANGFUSE, LANGSMITH, OTEL, REQUESTS, SCORES)

log = logging.getLogger(__name__)


def _source_of(row: Row) -> Source | None:
    return next((source for source in _SOURCES if source.matches(row.values)), None)


def are_traces(starts: Iterable[Sequence[Row]]) -> bool:
    """From the first rows of each file. Plain tables of scores count only beside other traces."""
    found: set[Source | None] = set()
    for rows in starts:
        sources = list(filter(None, map(_source_of, rows)))
        if 2 * len(sources) <= len(rows):
            return False
        found.update(sources)
    return bool(found - {SCORES})


def read_traces(
    rows: Iterable[Row], name: str, flagged: str | None, dropped: Counter[str], remarks: Remarks
) -> Iterator[Row]:
    """`flagged` is --reward-column. All calls are held in memory, since any may continue any."""
    calls, scores, lost, kinds = list[Call](), list[Score](), set[str](), dict[str, None]()
    for row in rows:
        if not (source := _source_of(row)):
            dropped["no call and no score"] += 1
            continue
        kinds[source.name] = None
        with errors_named(row, source.name), remarks.about(row.where):
            for entry in source.read(row.values):
                if isinstance(entry, Call):
                    entry.where = row.where
                    calls.append(entry)
                elif isinstance(entry, Score):
                    scores.append(entry)
                elif isinstance(entry, Lost):
                    lost.add(str(entry.id or ""))
                    dropped[entry.reason] += 1
                else:
                    dropped[entry] += 1
    found = f"{' and '.join(kinds)}, with {counted(len(calls), 'call')} of a model"
    if not calls:
        raise UserError(
            f"{name} holds {found}. Give the export of the generations, with their inputs and "
            "outputs, together with any file of scores."
        )
    calls = with_histories(calls, dropped)
    attach(calls, scores, lost, dropped)
    reward = _chosen(calls, name, flagged)
    rated = sum(not is_unscored(call.scores.get(reward or "")) for call in calls)
    log.info(
        f"{name} holds {found}" + (f", of which {reward!r} rates {rated:,}." if reward else ".")
    )
    return conversations(calls, reward)


def _chosen(calls: Sequence[Call], name: str, flagged: str | None) -> str | None:
    """The name of the score that is the reward."""
    names = list(dict.fromkeys(key for call in calls for key in call.scores))
    if flagged == "none":
        return None
    if flagged:
        for call in calls:
            own = lookup(call.columns, flagged)
            call.scores = call.scores if own is None else {flagged: own} | call.scores
        if found := named({key for call in calls for key in call.scores}, [plain(flagged)]):
            return found[0]
        raise UserError(f"{name} has no score named {flagged!r}. Its scores are {names}.")
    usable = [
        key
        for key in names
        if mostly_scores([c.scores[key] for c in calls if not is_unscored(c.scores.get(key))])
    ]
    chosen = named(usable, NAMES["reward"])[:1] or usable
    if chosen[1:]:
        raise UserError(
            f"{name}: which of the scores {usable} is the reward? Name it with --reward-column, "
            "or give --reward-column none to read the answers without scores."
        )
    if others := [key for key in names if key not in chosen]:
        log.warning(f"{name}: the scores {others} are not read. See --reward-column.")
    return next(iter(chosen), None)
