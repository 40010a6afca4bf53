"""How often a model favours the better rated of two answers, apart from their lengths.

Answers to one prompt are compared with each other. Where a prompt has no two that differ, its
answer is compared with other prompts' answers of about the same length.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from upweight.data.records import Completion, Example, Place
from upweight.data.splits import has_ratings, prompt_id
from upweight.evaluation.intervals import ENOUGH_PROMPTS, Interval, wilson

AGREEMENT = "agreement"
CHANCE = 0.5
NEIGHBOURS = 8
"""How many answers to different prompts are compared among themselves."""
ANSWERS_PER_PROMPT = 64
TIE_MARGIN = 1e-3
"""Batching moves an answer's log-prob by less than this."""
FEWEST_SINGLES = 100
"""With fewer, comparing answers to different prompts misses even a large gain."""
_CERTAIN = 1e-3
"""A pair is left out if length predicts its order with an error rate below this."""


class RatedPairs:
    """The pairs of answers whose ratings differ. `lengths` are by example and completion."""

    def __init__(self, examples: Sequence[Example], lengths: Sequence[Sequence[int]]) -> None:
        self._examples = examples
        self._by_prompt, self._single = _pairs_and_singles(examples)
        blocks = _blocks(self._single, [lengths[e][c] for e, c in self._single])
        # A prompt weighs 1, and so do two single answers of opposite ratings.
        sets = [(pairs, 1 / len(pairs)) for pairs in self._by_prompt]
        sets += [([*_ordered(examples, block)], 2 / len(block)) for block in blocks]
        pairs = [pair for own, _ in sets for pair in own]
        self.answers: list[Place] = sorted({place for pair in pairs for place in pair})
        """Those that are in a pair."""
        index = {place: number for number, place in enumerate(self.answers)}
        self._better = np.array([index[better] for better, _ in pairs], dtype=int)
        self._worse = np.array([index[worse] for _, worse in pairs], dtype=int)
        self._set = np.repeat(np.arange(len(sets)), [len(own) for own, _ in sets]).astype(int)
        plain = np.array([weight for _, weight in sets])[self._set]
        sizes = np.log1p([lengths[e][c] for e, c in self.answers])
        sizes = (sizes - sizes.mean()) / (sizes.std() or 1) if pairs else sizes
        # Raters may like the longer answer, by how much longer it is, or a middling length.
        features = [np.sign(self._gaps(sizes)), self._gaps(sizes), self._gaps(sizes**2)]
        self._weights = plain * _overlap_weights(np.stack(features, axis=1), plain)

    def agreement(self, scores: Mapping[Place, float]) -> Interval:
        """The share of pairs in which the better answer has the higher score. A tie counts half.

        Scores that only rise or only fall with length get `CHANCE`.
        """
        gaps = self._gaps(np.array([scores.get(place, math.nan) for place in self.answers]))
        wins = (gaps > TIE_MARGIN).astype(float) - (gaps < -TIE_MARGIN)
        return self._interval(wins, self._weights)

    def checkpoint_scores(self, scores: Mapping[Place, float]) -> tuple[float, float]:
        """A checkpoint's score, and what a later one must score to take its place.

        It beats the starting model, whose score is `CHANCE`, unless it is clearly below that. A
        later one wins unless it is clearly worse, since agreement reaches 100% long before the
        model's own answers change.
        """
        found = self.agreement(scores)
        if found.high < CHANCE:
            return -math.inf, -math.inf
        return max(found.mean, math.nextafter(CHANCE, 1)), found.low

    def ignoring_length(self) -> "RatedPairs":
        return RatedPairs(self._examples, [[1] * len(one.completions) for one in self._examples])

    def longer_wins(self) -> float:
        """The agreement of always picking the longer text, without any correction."""

        def share(pairs: Sequence[tuple[Place, Place]]) -> float:
            sizes = [[len(self._examples[e].completions[c].text) for e, c in p] for p in pairs]
            return fmean(CHANCE if a == b else a > b for a, b in sizes)

        shares, weights = [*map(share, self._by_prompt)], [1.0] * len(self._by_prompt)
        if across := [*_ordered(self._examples, self._single[:512])]:
            shares.append(share(across))
            weights.append(len(self._single) / 2)
        return fmean(shares, weights)

    def _gaps(self, values: np.ndarray) -> np.ndarray:
        return values[self._better] - values[self._worse]

    def _interval(self, wins: np.ndarray, weights: np.ndarray) -> Interval:
        """Wilson's interval, for the effective number of independent pairs."""
        if not (total := weights.sum()):
            return Interval(CHANCE, 0.0, 1.0)
        within = self._set < len(self._by_prompt)
        # A prompt's pairs may all be right or wrong for one reason, so they vary as one.
        by_prompt = np.bincount(self._set, weights * wins * within)
        variance = max(self._shuffled_variance(weights * within), float(by_prompt @ by_prompt))
        variance += self._shuffled_variance(weights * ~within)
        share = min(max(round(float(CHANCE + weights @ wins / total / 2), 6), 0.0), 1.0)
        found = wilson(share, float(total**2 / variance))
        counted = np.concatenate([self._better[weights > 0], self._worse[weights > 0]])
        if len({self.answers[number][0] for number in counted}) >= ENOUGH_PROMPTS:
            return found
        return Interval(share, min(found.low, CHANCE), max(found.high, CHANCE))

    def _shuffled_variance(self, weights: np.ndarray) -> float:
        """The variance of the weighted wins if scores are in random order, as for Kendall's tau."""
        count = len(self.answers)
        net = np.bincount(self._better, weights, count) - np.bincount(self._worse, weights, count)
        return float(net @ net + weights @ weights) / 3


