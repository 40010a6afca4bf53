"""The scale that logged rewards are put on, and whether the reward at hand shares it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from upweight.data.records import Example
from upweight.data.scale import RewardScale
from upweight.errors import UserError
from upweight.methods.base import Job
from upweight.methods.logs import all_rewards, is_scored_here
from upweight.run import Run
from upweight.runtime.processes import on_first

_RESCORED = 32
_DISAGREE = "--reward gives other scores than the logs hold"
_PROBABILITIES = RewardScale("none", 0.0, 1.0)

Row = TypeVar("Row")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scaling:
    logged: RewardScale
    live: RewardScale | None
    """The same mapping for the reward at hand, if it is needed and is what scored the logs."""


def fit_scaling(train: Sequence[Example], job: Job) -> Scaling:
    settings, rewards = job.settings, all_rewards(train)
    from_file = not is_scored_here(job)
    logits = job.splits.reward_kind == "logits" and from_file
    scale = RewardScale.fit(rewards, settings.reward_scale, logits, settings.max_value)
    if not (settings.rounds or settings.may_generate_values):
        return Scaling(scale, None)
    # Logs of logits meet a reward of probabilities only after their sigmoid.
    squashed = scale.kind == "sigmoid" and job.rewards.bounds == (0.0, 1.0)
    was_checked = settings.rounds and on_first(lambda: Run.at(settings.out).begun)
    if from_file and not was_checked and not _reproduced(train, scale if squashed else None, job):
        if settings.rounds:
            raise UserError(
                f"{_DISAGREE}, so --rounds would mix two scales. "
                "Score the logs again with `upweight score`, or leave --rounds out."
            )
        if settings.value_source == "auto":
            log.info("%s, so it only judges the run.", _DISAGREE)
            return Scaling(scale, None)
        log.warning("%s, so advantages mix two scales. Try --value-source logs.", _DISAGREE)
    return Scaling(scale, _PROBABILITIES) if squashed else _shared(rewards, job, logits)


def widened(scaling: Scaling | None, sampled: Sequence[float], job: Job) -> Scaling:
    """Fitted again, so that a new answer that beats all the logs is not clamped to their best."""
    if scaling is None:
        return _shared(sampled, job, logits=False)
    if scaling.logged.kind == "sigmoid":
        return scaling
    return _shared([scaling.logged.low, scaling.logged.high, *sampled], job, logits=False)


def _shared(rewards: Sequence[float], job: Job, logits: bool) -> Scaling:
    settings, bounds, max_value = job.settings, job.rewards.bounds, job.settings.max_value
    if max_value is None and bounds and bounds[0] >= 0 and max(rewards) <= bounds[1]:
        max_value = bounds[1]
    scale = RewardScale.fit(rewards, settings.reward_scale, logits, max_value)
    return Scaling(scale, scale)


def _reproduced(train: Sequence[Example], scale: RewardScale | None, job: Job) -> bool:
    """Whether the reward at hand gives a few logged answers the scores that they have."""
    logged = [
        (example, place, one.reward)
        for example in train
        for place, one in enumerate(example.completions)
        if one.reward is not None
    ]
    some = _spread(sorted(logged, key=lambda row: row[2]))
    stored = [scale(reward) if scale else reward for _, _, reward in some]
    scores = job.rewards.score([example.answers[place] for example, place, _ in some])
    pairs = zip(stored, scores, strict=True)
    gaps = [old - new.total for old, new in pairs if new.total is not None]
    span = max(stored) - min(stored)
    if job.settings.rounds:  # They need only the same scale, which a judge that wavers still has.
        job.rewards.require_healthy()
        return bool(gaps) and abs(fmean(gaps)) <= 0.2 * span + 1e-3
    return bool(gaps) and fmean(map(abs, gaps)) <= 0.03 * span + 1e-3


def _spread(rows: Sequence[Row]) -> list[Row]:
    """A few rows, evenly spaced from the first to the last."""
    places = {turn * (len(rows) - 1) // (_RESCORED - 1) for turn in range(_RESCORED)}
    return [rows[place] for place in sorted(places)]
