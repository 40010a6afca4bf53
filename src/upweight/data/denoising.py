"""How far ratings can be trusted, and which were probably given by mistake."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from upweight.data.rating_model import (
    FEWEST_RATINGS,
    NEAR_COSINE,
    RATING_LEVELS,
    SURE,
    RatingModel,
    Wordings,
    exchanges_at,
    in_parts,
    rated_places,
)
from upweight.data.records import Example

_TRUSTED = 0.8
"""The least probability of being good. Imitating a bad answer costs more than skipping a good."""
_USUAL_NOISE, _MOST_NOISE = 0.2, 0.25
_NEAR_SHARE = 0.25
_CLEAR_CORRELATION = 0.3
_SAME_QUESTION = 0.5
"""The least cosine of two prompts whose answers can stand in for each other."""


def has_near_misses(examples: Sequence[Example]) -> bool:
    """Whether many of the bad answers are worded almost as a good one is."""
    places = next(in_parts(rated_places(examples)), [])
    good = np.array([examples[e].completions[c].is_good for e, c in places])
    if len(places) < FEWEST_RATINGS or not 0.1 <= good.mean() < 1:
        return False
    return _are_near(Wordings(exchanges_at(examples, places)), good)


def are_clear(examples: Sequence[Example]) -> bool:
    """Whether ratings follow their answers' words or length closely, and with few near misses."""
    places = next(in_parts(rated_places(examples)), [])
    answers = [examples[e].completions[c] for e, c in places]
    good, levels = np.array([one.is_good for one in answers]), {one.reward for one in answers}
    if len(places) < FEWEST_RATINGS or len(levels) > RATING_LEVELS or len(set(good)) < 2:
        return False
    model = RatingModel(exchanges_at(examples, places), good.tolist())
    lengths = np.log1p([len(one.text) for one in answers])
    closest = max(_correlation(model.out_of_fold, good), abs(_correlation(lengths, good)))
    is_close = closest >= max(_CLEAR_CORRELATION, SURE / math.sqrt(len(good)))
    return is_close and not _are_near(model.wordings, good)


def denoised(examples: Sequence[Example]) -> list[Example]:
    """With `is_doubted` set. No rating is turned into its opposite."""
    found = list(examples)
    for part in in_parts(rated_places(examples)):
        good = np.array([examples[e].completions[c].is_good for e, c in part])
        if len(part) < FEWEST_RATINGS or good.all() or not good.any():
            continue
        model = RatingModel(exchanges_at(examples, part), good.tolist())
        # In free text, words say too little of a rating to overrule it.
        if not (_are_near(model.wordings, good) and model.predicts()):
            continue
        for e, c in compress(part, _in_doubt(model)):
            answers = list(found[e].completions)
            answers[c] = replace(answers[c], is_doubted=not answers[c].is_correction)
            found[e] = replace(found[e], completions=answers)
    return found


def _correlation(values: np.ndarray, good: np.ndarray) -> float:
    return float(np.corrcoef(values, good)[0, 1]) if np.ptp(values) else 0.0


def _are_near(wordings: Wordings, good: np.ndarray) -> bool:
    cosines = wordings.among.answers[np.ix_(~good, good)]
    return bool(np.mean(cosines.max(axis=1) >= NEAR_COSINE) >= _NEAR_SHARE)


def _in_doubt(model: RatingModel) -> np.ndarray:
    """Bayes' rule joins each rating with what the others predict for its answer.

    A share of all ratings is taken to be flipped at random. That share shows among the answers
    whose scores leave the least doubt.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    liked, scores = model.ratings > 0, model.out_of_fold / model.out_of_fold.std()
    lowest, *_, highest = np.array_split(liked[np.argsort(scores, kind="stable")], 4)
    noise = max(min(lowest.mean(), 1 - highest.mean(), _MOST_NOISE), 1e-6)

    def joint(line: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probability of each rating with a good answer, and with a bad one."""
        good = expit(line[0] * scores + line[1])
        if_good = np.where(liked, 1 - noise, noise)
        return good * if_good, (1 - good) * (1 - if_good)

    def nll(line: np.ndarray) -> float:
        return -np.log(np.add(*joint(line))).sum()

    good, bad = joint(minimize(nll, [1.0, 0.0], bounds=[(0, 8), (-8, 8)]).x)
    is_good = good / (good + bad)
    may_go = _rarely_liked(model, among=_is_outdone(model))
    return np.where(liked, (is_good < _TRUSTED) & may_go, is_good > 0.5)


def _rarely_liked(model: RatingModel, among: np.ndarray) -> np.ndarray:
    """The lowest scored, as far up as mistakes could explain all their likes.

    With more likes than that, the model has missed what makes some of them good.
    """
    order = np.flatnonzero(among)[np.argsort(model.out_of_fold[among], kind="stable")]
    shares = np.cumsum(model.ratings[order] > 0) / np.arange(1, len(order) + 1)
    count = np.flatnonzero(shares <= _USUAL_NOISE).max(initial=-1) + 1
    return np.isin(np.arange(len(among)), order[:count])


def _is_outdone(model: RatingModel) -> np.ndarray:
    """Whether a like prompt has another liked answer that scores higher.

    Only then may a liked answer go. With no answer left to imitate, a model would invent one.
    """
    among = model.wordings.among
    scores = model.scores(among)
    rivals = (among.prompts >= _SAME_QUESTION) & ~np.isclose(among.answers, 1) & (model.ratings > 0)
    return (rivals & (scores > scores[:, None])).sum(axis=1) > 0
