"""The source of logged answers."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic.dataclasses import dataclass

from upweight.data.scale import ordinary_range
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.losses.numerics import differ
from upweight.settings.base import Rules
from upweight.settings.sources import BaselineSettings, DrawSettings, RolloutSettings
from upweight.settings.train import TrainSettings
from upweight.sources.logs.answers import all_rewards, has_rewards, is_scored
from upweight.sources.source import (
    CHECKED,
    POLICY_KEYS,
    Selection,
    Source,
    Workload,
    keys_of,
    require_answers,
    schedule_for,
    single_answers,
)

if TYPE_CHECKING:
    from upweight.models.policy import Policy
    from upweight.models.storage.source import ModelSource
    from upweight.rewards.total import Rewards
    from upweight.runtime.cache import Cache
    from upweight.sources.logs.dataset import LogDataset
    from upweight.training.loader import Loader

log = logging.getLogger(__name__)


@dataclass(frozen=True, config=CHECKED)
class Logs(Source):
    """Logged answers one by one, and with --rounds the policy's own too."""

    weight: Literal["one", "reward", "advantage"] = "advantage"
    """What the batch's `advantages` hold."""
    draw: Literal["all", "good"] = "all"
    """all: every answer, with weights of either sign, divided by their root mean square.
    good: as --sampling says, with negative weights set to 0."""
    reference: bool = True
    """Whether the batch has the reference's log-probs."""
    exact_kl: bool = False
    """Whether it has `kl` in their place, under a --kl-weight with --kl-estimator full."""
    val_metric: str = "loss"
    """The name of the loss on held-out logs, where all answers are drawn."""

    def takes(self, rounds: bool) -> set[str]:
        keys = POLICY_KEYS | keys_of(BaselineSettings) | {"reference"}
        keys |= keys_of(DrawSettings) if self.draw == "good" else set()
        if self.weight == "one":
            return keys - {"rounds"} | {"imitate"}
        return keys | keys_of(RolloutSettings) if rounds else keys

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        sampling = "good_priority" if self.weight == "advantage" else "none"
        drawn = {"sampling": sampling} if self.draw == "good" else {}
        return drawn | ({"samples": 2} if given.get("rounds") else {})

    def rules(self, settings: TrainSettings) -> Rules:
        return [
            (
                self.weight == "one" and _draws_by_weight(settings),
                f"{settings.method} has no weights to draw answers by. "
                "Use --sampling none, or --method wbc.",
            )
        ]

    def check(self, settings: TrainSettings, splits: Splits) -> None:
        if settings.rounds:
            return
        require_answers(settings, splits)
        if self.weight == "one" and is_scored(splits):
            self._warn_of_bad_answers(settings, splits)
        if self.weight == "one" or settings.trains_on_reward:
            return
        if not has_rewards(splits.train):
            raise UserError(
                f"{settings.method} needs a reward for each answer, and {settings.data} has no "
                "column of them. Name it with --reward-column, or pass --reward to score them."
            )
        if self.weight == "advantage" and not differ(rewards := all_rewards(splits.train)):
            raise UserError(
                f"Every reward is {rewards[0]:g}, so no answer has a positive advantage. "
                "Give rewards that differ, or use --method nll."
            )

    def items(self, settings: TrainSettings, splits: Splits) -> list[Selection]:
        if settings.rounds and not is_scored(splits):
            return []
        needs_reward = self.weight != "one" and is_scored(splits)
        return single_answers(splits.train, needs_reward, with_rejected=self.draw == "all")

    def workload(self, settings: TrainSettings, splits: Splits) -> Workload:
        items, prompts = self.items(settings, splits), len(splits.train)
        count, each = len(items), answers_per_round(settings, prompts)
        updates = schedule_for(settings).plan(answers_seen(count, each, settings.rounds))
        if settings.rounds:
            items, count = (
                [*items, *(Selection(index, ()) for index in range(prompts))],
                count + each,
            )
        return Workload(
            items,
            updates,
            settings.batch_size if _draws_by_weight(settings) else min(settings.batch_size, count),
            may_shrink=self._shrinks(settings),
            fits_baseline=self.weight == "advantage",
        )

    def val_metrics(self, settings: TrainSettings) -> list[str]:
        own = "weighted_nll" if self.draw == "good" else self.val_metric
        return [*([] if settings.rounds else [own]), "perplexity", "agreement"]

    def follows_ratings(self) -> bool:
        return self.weight != "one"

    def has_ratios(self, settings: TrainSettings) -> bool:
        return self.reference or bool(settings.kl_weight)

    def open(
        self,
        settings: TrainSettings,
        model: ModelSource,
        splits: Splits,
        rewards: Rewards,
        cache: Cache,
    ) -> Loader:
        from upweight.sources.logs.loader import LogLoader
        from upweight.sources.logs.rounds import Rounds
        from upweight.sources.logs.samplers import LogSampler, PrioritySampler, ShuffledSampler
        from upweight.training.learner import PolicyLearner

        exact_kl = self.exact_kl and bool(settings.kl_weight) and settings.kl_estimator == "full"
        learner = PolicyLearner.load(model, settings, splits, cache, exact_kl=exact_kl)
        schedule, in_rounds = schedule_for(settings), bool(settings.rounds)
        sampler: LogSampler = ShuffledSampler(schedule, self.val_metric, in_rounds)
        if self.draw == "good":
            drawing = settings.part(DrawSettings)
            shrinks, keeps_unweighted = self._shrinks(settings), bool(settings.kl_weight)
            sampler = PrioritySampler(
                schedule, drawing, self.weight, shrinks, keeps_unweighted, in_rounds
            )
        collector = learner.collector(settings, splits, rewards)
        return LogLoader(
            learner,
            schedule,
            self.dataset(settings, learner.policy, splits, rewards, cache),
            sampler,
            Rounds(
                collector, settings.rounds or 0, settings.rollout_size, settings.seed, settings.out
            ),
            cache if self.has_ratios(settings) and not exact_kl else None,
            settings.refresh_threshold,
        )

    def dataset(
        self,
        settings: TrainSettings,
        policy: Policy,
        splits: Splits,
        rewards: Rewards,
        cache: Cache,
    ) -> LogDataset:
        from upweight.sources.logs.baseline import Baseline, BaselineFitSettings
        from upweight.sources.logs.dataset import LogDataset
        from upweight.sources.logs.scaling import Scaler

        baseline = None
        if self.weight == "advantage":
            # Published A-LoL's baseline is never a prompt's other answers.
            siblings = self.draw == "all" or bool(settings.rounds)
            fitting = settings.part(BaselineFitSettings)
            if settings.has_episodes and settings.value_source == "auto" and not siblings:
                fitting = fitting.model_copy(update={"value_source": "logs"})
            baseline = Baseline(fitting, splits, rewards, cache, siblings)
        scaler = None
        if self.weight != "one":
            generates = bool(baseline and baseline.may_generate)
            scaling = settings.part(BaselineSettings)
            scaler = Scaler(scaling, splits, rewards, generates, settings.out)
        return LogDataset(policy.codec, splits, scaler, baseline, bool(settings.rounds))

    def _warn_of_bad_answers(self, settings: TrainSettings, splits: Splits) -> None:
        """Bad means in the lower half of the data's scale."""
        scored = [one for e in splits.train for one in e.completions if one.reward is not None]
        low, high = ordinary_range(all_rewards(splits.train))
        imitated = [one.reward or 0 for one in scored if self.draw == "all" or not one.rejected]
        if bad := sum(reward < (low + high) / 2 or high <= min(low, 0) for reward in imitated):
            log.warning(
                f"{settings.method} ignores scores, and imitates {bad:,} of {len(imitated):,} "
                f"answers that are rated badly (the ratings run from {low:g} to {high:g}). "
                "Leave --method out to learn from the scores, or remove those rows."
            )

    def _shrinks(self, settings: TrainSettings) -> bool:
        """Whether the share of answers with a positive advantage scales the updates down."""
        budgeted = (settings.steps is None or settings.shrink_steps) and not settings.rounds
        return self.weight == "advantage" and _draws_by_weight(settings) and budgeted


def good_answers(weight: Literal["one", "reward", "advantage"], reference: bool = True) -> Logs:
    """The source of A-LoL's family."""
    return Logs(weight, "good", reference, exact_kl=True)


def answers_per_round(settings: RolloutSettings, prompts: int) -> int:
    return min(settings.rollout_size or prompts, prompts) * (settings.samples or 1)


def answers_seen(logged: int, per_round: int, rounds: int | None) -> int:
    """In one pass over the logs in each round, as they grow."""
    return sum(logged + number * per_round for number in range(1, (rounds or 0) + 1)) or logged


def _draws_by_weight(settings: DrawSettings) -> bool:
    return settings.sampling not in (None, "none")
