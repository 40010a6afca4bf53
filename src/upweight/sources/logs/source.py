"""The source of logged answers."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from pydantic.dataclasses import dataclass

from upweight.data.denoising import are_clear
from upweight.data.records import Completion, Example
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.losses.numerics import differ
from upweight.runtime.terminal import counted, inflected
from upweight.settings.sources import BaselineSettings, DrawSettings, RolloutSettings
from upweight.settings.train import TrainSettings
from upweight.sources.logs.answers import all_rewards, has_rewards, is_scored
from upweight.sources.source import (
    CHECKED,
    POLICY_KEYS,
    RunInputs,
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
    """Whether it has the exact `kl` instead, given a --kl-weight and --kl-estimator full."""
    val_metric: str = "loss"
    """The name of the loss on held-out logs, where all answers are drawn."""

    def takes(self, rounds: bool) -> set[str]:
        keys, draws_good = POLICY_KEYS | {"reference"}, self.draw == "good"
        keys |= {"refresh_threshold"} if draws_good else set()
        if self.weight == "one":
            return keys | {"imitate"} if draws_good else keys
        keys |= {"reward_scale", "max_value", "rounds"} | ({"sampling"} if draws_good else set())
        if self.weight == "advantage":
            keys |= keys_of(BaselineSettings) | ({"shrink_steps"} if draws_good else set())
        return keys | keys_of(RolloutSettings) if rounds else keys

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        sampling = "good_priority" if self.weight == "advantage" else "none"
        drawn = {"sampling": sampling} if "sampling" in self.takes(False) else {}
        return drawn | ({"samples": 2} if given.get("rounds") else {})

    def imitates(self) -> bool:
        return self.weight == "one"

    def fitted(self, settings: TrainSettings, splits: Splits) -> dict[str, Any]:
        """A long push teaches clear ratings well. With noisy ones, it ends in loops."""
        is_open = "taper_nats" not in settings.model_fields_set and not settings.rounds
        is_used = (self.weight, self.draw) == ("advantage", "all")
        return {"taper_nats": 120} if is_open and is_used and are_clear(splits.train) else {}

    def check(self, settings: TrainSettings, splits: Splits) -> None:
        if settings.rounds:
            return
        require_answers(settings, splits)
        if self.weight == "one":
            self._check_imitated(settings, splits)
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
                "Give rewards that differ, or use --method sft --imitate all."
            )

    def items(self, settings: TrainSettings, splits: Splits) -> list[Selection]:
        if settings.rounds and not is_scored(splits):
            return []
        needs_reward = self.weight != "one" and is_scored(splits)
        return single_answers(
            splits.train,
            lambda one: self._uses(settings, one) and (one.reward is not None or not needs_reward),
        )

    def workload(self, settings: TrainSettings, splits: Splits) -> Workload:
        items, prompts = self.items(settings, splits), len(splits.train)
        updates = schedule_for(settings).plan(_answers_seen(settings, len(items), prompts))
        count = len(items) + (_answers_per_round(settings, prompts) if settings.rounds else 0)
        if settings.rounds:
            items += [Selection(index, ()) for index in range(prompts)]
        size = settings.batch_size if settings.draws_by_weight else min(settings.batch_size, count)
        shrinks, fits_baseline = self._shrinks(settings), self.weight == "advantage"
        return Workload(items, updates, size, may_shrink=shrinks, fits_baseline=fits_baseline)

    def val_metrics(self, settings: TrainSettings) -> list[str]:
        own = "weighted_nll" if self.draw == "good" else self.val_metric
        return [*([] if settings.rounds else [own]), "perplexity", "agreement"]

    def follows_ratings(self) -> bool:
        return self.weight != "one"

    def has_ratios(self, settings: TrainSettings) -> bool:
        return self.reference or bool(settings.kl_weight)

    def open(self, given: RunInputs) -> Loader:
        from upweight.sources.logs.rounds import Rounds
        from upweight.sources.logs.rows import AllAnswers, GoodAnswers
        from upweight.sources.offline import OfflineLoader
        from upweight.training.collector import Collector
        from upweight.training.loading import load_learner

        settings, model, splits, rewards, cache = given
        if self._imitates_good(settings):
            train, val, test = map(_good_only, splits.by_name.values())
            splits = replace(splits, train=train, val=val, test=test)
        has_kl = bool(settings.kl_weight)
        exact_kl = self.exact_kl and has_kl and settings.kl_estimator == "full"
        learner = load_learner(model, settings, splits, cache, exact_kl=exact_kl)
        rounds = Rounds(Collector(learner.generator, settings, splits.train, rewards), settings)
        logs = self.dataset(settings, learner.policy, splits, rewards, cache)
        seen = _answers_seen(settings, len(logs.answers["train"]), len(splits.train))
        drawing, shrinks = settings.part(DrawSettings), self._shrinks(settings)
        rows = (
            GoodAnswers(learner, logs, rounds, seen, drawing, self.weight, shrinks, has_kl)
            if self.draw == "good"
            else AllAnswers(learner, logs, rounds, seen, self.val_metric)
        )
        is_cached = self.has_ratios(settings) and not exact_kl
        return OfflineLoader(learner, schedule_for(settings), rows, cache if is_cached else None)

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
            # As published, A-LoL never uses a prompt's other answers as the baseline.
            siblings = self.draw == "all" or bool(settings.rounds)
            fitting = settings.part(BaselineFitSettings)
            if settings.has_episodes and settings.value_source == "auto" and not siblings:
                fitting = fitting.model_copy(update={"value_source": "logs"})
            baseline = Baseline(fitting, splits, rewards, cache, siblings)
        scaler = None
        if self.weight != "one":
            generates = bool(baseline and baseline.may_generate)
            scaler = Scaler(
                settings.part(BaselineSettings), splits, rewards, generates, settings.out
            )
        return LogDataset(policy.codec, splits, scaler, baseline, bool(settings.rounds))

    def _imitates_good(self, settings: TrainSettings) -> bool:
        return (self.weight, self.draw, settings.imitate) == ("one", "good", "good")

    def _uses(self, settings: TrainSettings, answer: Completion) -> bool:
        if self._imitates_good(settings):
            return answer.is_good
        return self.draw == "all" or not answer.rejected

    def _check_imitated(self, settings: TrainSettings, splits: Splits) -> None:
        """Say which answers are imitated, and refuse data that leaves none."""
        answers = [one for example in splits.train for one in example.completions]
        used = [one for one in answers if self._uses(settings, one)]
        name, poor = settings.method, sum(one.poor for one in answers)
        if not used:
            raise UserError(
                f"{name} imitates good answers, and every one in {settings.data} is rejected or "
                "not rated above the middle of its scale. Give better answers"
                + (", or pass --imitate all." if poor else ".")
            )
        if len(used) < len(answers):
            poor *= self._imitates_good(settings)
            low = "not rated above the middle of the scale (--imitate all keeps these)"
            left_out = {
                "rejected": len(answers) - len(used) - poor,
                low: poor,
            }
            reasons = " and ".join(f"{count:,} {why}" for why, count in left_out.items() if count)
            total = counted(len(answers), "answer")
            log.info(f"{name} imitates {len(used):,} of {total}, and leaves out {reasons}.")
        if bad := sum(one.poor for one in used):
            log.warning(
                f"{name} ignores scores, and imitates {bad:,} of {counted(len(used), 'answer')} "
                f"that {inflected(bad, 'is', 'are')} rated badly or not at all. "
                "Leave --method out to learn from the scores."
            )

    def _shrinks(self, settings: TrainSettings) -> bool:
        """Whether the share of answers with a positive advantage scales the updates down."""
        budgeted = (settings.steps is None or settings.shrink_steps) and not settings.rounds
        return self.weight == "advantage" and settings.draws_by_weight and budgeted


def good_answers(weight: Literal["one", "reward", "advantage"], reference: bool = True) -> Logs:
    """The source of A-LoL's family."""
    return Logs(weight, "good", reference, exact_kl=True)


def _good_only(examples: Sequence[Example]) -> list[Example]:
    kept = ((e, [one for one in e.completions if one.is_good]) for e in examples)
    return [replace(e, completions=good) for e, good in kept if good]


def _answers_per_round(settings: TrainSettings, prompts: int) -> int:
    return min(settings.rollout_size or prompts, prompts) * (settings.samples or 1)


def _answers_seen(settings: TrainSettings, logged: int, prompts: int) -> int:
    """In one epoch. With rounds, that is one pass over the growing logs in each round."""
    added, numbers = _answers_per_round(settings, prompts), range(1, (settings.rounds or 0) + 1)
    return sum(logged + number * added for number in numbers) or logged
