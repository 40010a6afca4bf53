"""Which of a run's reward models are scored by their logit. Its settings keep the choice."""

from upweight.data.splits import Splits
from upweight.methods.config import TrainConfig
from upweight.planning.recipes import load_recipe
from upweight.rewards import catalog
from upweight.run import Run
from upweight.runtime.processes import on_first
from upweight.sources.logs.answers import all_rewards, is_scored
from upweight.sources.logs.source import Logs


def with_logits(settings: TrainConfig, splits: Splits) -> TrainConfig:
    """As `score` does, unless new scores must stay on the scale of logged probabilities."""
    if not any(spec.may_take_logit for spec in settings.reward) or _has_begun(settings):
        return settings
    if isinstance(settings.definition.source, Logs) and _logs_need_probabilities(splits):
        return settings
    return settings.model_copy(update={"reward": catalog.with_logits(settings.reward)})


def with_stored_logits(settings: TrainConfig) -> TrainConfig:
    """A resumed run keeps the logits that it began with, though its command names none."""
    config = Run.at(settings.out).config
    is_open = any(spec.kind == "hf" and not spec.output for spec in settings.reward)
    if not (is_open and settings.resume and on_first(config.is_file)):
        return settings
    stored = load_recipe(config).get("reward") or []
    rewards = [
        spec.as_logit()
        if not spec.output and spec.as_logit().anchored().model_dump() in stored
        else spec
        for spec in settings.reward
    ]
    return settings.model_copy(update={"reward": rewards})


def _has_begun(settings: TrainConfig) -> bool:
    return settings.resume and on_first(lambda: Run.at(settings.out).begun)


def _logs_need_probabilities(splits: Splits) -> bool:
    """Logged probabilities, and logged logits after their sigmoid, share a probability's scale."""
    if not is_scored(splits):
        return False
    return splits.reward_kind == "logits" or all(0 <= one <= 1 for one in all_rewards(splits.train))
