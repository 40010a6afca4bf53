"""A-LoL (Baheti et al., 2024) and its variants: imitate the answers that beat the baseline."""

from functools import partial

from upweight.losses.offline import importance_weighted_nll, weighted_nll
from upweight.methods.method import Method
from upweight.settings.losses import ImportanceSettings, WeightedSettings
from upweight.sources.logs.source import good_answers

_GOOD = good_answers("advantage")
_REF_FREE = good_answers("advantage", reference=False)
_clipped = partial(Method, settings=ImportanceSettings, defaults={"clip": 0.9, "kl_weight": 0.0})

A_LOL = _clipped(
    "a_lol", _GOOD, importance_weighted_nll, auto={"scores": 3, "unscored": 3, "rounds": 2}
)
A_LOL_SEQ = _clipped("a_lol_seq", _GOOD, partial(importance_weighted_nll, per_token=True))
A_LOL_KL = Method("a_lol_kl", _GOOD, weighted_nll, WeightedSettings, {"kl_weight": 0.2})
A_LOL_REF_FREE = Method(
    "a_lol_ref_free", _REF_FREE, weighted_nll, WeightedSettings, {"kl_weight": 0.0}
)
R_LOL = _clipped("r_lol", good_answers("reward"), importance_weighted_nll)
