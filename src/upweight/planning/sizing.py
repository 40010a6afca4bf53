"""The settings left open that depend on the model, the run's length and the machine."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

from upweight.data.splits import Splits
from upweight.engine.hardware import Hardware, asks_for_shards
from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.models.storage.source import ModelSource
from upweight.planning.auto import ENOUGH_UPDATES, Choice
from upweight.planning.estimate import Estimate, estimate
from upweight.planning.prompts import (
    are_chats,
    as_trained,
    with_prompt_defaults,
    with_scorer_limits,
)
from upweight.rewards.catalog import with_logits
from upweight.runtime.processes import on_first
from upweight.runtime.terminal import counted
from upweight.settings.base import flag
from upweight.sources.logs.answers import all_rewards, is_scored
from upweight.sources.logs.source import Logs
from upweight.sources.source import Workload

_SMALL_MODEL = 5e8
"""Weights. The study says nothing of larger models, which keep the usual learning rate."""
_ROUND_PROMPTS = {"cpu": 64, "accelerator": 512}
USABLE_MEMORY = 0.8
"""The rest is for what the estimate leaves out, such as a reward model."""

log = logging.getLogger(__name__)


class _Length(NamedTuple):
    """How a run on little data is lengthened."""

    enough_updates: int
    most_epochs: int
    updates_at_top_lr: int
    batch_size: int | None = None
    """For data on which even `most_epochs` give far too few updates."""


_SHORT = 0.75
_USUAL = _Length(ENOUGH_UPDATES, 3, 32)
_IMITATION = _Length(64, 5, 80, batch_size=8)
"""Facts take longer to learn than a style does."""


def with_sizes(
    settings: TrainConfig, splits: Splits, choice: Choice, stand_in: str | None
) -> TrainConfig:
    """The same for every method. Tells the user of all that was chosen."""
    if settings.dry_run or not stand_in:  # An earlier stage's model will bring its own limits.
        settings = _with_limits(settings, splits, stand_in)
    sized_as = settings.with_model(stand_in) if stand_in else settings
    changes, grounds = on_first(lambda: _sized(sized_as, splits))
    shown = (choice.settings | changes).items()
    flags = " ".join(flag(key) + f" {value}" * (value is not True) for key, value in shown)
    if choice.reason:
        sizing = f", with {flags} for {grounds}" if flags else ""
        log.info("Chose %s, since %s%s.", settings.method, choice.reason, sizing)
    elif flags:
        log.info("Chose %s, for %s.", flags, grounds)
    if not _needs_probabilities(settings, splits):
        changes["reward"] = with_logits(settings.reward)
    return settings.model_copy(update=changes)


def _with_limits(settings: TrainConfig, splits: Splits, stand_in: str | None) -> TrainConfig:
    try:
        source = ModelSource.find(settings.with_model(stand_in) if stand_in else settings)
    except UserError:  # A dry run goes on without the model, and a real one says why it cannot.
        return settings
    examples = [*splits.train, *splits.val, *splits.test]
    if settings.definition.source.trains_scorer:
        return with_scorer_limits(settings, source, examples)
    if settings.chat is None and not are_chats(examples):  # Held-out prompts may be plain text.
        settings = as_trained(settings, splits.train)
    return with_prompt_defaults(settings, source, examples, samples=bool(settings.samples))


def _needs_probabilities(settings: TrainConfig, splits: Splits) -> bool:
    """New scores must stay on the scale of logged probabilities, or of logits after a sigmoid."""
    if not (isinstance(settings.definition.source, Logs) and is_scored(splits)):
        return False
    return splits.reward_kind == "logits" or all(0 <= one <= 1 for one in all_rewards(splits.train))


def _sized(settings: TrainConfig, splits: Splits) -> tuple[dict[str, Any], str]:
    """Values for settings that the user left open, and what they were chosen for."""
    hardware = Hardware.choose(settings)
    source_of_rows, taken = settings.definition.source, settings.definition.takes(settings.rounds)
    changes = {k: v for k, v in source_of_rows.fitted(settings, splits).items() if k in taken}
    if settings.rounds and not settings.rollout_size:
        most = _ROUND_PROMPTS["cpu" if hardware.device.type == "cpu" else "accelerator"]
        changes["rollout_size"] = min(most, len(splits.train))
    is_open = not (settings.steps or settings.epochs or settings.rounds)
    length = _IMITATION if is_open and source_of_rows.imitates() else _USUAL

    def planned() -> Workload:
        return source_of_rows.workload(settings.model_copy(update=changes), splits)

    workload = planned()
    epochs = min(round(length.enough_updates / workload.updates), length.most_epochs)
    if is_open and epochs > 1:
        is_short = workload.updates * epochs < _SHORT * length.enough_updates
        if is_short and length.batch_size and "batch_size" not in settings.model_fields_set:
            changes["batch_size"] = length.batch_size
        changes["epochs"] = epochs
        workload = planned()

    def estimated() -> Estimate:
        with quietly():
            return estimate(settings.model_copy(update=changes), splits, workload, source)

    try:
        source = ModelSource.find(settings)
        hardware = Hardware.choose(settings, source.config)
        found, room = estimated(), USABLE_MEMORY * hardware.memory
    except UserError:  # Whatever is wrong with the model, loading it will say.
        return changes, str(hardware)
    weights = counted(found.weights, "weight")
    grounds = f"a {workload.updates:,}-update run of {weights} on {hardware}"
    if settings.lr is None and settings.lora_rank != 0 and found.weights < _SMALL_MODEL:
        # A short run has to move as far as a long one, in fewer steps.
        lr = source_of_rows.top_lr * min(1, math.sqrt(length.updates_at_top_lr / workload.updates))
        changes["lr"] = float(f"{max(lr, settings.peak_lr):.2g}")
    if found.peak > room:
        grounds += f" with {hardware.memory / 1e9:,.0f} GB"
        for key, value in _savings(settings).items():
            if key not in settings.model_fields_set and estimated().peak > room:
                changes[key] = value
    return changes, grounds


@contextmanager
def quietly() -> Iterator[None]:
    """The run itself will say the same."""
    logger = logging.getLogger("upweight")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _savings(settings: TrainConfig) -> dict[str, Any]:
    """Ways to need less memory, from the one that leaves the result alone."""
    savings: dict[str, Any] = {"activation_checkpointing": True}
    if settings.lora_rank != 0 and not asks_for_shards(settings) and find_spec("bitsandbytes"):
        savings["quantize"] = "nf4"
    return savings
