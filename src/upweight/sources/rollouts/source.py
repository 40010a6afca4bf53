"""The source of the policy's own samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic.dataclasses import dataclass

from upweight.data.splits import Splits
from upweight.settings.base import Rules
from upweight.settings.sources import CriticSettings, GroupSettings, OnlineSettings, RolloutSettings
from upweight.settings.train import TrainSettings
from upweight.sources.source import (
    CHECKED,
    POLICY_KEYS,
    Selection,
    Source,
    keys_of,
    schedule_for,
)

if TYPE_CHECKING:
    from upweight.models.storage.source import ModelSource
    from upweight.rewards.total import Rewards
    from upweight.runtime.cache import Cache
    from upweight.training.loader import Loader


@dataclass(frozen=True, config=CHECKED)
class Rollouts(Source):
    """Completions that the policy samples while it trains, each with its advantage."""

    advantage: Literal["group", "leave_one_out", "gae"] = "group"
    """Against the mean of the prompt's rewards, the mean of its other rewards, or a critic. The
    last two take --kl-weight off the rewards first."""
    batches: int = 1
    """The default size of a rollout, in batches."""
    reference: bool = False
    """Whether the batch has the reference's log-probs even without a --kl-weight."""

    def takes(self, rounds: bool) -> set[str]:
        own = CriticSettings if self.advantage == "gae" else GroupSettings
        keys = POLICY_KEYS | keys_of(RolloutSettings, OnlineSettings, own) | {"reference"}
        return keys if self.advantage == "group" else keys | {"kl_weight"}

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        size = {"rollout_size": self.batches * given["batch_size"]} if "batch_size" in given else {}
        return {"samples": 8, "rollout_epochs": 1} | size

    def rules(self, settings: TrainSettings) -> Rules:
        return [
            (not settings.trains_on_reward, f"{settings.method} needs a --reward to train on."),
            (
                self.advantage != "gae" and settings.samples == 1,
                f"{settings.method} compares answers to one prompt. Set --samples to 2 or more.",
            ),
            (
                (settings.rollout_size or 0) % settings.batch_size,
                "--rollout-size must be a multiple of --batch-size.",
            ),
        ]

    def items(self, settings: TrainSettings, splits: Splits) -> list[Selection]:
        return [Selection(index, ()) for index in range(len(splits.train))]

    def val_metrics(self, settings: TrainSettings) -> list[str]:
        return ["perplexity"]

    def has_ratios(self, settings: TrainSettings) -> bool:
        return True

    def open(
        self,
        settings: TrainSettings,
        model: ModelSource,
        splits: Splits,
        rewards: Rewards,
        cache: Cache,
    ) -> Loader:
        from upweight.sources.rollouts import advantages
        from upweight.sources.rollouts.loader import RolloutLoader, RolloutLoaderSettings
        from upweight.training.learner import PolicyLearner

        with_critic = self.advantage == "gae"
        learner = PolicyLearner.load(
            model, settings, splits, cache, settings.temperature, with_critic=with_critic
        )
        kl_weight = settings.kl_weight or 0.0
        estimator: advantages.Estimator
        if learner.critic:
            estimator = advantages.GAE(learner.critic, settings.part(CriticSettings), kl_weight)
        else:
            leave_one_out = self.advantage == "leave_one_out"
            estimator = advantages.GroupRelative(
                settings.scale_rewards, leave_one_out, kl_weight * leave_one_out
            )
        other_terms = kl_weight or settings.entropy_weight or settings.router_aux_loss_coef
        return RolloutLoader(
            learner,
            schedule_for(settings),
            learner.collector(settings, splits, rewards),
            estimator,
            settings.part(RolloutLoaderSettings),
            with_reference=self.reference or bool(kl_weight),
            may_skip=settings.is_advantage_weighted and not (with_critic or other_terms),
        )
