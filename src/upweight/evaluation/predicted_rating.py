"""The rating that a model's answers are expected to get, from a model of the logged ratings."""

from collections.abc import Sequence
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
from upweight.evaluation.intervals import ENOUGH_PROMPTS, Z
from upweight.evaluation.records import Output
from upweight.evaluation.summary import PredictedRating

_BAND_SIZE, _MOST_BANDS = 20, 20
_UNLIKE_SHARE = 0.25
_LIKENESS = 0.7
"""An answer must be this near a rated one, as a share of how near nine in ten rated ones are."""


class Prediction(NamedTuple):
    """A predicted rating, or why there is none. Neither, for data without ratings."""

    rating: PredictedRating | None = None
    reason: str | None = None

    @property
    def metrics(self) -> dict[str, float]:
        return {"predicted_rating": self.rating.after} if self.rating else {}


def predict_ratings(logs: Sequence[Example], *sides: Sequence[Output]) -> list[Prediction]:
    """A prediction for each side, which is one model's answers."""
    places = rated_places(logs)[:MOST_RATINGS]
    ratings = [logs[e].completions[c].reward or 0.0 for e, c in places]
    if len(set(ratings)) < 2 or not any(sides):
        return [Prediction()] * len(sides)
    if len(places) < FEWEST_RATINGS:
        return [_none("there are too few ratings")] * len(sides)
    model = RatingModel(exchanges_at(logs, places), ratings)
    if not model.predicts(beyond_length=True):
        reason = "the answers' words do not predict their ratings better than length or chance"
        return [_none(reason)] * len(sides)
    return [_predict(model, answers) for answers in sides]


def _predict(model: RatingModel, answers: Sequence[Output]) -> Prediction:
    keys, prompts = np.unique([one.key for one in answers], return_inverse=True)
    if len(keys) < ENOUGH_PROMPTS:
        return _none("too few prompts were answered")
    exchanges = [Exchange.of(one.prompt, one.completion) for one in answers]
    new = model.wordings.compare(exchanges)
    # Scores ignore unknown words, which is where an invented fact would be.
    is_novel = model.wordings.novelty(exchanges) > np.quantile(model.wordings.own_novelty(), 0.9)
    if (unlike := is_novel | _is_far(model, new)).mean() > _UNLIKE_SHARE:
        return _none(f"{unlike.mean():.0%} of them are unlike any that was rated")
    return Prediction(_estimate(model, model.scores(new), unlike, prompts))


def _none(reason: str) -> Prediction:
    return Prediction(reason=f"No rating is predicted for the new answers: {reason}.")


def _is_far(model: RatingModel, new: Similarities) -> np.ndarray:
    """Prompts count too, or a good answer to another question would pass."""
    among, ids = model.wordings.among, model.prompt_ids
    nearest = (among.answers * among.prompts * (ids[:, None] != ids)).max(axis=1)
    return (new.answers * new.prompts).max(axis=1) <= _LIKENESS * np.quantile(nearest, 0.1)


def _estimate(
    model: RatingModel, scores: np.ndarray, unlike: np.ndarray, prompts: np.ndarray
) -> PredictedRating:
    """An answer gets the mean real rating of the band of rated answers that scored like it.

    So no answer can please the model into more than the best band got. One that is unlike the
    rated ones counts in the lowest band.
    """
    from scipy.optimize import isotonic_regression

    count = min(max(len(model.ratings) // _BAND_SIZE, 2), _MOST_BANDS)
    bands = np.array_split(np.argsort(model.out_of_fold, kind="stable"), count)
    starts = [model.out_of_fold[band[0]] for band in bands[1:]]
    band_of = np.where(unlike, 0, np.searchsorted(starts, scores, side="right"))
    # Among equal answers, leaving a good rating out lowers the score. So bands are made to rise.
    means = isotonic_regression([model.ratings[band].mean() for band in bands]).x
    by_prompt = np.bincount(prompts, means[band_of]) / np.bincount(prompts)
    shares = np.bincount(band_of, minlength=count) / len(band_of)
    # The ratings' whole variance stands for each band's, which may be 0 by luck.
    variance = model.ratings.var() * (shares**2 / [len(band) for band in bands]).sum()
    margin = Z * np.sqrt(variance + by_prompt.var(ddof=1) / len(by_prompt))
    after, ends = by_prompt.mean(), (model.ratings.min(), model.ratings.max())
    low, high = np.clip([after - margin, after + margin], *ends)
    return PredictedRating(logged=model.ratings.mean(), after=after, low=low, high=high)
