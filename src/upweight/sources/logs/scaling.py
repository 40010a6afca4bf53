"""The scale that logged rewards are put on, and whether --reward shares it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from upweight.data.records import Completion, Example
from upweight.data.scale import RewardScale, ordinary_range, wild_rewards
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.rewards.base import Score
from upweight.rewards.total import Rewards
from upweight.run import Run
from upweight.runtime.processes import on_first
from upweight.settings.sources import BaselineSettings
from upweight.sources.logs.answers import all_rewards, is_scored

_RESCORED = 32
_DISAGREE = "--reward gives other scores than the logs hold"
_PROBABILITIES = RewardScale("none", 0.0, 1.0)

log = logging.getLogger(__name__)


class Scaling(NamedTuple):
    """How a run's rewards are mapped to the objective's range."""

    logged: RewardScale
    live: RewardScale | None
    """The same mapping for --reward, if it is needed and is what scored the logs."""


@dataclass(frozen=True)
class Scaler:
    """Gives logs their rewards, and fits the scale."""

    settings: BaselineSettings
    splits: Splits
    rewards: Rewards
    for_baseline: bool
    """Whether the baseline may be fitted on new answers, scored by --reward."""
    out: str

    def with_rewards(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Scored by --reward, if the training answers came without rewards.

        The training answers decide this for every split, so that all share one scale.
        """
        if self._from_file:
            return examples
        given = self.rewards.score([one for example in examples for one in example.answers])
        self.rewards.require_healthy()
        scores = iter(self.rewards.counted(given, afresh=True))
        return [
            replace(e, completions=[_rewarded(one, next(scores)) for one in e.completions])
            for e in examples
        ]

    def fit(self, train: Sequence[Example]) -> Scaling:
        settings, rewards = self.settings, all_rewards(train)
        logits = self.splits.reward_kind == "logits" and self._from_file
        kind, max_value = settings.reward_scale, settings.max_value
        scale = RewardScale.fit(rewards, kind, logits, max_value)
        _warn_of_wild(rewards, scale)
        rewards = [reward for reward in rewards if scale.low <= reward <= scale.high]
        if not (settings.rounds or self.for_baseline):
            return Scaling(scale, None)
        # Logs of logits meet a reward of probabilities only after their sigmoid.
        squashed = scale.kind == "sigmoid" and self.rewards.bounds == (0.0, 1.0)
        if self._from_file and not self._may_mix(train, scale, squashed):
            return Scaling(scale, None)
        return Scaling(scale, _PROBABILITIES) if squashed else self._shared(rewards, logits)

    def widened(self, scaling: Scaling | None, sampled: Sequence[float]) -> Scaling:
        """Fitted again, so that an answer that beats all the logs is not clamped to their best."""
        if scaling and scaling.logged.kind == "sigmoid":
            return scaling
        ends = [scaling.logged.low, scaling.logged.high] if scaling else []
        rewards = [*ends, *sampled]
        if min(rewards) >= 0 or self.settings.reward_scale != "auto":
            return self._shared(rewards, logits=False)
        # Only low outliers are clamped: a rare high reward is what the rounds are looking for.
        low = min([ordinary_range(rewards)[0], *ends])
        scaling = self._shared([max(reward, low) for reward in rewards], logits=False)
        if min(rewards) < low:
            _warn_of_wild(rewards, scaling.logged)
        return scaling

    @property
    def _from_file(self) -> bool:
        return is_scored(self.splits) or not self.rewards.trained

    def _shared(self, rewards: Sequence[float], logits: bool) -> Scaling:
        bounds, max_value = self.rewards.bounds, self.settings.max_value
        if max_value is None and bounds and bounds[0] >= 0 and max(rewards) <= bounds[1]:
            max_value = bounds[1]
        scale = RewardScale.fit(
            rewards, self.settings.reward_scale, logits, max_value, robust=False
        )
        return Scaling(scale, scale)

    def _may_mix(self, train: Sequence[Example], scale: RewardScale, squashed: bool) -> bool:
        """Whether scores from --reward may stand beside the logs' own."""
        if self.settings.rounds and on_first(lambda: Run.at(self.out).begun):
            return True
        gaps, span = self._rescored(train, scale, squashed)
        if self.settings.rounds:  # Only the mean gap counts, since a judge's scores are noisy.
            self.rewards.require_healthy()
            if gaps and abs(fmean(gaps)) <= 0.2 * span + 1e-3:
                return True
            raise UserError(
                f"{_DISAGREE}, so --rounds would mix two scales. "
                "Score the logs again with `upweight score`, or leave --rounds out."
            )
        if gaps and fmean(map(abs, gaps)) <= 0.03 * span + 1e-3:
            return True
        if self.settings.value_source == "auto":
            log.info("%s, so it is used only for validation and the verdict.", _DISAGREE)
            return False
        log.warning("%s, so advantages mix two scales. Try --value-source logs.", _DISAGREE)
        return True

    def _rescored(
        self, train: Sequence[Example], scale: RewardScale, squashed: bool
    ) -> tuple[list[float], float]:
        """For a few answers from worst to best: logged minus new score, and the logged range."""
        logged = [
            (one.reward, example, place)
            for example in train
            for place, one in enumerate(example.completions)
            if one.reward is not None and scale.low <= one.reward <= scale.high
        ]
        logged.sort(key=lambda row: row[0])
        places = {turn * (len(logged) - 1) // (_RESCORED - 1) for turn in range(_RESCORED)}
        some = [logged[place] for place in sorted(places)]
        stored = [scale(reward) if squashed else reward for reward, *_ in some]
        scores = self.rewards.score([example.answers[place] for _, example, place in some])
        pairs = zip(stored, scores, strict=True)
        gaps = [old - new.total for old, new in pairs if new.total is not None]
        return gaps, max(stored) - min(stored)


def _warn_of_wild(rewards: Sequence[float], scale: RewardScale) -> None:
    if scale.kind == "sigmoid" or not (wild := wild_rewards(rewards)):
        return
    if scale.low <= min(rewards) and max(rewards) <= scale.high:
        log.warning("%s On this scale, the others can hardly be told apart.", wild)
    else:
        log.warning("%s They count as the lowest or highest of the others.", wild)


def _rewarded(completion: Completion, score: Score) -> Completion:
    return replace(completion, reward=score.total, sentences=score.sentence_rewards)
