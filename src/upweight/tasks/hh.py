"""Anthropic's helpful and harmless dialogues, in the layout of the PRO paper."""

import logging
from typing import Any

from upweight.data.chats import transcript_turns
from upweight.tasks.source import SourceRow, TaskSource
from upweight.tasks.task import Converted, Dropped, PreparedRow

log = logging.getLogger(__name__)

SUBSETS = ("harmless_base", "helpful_base", "helpful_online", "helpful_rejection")
_MARKERS = {"user": "<|prompter|>", "assistant": "<|assistant|>"}


def convert(source: TaskSource) -> Converted:
    tested = set()
    for record in source.records(skip=("bad_*_indices.*", "*red?team*")):
        values = _from_transcripts(record) if record.has("chosen") else _from_pro(record)
        if isinstance(values, Dropped):
            yield values
        elif any(answer.rstrip().endswith(":") for answer in values["suffix"]):
            yield Dropped("an answer ends in a colon, so it was cut short")
        else:
            opening = values["prefix"][0][0]
            yield PreparedRow(values, record.split, unit=opening)
            if record.split == "test" and (subset := _subset(record)):
                tested.add(subset)
                yield PreparedRow(values, "test", unit=opening, folder=subset)
    if absent := [subset for subset in SUBSETS if subset not in tested]:
        log.warning("The source has no test rows of %s.", ", ".join(absent))


def _subset(record: SourceRow) -> str | None:
    meta = record.get("meta") if record.has("meta") else None
    origin = meta.get("path", "") if isinstance(meta, dict) else ""
    place = (origin or record.where).replace("-", "_")
    return next((subset for subset in SUBSETS if subset in place), None)


def _from_pro(record: SourceRow) -> dict[str, Any]:
    prefixes = record.items("prefix", list)
    if not prefixes or not prefixes[0] or not all(isinstance(turn, str) for turn in prefixes[0]):
        raise record.error("'prefix' must hold a list of turns for each answer")
    values: dict[str, Any] = {"prefix": prefixes, "suffix": record.items("suffix", str)}
    optional = ("reward", "sft_index", "meta")
    return values | {name: record.get(name) for name in optional if record.has(name)}


def _from_transcripts(record: SourceRow) -> dict[str, Any] | Dropped:
    chosen, rejected = _turns(record, "chosen"), _turns(record, "rejected")
    assistant = _MARKERS["assistant"]
    if chosen[:-1] != rejected[:-1]:
        return Dropped("the two transcripts differ before their last turn")
    if not (chosen[-1].startswith(assistant) and rejected[-1].startswith(assistant)):
        return Dropped("a transcript does not end with the assistant")
    return {
        "prefix": [[*chosen[:-1], assistant]] * 2,
        "suffix": [turns[-1].removeprefix(assistant) for turns in (chosen, rejected)],
        "sft_index": 0,
    }


def _turns(record: SourceRow, column: str) -> list[str]:
    if not (turns := transcript_turns(record.text(column))):
        raise record.error(f"{column!r} has no 'Human:' or 'Assistant:' turns")
    return [_MARKERS[turn["role"]] + turn["content"] for turn in turns]
