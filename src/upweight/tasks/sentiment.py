"""Film reviews, from IMDB or SST-2: continuations, and pairs of a positive and a negative one."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from upweight.tasks.source import SourceRow, Split, TaskSource
from upweight.tasks.task import Converted, Dropped, PreparedRow

_LABELS = {"0": False, "neg": False, "negative": False, "1": True, "pos": True, "positive": True}
_TOO_SHORT = Dropped("the review has fewer than two words")


class Review(NamedTuple):
    """A film review and its label."""

    words: list[str]
    positive: bool
    split: Split | None

    @property
    def opening(self) -> str:
        return " ".join(self.words[: len(self.words) // 2])

    @property
    def rest(self) -> str:
        return " " + " ".join(self.words[len(self.words) // 2 :])


def convert(source: TaskSource, positive_only: bool) -> Converted:
    """Train on positive reviews, left for a model to score, or on all, rewarded by their label."""
    for review in _reviews(source):
        if isinstance(review, Dropped):
            yield review
            continue
        values = {"prompt": review.opening, "completion": review.rest}
        if positive_only:
            unwanted = None if review.positive else "the review is negative"
            yield PreparedRow(values, review.split, not_for_training=unwanted)
        else:
            yield PreparedRow(values | {"reward": float(review.positive)}, review.split)


def convert_pairs(source: TaskSource) -> Converted:
    """Choose a whole positive review over a whole negative one.

    The prompt opens a third review, so that it fits neither better. No review is used twice.
    """
    by_split: dict[Split | None, list[Review]] = defaultdict(list)
    for review in _reviews(source):
        if isinstance(review, Dropped):
            yield review
        else:
            by_split[review.split].append(review)
    rng = random.Random(source.seed)
    for split, reviews in by_split.items():
        rng.shuffle(reviews)
        openers, others = reviews[: len(reviews) // 3], reviews[len(reviews) // 3 :]
        positives = [review for review in others if review.positive]
        negatives = [review for review in others if not review.positive]
        triples = list(zip(openers, positives, negatives, strict=False))
        for opener, *pair in triples:
            chosen, rejected = (" " + " ".join(review.words) for review in pair)
            yield PreparedRow(
                {"prompt": opener.opening, "chosen": chosen, "rejected": rejected}, split
            )
        yield from [Dropped("left without a partner")] * (len(reviews) - 3 * len(triples))


def _reviews(source: TaskSource) -> Iterator[Review | Dropped]:
    for record in _records(source):
        label = record.text("label", "sentiment").lower().removesuffix(".0")
        words = record.text("text", "sentence", "review").split()
        if label == "-1":  # The hub's mark for a hidden label.
            yield Dropped("the review has no label")
        elif label not in _LABELS:
            raise record.error(
                f"the label must be 0 (negative) or 1 (positive), not {label[:20]!r}"
            )
        else:
            yield Review(words, _LABELS[label], record.split) if len(words) > 1 else _TOO_SHORT


def _records(source: TaskSource) -> Iterator[SourceRow]:
    if files := source.files("stsa.binary.*", skip=("*phrases*",)):
        for line in (line for file in files for line in source.lines(file)):
            label, *words = line.text("line").split()
            yield replace(line, values={"label": label, "text": " ".join(words)})
    elif files := source.files("pos/*.txt", "neg/*.txt"):
        for file in files:
            yield source.record(file, {"label": file.parent.name, "text": source.text(file)})
    else:
        yield from source.records(also="stsa.binary.*, pos/*.txt, neg/*.txt")
