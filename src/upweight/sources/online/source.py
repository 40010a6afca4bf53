"""The source of the policy's own samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic.dataclasses import dataclass

from upweight.data.splits import Splits
from upweight.settings.base import Rules, flag
from upweight.settings.serving import TeacherSettings
from upweight.settings.sources import CriticSettings, GroupSettings, OnlineSettings, RolloutSettings
from upweight.settings.train import TrainSettings
from upweight.sources.source import (
    CHECKED,
    POLICY_KEYS,
    RunInputs,
    Selection,
    Source,
    keys_of,
    schedule_for,
)

if TYPE_CHECKING:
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
    teacher: bool = False
    """Whether the batch has what --teacher makes of each token. A reward is then optional."""

    def takes(self, rounds: bool) -> set[str]:
        own = CriticSettings if self.advantage == "gae" else GroupSettings
        keys = POLICY_KEYS | keys_of(RolloutSettings, OnlineSettings, own) | {"reference"}
        keys |= keys_of(TeacherSettings) if self.teacher else set()
        return keys if self.advantage == "group" else keys | {"kl_weight"}

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        size = {"rollout_size": self.batches * given["batch_size"]} if "batch_size" in given else {}
        return {"samples": 8, "rollout_epochs": 1} | size

    def rules(self, settings: TrainSettings) -> Rules:
        has_reward, is_served = settings.trains_on_reward, not settings.local_teacher
        of_rewards = {"max_resamples", "truncation_penalty", "scale_rewards"} & settings.changed()
        return [
            (self.teacher and not settings.teacher, f"{settings.method} needs a --teacher."),
            (not (has_reward or self.teacher), f"{settings.method} needs a --reward to train on."),
            (
                not has_reward and of_rewards,
                f"{flag(min(of_rewards, default=''))} needs a --reward. Give one, or leave it out.",
            ),
            (
                self.teacher and is_served and settings.temperature != 1,
                "A teacher on a server scores at temperature 1. Leave --temperature out, or load "
                "the teacher locally.",
            ),
            (
                has_reward and self.advantage != "gae" and settings.samples == 1,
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
        return ["teacher_kl"] * self.teacher + ["perplexity"]

    def has_ratios(self, settings: TrainSettings) -> bool:
        return True

    def open(self, given: RunInputs) -> Loader:
        from upweight.sources.online import advantages
        from upweight.sources.online.distillation import Distillation
        from upweight.sources.online.loader import RolloutLoader
        from upweight.training.collector import Collector
        from upweight.training.loading import load_learner

        settings, model, splits, rewards, cache = given
        with_critic = self.advantage == "gae"
        learner = load_learner(
            model, settings, splits, cache, settings.temperature, with_critic=with_critic
        )
        kl_weight = settings.kl_weight or 0.0
        estimator: advantages.Estimator
        if not rewards.trained:
            estimator = advantages.NoAdvantage()
        elif learner.critic:
            estimator = advantages.GAE(learner.critic, settings.part(CriticSettings), kl_weight)
        else:
            leave_one_out = self.advantage == "leave_one_out"
            estimator = advantages.GroupRelative(
                settings.scale_rewards,
                leave_one_out,
                kl_weight * leave_one_out,
                [*rewards.weights.values()],
            )
        other_terms = kl_weight or settings.entropy_weight or settings.router_aux_loss_coef
        distillation = Distillation(learner, settings, splits, rewards) if self.teacher else None
        return RolloutLoader(
            learner,
            schedule_for(settings),
            Collector(learner.generator, settings, splits.train, rewards),
            estimator,
            settings,
            with_reference=self.reference or bool(kl_weight),
            may_skip=settings.is_advantage_weighted and not (with_critic or other_terms),
            distillation=distillation,
        )