def can_show_agreement(examples: Sequence[Example], share: float = 1.0) -> bool:
    """Whether that `share` of them, if held out, has the power to tell learning from chance."""
    rated = (any(c.reward is not None for c in one.completions) for one in examples)
    if sum(rated) * share >= FEWEST_SINGLES:
        return has_ratings(examples)
    by_prompt, single = _pairs_and_singles(examples)
    return 0 < len(by_prompt) >= len(single)


def _pairs_and_singles(
    examples: Sequence[Example],
) -> tuple[list[list[tuple[Place, Place]]], list[Place]]:
    """The pairs of each prompt that has some, and one scored answer of each other prompt."""
    prompts: dict[bytes, list[Place]] = defaultdict(list)
    for number, example in enumerate(examples):
        prompts[prompt_id(example)] += [(number, c) for c in range(len(example.completions))]
    by_prompt, single = [], []
    for _, places in sorted(prompts.items()):  # By hash, since a file may be sorted by rating.
        if pairs := [*_ordered(examples, places[:ANSWERS_PER_PROMPT])]:
            by_prompt.append(pairs)
        else:
            single += [(e, c) for e, c in places if _is_scored(examples[e].completions[c])][:1]
    return by_prompt, single


def _is_scored(answer: Completion) -> bool:
    return answer.ranking is None and answer.reward is not None


def _ordered(examples: Sequence[Example], places: Sequence[Place]) -> Iterator[tuple[Place, Place]]:
    """The pairs whose ratings differ, with the better answer first."""
    for first, second in combinations(places, 2):
        a, b = (examples[e].completions[c] for e, c in (first, second))
        if a.ranking is not None and (first[0], a.ranking) == (second[0], b.ranking):
            if a.reward is None or (a.reward, a.rejected) != (b.reward, b.rejected):
                yield first, second
        elif _is_scored(a) and _is_scored(b) and a.reward != b.reward:
            yield (first, second) if (a.reward or 0) > (b.reward or 0) else (second, first)


def _blocks(places: Sequence[Place], lengths: Sequence[int]) -> list[list[Place]]:
    """Runs of about `NEIGHBOURS` answers, in order of length."""
    if not places:
        return []
    count = max(round(len(places) / NEIGHBOURS), 1)
    runs = np.array_split(np.argsort(lengths, kind="stable"), count)
    return [[places[number] for number in run] for run in runs]


def _overlap_weights(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each pair, twice the chance that length alone would have put it the other way round.

    That chance is from a Bradley-Terry model. So weighted, no feature predicts the better answer.
    """
    if not features.any():  # All lengths are equal, or there are no pairs.
        return np.ones(len(features))
    from sklearn.linear_model import LogisticRegression

    # Every pair is a win for its first answer, so the mirrored pairs supply the other class.
    model = LogisticRegression(C=1e9, fit_intercept=False, solver="newton-cg", tol=1e-8)
    wins = np.repeat([1, 0], len(features))
    model.fit(np.concatenate([features, -features]), wins, np.tile(weights, 2))
    upset = model.predict_proba(features)[:, 0]
    return np.where(upset > _CERTAIN, 2 * upset, 0.0)
