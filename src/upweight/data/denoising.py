"""Finding good ratings that were probably given by mistake, since like answers were rated badly."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from upweight.data.rating_model import (
    FEWEST_RATINGS,
    MOST_RATINGS,
    RatingModel,
    Wordings,
    exchanges_at,
    rated_places,
)
from upweight.data.records import Example

_TRUSTED = 0.8
"""The least probability of being good. Imitating a bad answer costs more than skipping a good."""
_MOST_NOISE = 0.25
_NEAR_COSINE, _NEAR_SHARE = 0.6, 0.25


def has_near_misses(examples: Sequence[Example]) -> bool:
    """Whether many of the bad answers are worded almost as a good one is."""
    places = rated_places(examples)[:MOST_RATINGS]
    good = np.array([examples[e].completions[c].is_good for e, c in places])
    if len(places) < FEWEST_RATINGS or not 0.1 <= good.mean() < 1:
        return False
    cosines = Wordings(exchanges_at(examples, places)).among.answers[np.ix_(~good, good)]
    return bool(np.mean(cosines.max(axis=1) >= _NEAR_COSINE) >= _NEAR_SHARE)


def denoised(examples: Sequence[Example]) -> list[Example]:
    """With each doubtful good answer marked as poor. A badly rated answer never becomes good."""
    places, found = rated_places(examples), list(examples)
    if len(places) < FEWEST_RATINGS:
        return found
    parts = math.ceil(len(places) / MOST_RATINGS)
    for part in (places[first::parts] for first in range(parts)):
        good = [examples[e].completions[c].is_good for e, c in part]
        trust = _trust(RatingModel(exchanges_at(examples, part), good))
        for (e, c), is_good, is_trusted in zip(part, good, trust >= _TRUSTED, strict=True):
            if is_good and not is_trusted:
                answers = list(found[e].completions)
                answers[c] = replace(answers[c], poor=True)
                found[e] = replace(found[e], completions=answers)
    return found


def _trust(model: RatingModel) -> np.ndarray:
    """For each answer, the probability that it is good if it was rated so, by Bayes' rule.

    A share of all ratings is taken to be flipped at random. That share shows among the answers
    whose scores leave the least doubt.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    liked = model.ratings
    if not model.predicts():
        return np.ones(len(liked))
    scores = model.out_of_fold / model.out_of_fold.std()
    lowest, *_, highest = np.array_split(liked[np.argsort(scores, kind="stable")], 4)
    noise = max(min(lowest.mean(), 1 - highest.mean(), _MOST_NOISE), 1e-6)

    def good_and_liked(line: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        good = expit(line[0] * scores + line[1])
        return good, noise + (1 - 2 * noise) * good

    def nll(line: np.ndarray) -> float:
        chance = good_and_liked(line)[1]
        return -np.log(np.where(liked, chance, 1 - chance)).sum()

    good, chance = good_and_liked(minimize(nll, [1.0, 0.0], bounds=[(0, 8), (-8, 8)]).x)
    trust = good * (1 - noise) / chance
    return trust + max(_TRUSTED - np.median(trust[liked > 0]), 0)  # At least half are kept.
