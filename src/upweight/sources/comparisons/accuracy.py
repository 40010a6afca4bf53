"""How well a model agrees with held-out comparisons."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from torch import Tensor

from upweight.data.records import Example
from upweight.evaluation.intervals import share_interval
from upweight.evaluation.measures import Measured
from upweight.sources.source import Selection


def accuracy(
    examples: Sequence[Example],
    rankings: Sequence[Selection],
    scored: Sequence[Selection],
    scores: Tensor,
    errors: Tensor,
) -> Measured:
    """How often `scores`, and how often mere length, put a pair in order. A tie counts half.

    `scores` has one entry for each answer in `scored`. Rankings of other answers are skipped.
    Two scores tie if rounding, which may move each by its entry in `errors`, could swap them.
    """
    answers = [(example, place) for example, places in scored for place in places]
    ranges = zip((scores - errors).tolist(), (scores + errors).tolist(), strict=True)
    score_of = dict(zip(answers, ranges, strict=True))
    right: dict[int, list[float]] = defaultdict(list)
    longer: dict[int, list[float]] = defaultdict(list)
    for example, places in rankings:
        if all((example, place) in score_of for place in places):
            right[example] += _wins([score_of[example, place] for place in places])
            lengths = (len(examples[example].completions[place].text) for place in places)
            longer[example] += _wins([(length, length) for length in lengths])
    by_prompt = {
        name: [fmean(wins) for wins in outcomes.values()]
        for name, outcomes in (("accuracy", right), ("longer_wins", longer))
        if outcomes
    }
    return Measured(
        {name: fmean(values) for name, values in by_prompt.items()},
        {name: share_interval(values) for name, values in by_prompt.items()},
    )


def _wins(ranges: Sequence[tuple[float, float]]) -> list[float]:
    pairs = combinations(ranges, 2)
    return [1.0 if a[0] > b[1] else 0.5 if a[1] >= b[0] else 0.0 for a, b in pairs]
