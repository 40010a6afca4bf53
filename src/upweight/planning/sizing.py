"""The settings of `--method auto` that depend on the model, the run's length and the machine."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from upweight.data.splits import Splits
from upweight.engine.hardware import Hardware, asks_for_shards
from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.models.storage.source import ModelSource
from upweight.planning.budget import epochs_for
from upweight.planning.estimate import Estimate, estimate

_STUDY_LR, _STUDY_UPDATES = 1e-3, 32
_SMALL_MODEL = 5e8
"""Weights. The study says nothing of larger models, which keep the usual learning rate."""
_ROUND_PROMPTS = {"cpu": 64, "accelerator": 512}
USABLE_MEMORY = 0.8
"""The rest is for what the estimate leaves out, such as a reward model."""


def sized(settings: TrainConfig, splits: Splits) -> tuple[dict[str, Any], str]:
    """Values for settings that the user left open, and what they were chosen for."""
    hardware = Hardware.choose(settings)
    changes: dict[str, Any] = {}
    if settings.rounds and not settings.rollout_size:
        most = _ROUND_PROMPTS["cpu" if hardware.device.type == "cpu" else "accelerator"]
        changes["rollout_size"] = min(most, len(splits.train))
    workload = settings.definition.source.workload(settings.model_copy(update=changes), splits)
    has_length = settings.steps or settings.epochs or settings.rounds
    if not has_length and (epochs := epochs_for(workload.updates)) > 1:
        changes["epochs"] = epochs
        workload = settings.definition.source.workload(settings.model_copy(update=changes), splits)

    def estimated() -> Estimate:
        with quietly():
            return estimate(settings.model_copy(update=changes), splits, workload, source)

    try:
        source = ModelSource.find(settings)
        found, room = estimated(), USABLE_MEMORY * hardware.memory
    except UserError:  # Whatever is wrong with the model, loading it will say.
        return changes, str(hardware)
    grounds = f"a {workload.updates:,}-update run of {found.weights:,} weights on {hardware}"
    if settings.lr is None and settings.lora_rank != 0 and found.weights < _SMALL_MODEL:
        # A short run has to move as far as a long one, in fewer steps.
        lr = _STUDY_LR * min(1, math.sqrt(_STUDY_UPDATES / workload.updates))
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
