"""The training micro-batch that an accelerator has room for."""

import math

from upweight.data.splits import Splits
from upweight.engine.hardware import Hardware, asks_for_shards, free_bytes
from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.models.storage.source import ModelSource
from upweight.planning.estimate import TRAINING, estimate
from upweight.planning.sizing import USABLE_MEMORY, quietly
from upweight.runtime import processes

_FEWEST_TOKENS = 256
_MOST_TOKENS = 2**15
"""A pass of this size is bound by arithmetic, so a larger one would only take memory."""


def with_micro_batch(settings: TrainConfig, splits: Splits) -> TrainConfig:
    """With --micro-batch-tokens sized by free memory, if it is unset. Ask before the model loads.

    It is a power of two, so that a little more or less free memory seldom changes how a run rounds.
    """
    hardware = Hardware.choose(settings)
    if settings.micro_batch_tokens or (own := free_bytes(hardware.device)) is None:
        return settings
    free = min(processes.gather(own))
    workload = settings.definition.source.workload(settings, splits)
    try:
        with quietly():
            found = estimate(settings, splits, workload, ModelSource.find(settings))
    except UserError:  # Whatever is wrong with the model, loading it will say.
        return settings
    gradients = found.passing[TRAINING] - found.activations
    room = USABLE_MEMORY * free - sum(found.held.values()) - gradients
    per_token = found.activations / found.micro_batch_tokens
    if asks_for_shards(settings):
        # Such a run sizes its decoding by the micro-batch too, and cannot retry what is too large.
        decoding = found.passing.get("decoding", 0) / hardware.micro_batch_tokens
        per_token = 2 * max(per_token, decoding)
    tokens = min(max(room / per_token, _FEWEST_TOKENS), _MOST_TOKENS)
    return settings.model_copy(update={"micro_batch_tokens": 2 ** int(math.log2(tokens))})
