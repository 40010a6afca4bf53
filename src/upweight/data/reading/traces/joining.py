"""Giving scores to their calls, and joining the calls that continue each other."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from statistics import fmean
from typing import Any

import xxhash

from upweight.data.cells import ScoreReader, is_unscored
from upweight.data.dialects.turns import FLAW
from upweight.data.reading.traces.records import Call, Score
from upweight.data.rows import CellError, Row

_SEARCHED = 64
"""Of many equal calls, so many are searched for one of the same trace."""


def attach(
    calls: Sequence[Call], scores: Sequence[Score], lost: Set[str], dropped: Counter[str]
) -> None:
    """A call's own scores win over its trace's. Several of one name are averaged."""
    by_id, by_trace = defaultdict(list), defaultdict(list)
    for call in calls:
        for name in {*map(str, [call.id, *call.other_ids])}:
            by_id[name].append(call)
        by_trace[str(call.trace)].append(call)
    given: dict[tuple[int, str], dict[bool, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for score in {score.id or id(score): score for score in scores}.values():
        own = by_id.get(str(score.call)) if score.call else None
        is_general = score.trace and str(score.call) not in lost
        rated = own or (by_trace.get(str(score.trace)) if is_general else None)
        if not rated:
            dropped["a score for no call in the data"] += 1
        for call in rated or ():
            given[id(call), score.name][bool(own)].append(score.value)
    by_identity = {id(call): call for call in calls}
    for (identity, name), values in given.items():
        call = by_identity[identity]
        call.scores = call.scores | {name: _mean(values[max(values)])}


def _mean(values: list[Any]) -> Any:
    """What is no score stays as it is, and is refused if it is chosen as the reward."""
    with suppress(CellError):
        numbers = [number for number in map(ScoreReader(), values) if number is not None]
        return fmean(numbers) if numbers else None
    return values[-1]


def with_histories(calls: Sequence[Call], dropped: Counter[str]) -> list[Call]:
    """A call that names the one before gets its turns, but not its instructions."""
    waiting = defaultdict(list)
    for call in calls:
        waiting[call.previous].append(call)
    whole = waiting.pop(None, [])
    for before in whole:
        for call in waiting.pop(before.id, ()):
            turns = [*before.prompt, *before.answer, *call.prompt]
            system = [one for one in call.prompt if one["role"] == "system"]
            call.prompt = [*system, *(one for one in turns if one["role"] != "system")]
            whole.append(call)
    dropped.update("an earlier call that the data lacks" for some in waiting.values() for _ in some)
    kept = set(map(id, whole))
    return [call for call in calls if id(call) in kept]


def conversations(calls: Sequence[Call], reward: str | None) -> Iterator[Row]:
    """A row for each call that no other continues, with the earlier calls' answers and scores."""
    keys = [list(_running_keys(call)) for call in calls]
    unused: dict[bytes, list[int]] = defaultdict(list)
    for number, own in enumerate(keys):
        is_whole = not any(FLAW in message for message in calls[number].answer)
        unused[own[-1]] += [number] * is_whole
    rows, taken = {}, set()
    for number in sorted(range(len(calls)), key=lambda n: -len(keys[n])):
        if number in taken:
            continue
        call = calls[number]
        messages: list[Any] = [*call.prompt, *call.answer]
        is_whole = not any(FLAW in message for message in call.answer)
        for place, key in enumerate(keys[number][: len(call.prompt) * is_whole]):
            if key not in unused:
                continue
            if not (same := unused[key]):  # Another branch trains it, or it was cut off.
                messages[place] = messages[place] | {"weight": 0}
                continue
            recent = range(max(0, len(same) - _SEARCHED), len(same))
            at = next((at for at in recent if calls[same[at]].trace == call.trace), -1)
            taken.add(near := same.pop(at))
            earlier: Any = calls[near].answer[-1]
            # Only the logged answer has its reasoning, and only the history the ids of its results.
            messages[place] = earlier | messages[place] | _score(calls[near], reward)
        columns = {name: value for name, value in call.columns.items() if value is not None}
        columns |= {"tools": call.tools} if call.tools else {}
        columns |= {"reward": call.scores.get(reward)} if reward else {}
        rows[number] = Row(columns | {"messages": messages}, call.where)
    return (rows[number] for number in sorted(rows))


def _score(call: Call, reward: str | None) -> dict[str, Any]:
    value = call.scores.get(reward or "")
    return {} if is_unscored(value) else {"reward": value}


def _running_keys(call: Call) -> Iterator[bytes]:
    """For each message, a digest of the tools and of all that was said up to its end."""
    digest = xxhash.xxh3_128(json.dumps(call.tools or None, sort_keys=True, default=str).encode())
    messages: list[Any] = [*call.prompt, *call.answer]
    for message in messages:
        made = [one["function"] for one in message.get("tool_calls", ())]
        said = message["role"], message["content"].strip(), made, message.get("images")
        digest.update(json.dumps(said, sort_keys=True, default=str).encode())
        yield digest.digest()
