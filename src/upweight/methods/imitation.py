"""Supervised fine-tuning, and imitation of logged answers in proportion to their rewards."""

from upweight.losses.batch import Batch
from upweight.losses.offline import weighted_nll
from upweight.losses.records import Loss
from upweight.methods.method import Method
from upweight.settings.losses import WeightedSettings
from upweight.sources.logs.source import good_answers

_GOLD_FLOOR = 0.1
_DEFAULTS = {"kl_weight": 0.0}


def gold_loss(batch: Batch, settings: WeightedSettings) -> Loss:
    """GOLD (Pang and He, 2021): a token's importance is its own probability."""
    return weighted_nll(batch, settings, batch.logprobs.exp().clamp(min=_GOLD_FLOOR))


_IMITATED = good_answers("one", reference=False)
_REWARDED = good_answers("reward", reference=False)

NLL = Method(
    "nll",
    _IMITATED,
    weighted_nll,
    WeightedSettings,
    _DEFAULTS,
    auto={"demonstrations": 1},
    aliases=["sft"],
)
WBC = Method("wbc", _REWARDED, weighted_nll, WeightedSettings, _DEFAULTS)
R_GOLD = Method("r_gold", _REWARDED, gold_loss, WeightedSettings, _DEFAULTS)
