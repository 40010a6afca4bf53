"""Which rated answers are good enough to compare a model's answers with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import cast

from upweight.data.columns import plain
from upweight.data.reading.score_columns import has_scores
from upweight.data.records import Completion, Example
from upweight.data.scale import ordinary_range

_PUBLISHED = ("pro", "pro-scored", "a-lol")
"""These hold a data set's own references, whatever a reward model made of them."""


def mark_poor(examples: Sequence[Example], layout: str, columns: Mapping[str, str]) -> None:
    """Set `poor`, in place, on answers that are not rated above the middle of the scale."""
    if layout in _PUBLISHED or not has_scores(layout, columns):
        return
    answers = (one for example in examples for one in example.completions)
    if not (rewards := [one.reward for one in answers if one.reward is not None]):
        return
    if "rank" in columns and layout != "ranked":  # Only the first rank is good.
        bar = math.nextafter(max(rewards), -math.inf)
    else:
        bar = fmean(scale_ends(rewards, columns))
    for example in examples:
        for place, one in enumerate(example.completions):
            # A pair's order is a rating too.
            is_good = one.ranking is not None if one.reward is None else one.reward > bar
            if not (is_good or one.rejected):
                cast(list[Completion], example.completions)[place] = replace(one, poor=True)


def scale_ends(rewards: Sequence[float], columns: Mapping[str, str]) -> tuple[float, float]:
    """Those of the likely scale, not of the ratings seen, which may all be good or bad."""
    (low, high), are_stars = ordinary_range(rewards), "star" in plain(columns.get("reward", ""))
    if low >= 1 and (are_stars or (high > 1 and all(r == round(r) for r in set(rewards)))):
        return 1, max(high, 5)
    if low >= 0:
        return 0, max(high, 1)
    return (-1, 1) if low >= -1 and high <= 1 else (low, high)
