"""The real ratings of those held-out answers that a model wrote again, word for word."""

import math
from collections.abc import Sequence

import numpy as np

from upweight.data.rating_model import RatingModel
from upweight.evaluation.intervals import ENOUGH_PROMPTS, Z
from upweight.evaluation.records import Output
from upweight.evaluation.summary import Replay


def replay_of(
    model: RatingModel, said: Sequence[tuple[str, str]], answers: Sequence[Output]
) -> Replay | None:
    """`said` has the prompt's key and the text of each of the model's rated answers.

    Only their lengths are read, so this works where no words can predict a rating.
    """
    written = {(one.key, one.completion.strip()) for one in answers if not one.seen}
    # One rating a prompt, since those of the same prompt are not independent.
    again = list({one[0]: place for place, one in enumerate(said) if one in written}.values())
    if len(again) < ENOUGH_PROMPTS:
        return None
    groups = np.unique(model.by_length(), return_inverse=True)[1]
    sizes = np.bincount(groups)
    by_length = (np.bincount(groups, model.ratings) / sizes)[groups]
    variances = (np.bincount(groups, (model.ratings - by_length) ** 2) / sizes)[groups]
    rating, margin = model.ratings[again].mean(), Z * math.sqrt(variances[again].sum()) / len(again)
    return Replay(
        prompts=len(again),
        rating=rating,
        low=rating - margin,
        high=rating + margin,
        by_length=by_length[again].mean(),
    )
