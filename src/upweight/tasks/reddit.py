"""Upvoted and downvoted Reddit comments, each with the comment that it answers."""

import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from upweight.tasks.source import SourceRow, TaskSource
from upweight.tasks.task import Converted, Dropped, PreparedRow, exchange

SAMPLE_SIZE = 102_000
HELD_OUT_ROWS = 1000
MAX_WORDS = 100
MAX_TOKENS = 300
_URL = re.compile(r"(?:https?://|\bwww\.)[^\s<>()\[\]]*[^\s<>()\[\].,;:!?\"']", re.IGNORECASE)

Polarity = Literal["upvoted", "downvoted"]


def convert(source: TaskSource, train_on: Polarity) -> Converted:
    """Both polarities are held out, alike for either `train_on`, so that their models compare."""
    rng = random.Random(source.seed)
    samples: dict[Polarity, list[SourceRow]] = {"upvoted": [], "downvoted": []}
    yield from _sample(source.records(), samples, rng)
    for polarity, records in samples.items():
        rng.shuffle(records)
        cleaned = [_clean(record, source) for record in records]
        yield from (item for item in cleaned if isinstance(item, Dropped))
        rows = [item for item in cleaned if isinstance(item, PreparedRow)]
        held_out = min(HELD_OUT_ROWS, max(len(rows) // 10, 1))
        unwanted = None if polarity == train_on else f"the comment was {polarity}"
        for place, row in enumerate(rows):
            if place < 2 * held_out:
                yield replace(row, split="val" if place < held_out else "test")
            else:
                yield replace(row, split="train", not_for_training=unwanted)


def _sample(
    records: Iterable[SourceRow], samples: dict[Polarity, list[SourceRow]], rng: random.Random
) -> Iterator[Dropped]:
    """Fill `samples` by reservoir sampling, since the files hold millions of rows."""
    seen = dict.fromkeys(samples, 0)
    for record in records:
        polarity: Polarity = "upvoted" if _votes(record) > 0 else "downvoted"
        seen[polarity] += 1
        if seen[polarity] <= SAMPLE_SIZE:
            samples[polarity].append(record)
            continue
        if (place := rng.randrange(seen[polarity])) < SAMPLE_SIZE:
            samples[polarity][place] = record
        yield Dropped(f"outside the sample of {SAMPLE_SIZE:,} per polarity")


def _clean(record: SourceRow, source: TaskSource) -> PreparedRow | Dropped:
    sides = [record.text(column).split() for column in ("parent_text", "text")]
    if max(map(len, sides)) > MAX_WORDS:
        return Dropped(f"a comment has over {MAX_WORDS} words")
    parent, reply = (_URL.sub("<URL>", " ".join(words)) for words in sides)
    if source.exceeds([parent, reply], MAX_TOKENS):
        return Dropped(f"the pair has over {MAX_TOKENS} tokens")
    prompt = [{"role": "user", "content": parent}] if parent else []
    return exchange(prompt, reply, None, votes=_votes(record))


def _votes(record: SourceRow) -> int:
    votes = record.number("score")
    if not votes.is_integer():
        raise record.error(f"'score' counts votes, so write {votes} as a plain whole number")
    return int(votes)
