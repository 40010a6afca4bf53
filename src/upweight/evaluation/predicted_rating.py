"""The rating that a model's answers are expected to get, from a model of the logged ratings."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np

from upweight.data.rating_model import (
    FEWEST_RATINGS,
    MOST_RATINGS,
    Exchange,
    RatingModel,
    Similarities,
    exchanges_at,
    rated_places,
)
from upweight.data.records import Example
from upweight.evaluation.intervals import ENOUGH_PROMPTS, Interval, Z, paired_changes
from upweight.evaluation.records import Output
from upweight.evaluation.replay import replay_of
from upweight.evaluation.summary import PredictedRating, Replay

_BAND_SIZE, _MOST_BANDS = 20, 20
_UNLIKE_SHARE = 0.25
_LIKENESS = 0.7
"""An answer must be this near a rated one, as a share of how near nine in ten rated ones are."""


class Prediction(NamedTuple):
    """A predicted rating, or why there is none. Neither, for data without ratings."""

    rating: PredictedRating | None = None
    reason: str | None = None
    replay: Replay | None = None

    @property
    def metrics(self) -> dict[str, float]:
        return {"predicted_rating": self.rating.after} if self.rating else {}


class _Expected(NamedTuple):
    """What one model's answers are expected to get."""

    by_prompt: dict[str, float]
    shares: np.ndarray
    """Of its answers, those whose rating is taken from each band."""


def predict_ratings(
    logs: Sequence[Example], before: Sequence[Output], after: Sequence[Output]
) -> tuple[Prediction, Prediction]:
    places = rated_places(logs)[:MOST_RATINGS]
    rated = [logs[e].completions[c] for e, c in places]
    ratings = [one.reward or 0.0 for one in rated]
    if len(set(ratings)) < 2 or not after:
        return Prediction(), Prediction()
    if len(places) < FEWEST_RATINGS:
        return Prediction(), _none("there are too few ratings")
    model = RatingModel(exchanges_at(logs, places), ratings)
    if not model.predicts(beyond_length=True):
        reason = "the answers' words do not predict their ratings better than length or chance"
        said = [(logs[e].key, one.text.strip()) for (e, _), one in zip(places, rated, strict=True)]
        return Prediction(), _none(reason)._replace(replay=replay_of(model, said, after))
    given = [one.logged_reward for one in rated if one.logged_reward is not None]
    logged = fmean(given or [one.reward or 0.0 for one in rated if not one.is_correction])
    bands = _Bands(model, _own_ratings(logs))
    # A model may know by heart the answers to the prompts that it was trained on.
    unseen = {one.key for one in after if not one.seen}
    asked = unseen if len(unseen) >= ENOUGH_PROMPTS else {one.key for one in after}
    old, new = (bands.expected([o for o in side if o.key in asked]) for side in (before, after))
    earlier = Prediction() if isinstance(old, str) else Prediction(bands.rating(old, logged))
    if isinstance(new, str):
        return earlier, _none(new)
    return earlier, Prediction(bands.rating(new, logged, None if isinstance(old, str) else old))


def _none(reason: str) -> Prediction:
    return Prediction(reason=f"No rating is predicted for the new answers: {reason}.")


def _own_ratings(logs: Sequence[Example]) -> dict[tuple[str, str], float]:
    """The mean rating of each logged answer, by its prompt's key and its text."""
    found = defaultdict(list)
    for e, c in rated_places(logs):
        answer = logs[e].completions[c]
        found[logs[e].key, answer.text.strip()].append(answer.reward or 0.0)
    return {said: fmean(ratings) for said, ratings in found.items()}


class _Bands:
    """An answer gets the mean real rating of the band of rated answers that scored like it.

    So no answer can please the model into more than the best band got. One that is unlike the
    rated ones counts in the lowest band. One that was itself rated, for a prompt that is new to the
    model, gets that rating.
    """

    def __init__(self, model: RatingModel, own: Mapping[tuple[str, str], float]) -> None:
        from scipy.optimize import isotonic_regression

        self._model, self._own = model, own
        count = min(max(len(model.ratings) // _BAND_SIZE, 2), _MOST_BANDS)
        bands = np.array_split(np.argsort(model.out_of_fold, kind="stable"), count)
        self._starts = [model.out_of_fold[band[0]] for band in bands[1:]]
        self._sizes = np.array([len(band) for band in bands])
        # Among equal answers, leaving a good rating out lowers the score. So bands must rise.
        self._means = isotonic_regression([model.ratings[band].mean() for band in bands]).x

    def expected(self, answers: Sequence[Output]) -> _Expected | str:
        """Or the reason why nothing can be."""
        keys, prompts = np.unique([one.key for one in answers], return_inverse=True)
        if len(keys) < ENOUGH_PROMPTS:
            return "too few prompts were answered"
        model, wordings = self._model, self._model.wordings
        exchanges = [Exchange.of(one.prompt, one.completion) for one in answers]
        new = wordings.compare(exchanges)
        said = (None if one.seen else (one.key, one.completion.strip()) for one in answers)
        own = np.array([self._own.get(one, np.nan) if one else np.nan for one in said])
        # Scores ignore unknown words, which is where an invented fact would be.
        is_novel = wordings.novelty(exchanges) > np.quantile(wordings.own_novelty(), 0.9)
        unlike = (is_novel | self._is_far(new)) & np.isnan(own)
        if unlike.mean() > _UNLIKE_SHARE:
            return f"{unlike.mean():.0%} of them are unlike any that was rated"
        bands = np.where(unlike, 0, np.searchsorted(self._starts, model.scores(new), side="right"))
        ratings = np.where(np.isnan(own), self._means[bands], own)
        by_prompt = np.bincount(prompts, ratings) / np.bincount(prompts)
        shares = np.bincount(bands, np.isnan(own), len(self._means)) / len(bands)
        return _Expected(dict(zip(keys, by_prompt, strict=True)), shares)

    def rating(
        self, new: _Expected, logged: float, old: _Expected | None = None
    ) -> PredictedRating:
        ratings = self._model.ratings
        found = self._interval([*new.by_prompt.values()], new.shares)
        found, change = found.within(ratings.min(), ratings.max()), None
        if old:
            changes = paired_changes(old.by_prompt, new.by_prompt)
            change = self._interval(changes, new.shares - old.shares)
        ends = {"low": found.low, "high": found.high}
        return PredictedRating(logged=logged, after=found.mean, change=change, **ends)

    def _interval(self, by_prompt: Sequence[float], shares: np.ndarray) -> Interval:
        # The ratings' whole variance stands for each band's, which may be 0 by luck.
        of_bands = self._model.ratings.var() * (shares**2 / self._sizes).sum()
        mean, margin = (
            fmean(by_prompt),
            Z * math.sqrt(of_bands + variance(by_prompt) / len(by_prompt)),
        )
        return Interval(mean, mean - margin, mean + margin)

    def _is_far(self, new: Similarities) -> np.ndarray:
        """Prompts count too, or a good answer to another question would pass."""
        among, ids = self._model.wordings.among, self._model.prompt_ids
        nearest = (among.answers * among.prompts * (ids[:, None] != ids)).max(axis=1)
        return (new.answers * new.prompts).max(axis=1) <= _LIKENESS * np.quantile(nearest, 0.1)
