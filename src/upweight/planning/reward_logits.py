"""`--method auto` scores a reward model by its logit, since a sigmoid may flatten the scores."""

import logging

from upweight.data.splits import Splits
from upweight.methods.config import TrainConfig
from upweight.run import Run
from upweight.runtime.processes import on_first
from upweight.settings.recipes import load_recipe
from upweight.settings.rewards import RewardSpec, model_and_label
from upweight.sources.logs.answers import all_rewards, is_scored

log = logging.getLogger(__name__)


def with_logits(settings: TrainConfig, splits: Splits) -> TrainConfig:
    """Set `output=logit` on each trained `hf:` reward that has one logit and no `output`."""
    undecided = [spec for spec in settings.reward if _is_undecided(spec)]
    if not undecided or _logs_need_probabilities(splits):
        return settings
    from upweight.rewards.checkpoints import has_one_logit  # imports torch

    chosen = [spec for spec in undecided if has_one_logit(model_and_label(str(spec.use))[0])]
    for spec in chosen:
        log.info(
            "Reward %s is taken as its logit, since a sigmoid can saturate. "
            "Add ,output=probability for the sigmoid.",
            spec.name,
        )
    return _with_logits_for(chosen, settings)


def with_stored_logits(settings: TrainConfig) -> TrainConfig:
    """A resumed run keeps the logits that it began with, though its command names none."""
    config = Run.at(settings.out).config
    undecided = [spec for spec in settings.reward if _is_undecided(spec)]
    if not (undecided and settings.resume and on_first(config.is_file)):
        return settings
    stored = load_recipe(config).get("reward") or []
    chosen = [spec for spec in undecided if _as_logit(spec).anchored().model_dump() in stored]
    return _with_logits_for(chosen, settings)


def _is_undecided(spec: RewardSpec) -> bool:
    return spec.kind == "hf" and spec.train and spec.output is None


def _logs_need_probabilities(splits: Splits) -> bool:
    """Logged probabilities, and logged logits after their sigmoid, share a probability's scale."""
    if not is_scored(splits):
        return False
    return splits.reward_kind == "logits" or all(0 <= one <= 1 for one in all_rewards(splits.train))


def _as_logit(spec: RewardSpec) -> RewardSpec:
    return spec.model_copy(update={"output": "logit"})


def _with_logits_for(chosen: list[RewardSpec], settings: TrainConfig) -> TrainConfig:
    rewards = [_as_logit(spec) if spec in chosen else spec for spec in settings.reward]
    return settings.model_copy(update={"reward": rewards})
