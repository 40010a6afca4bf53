"""A-LoL (Baheti et al., 2024) and its variants: imitate the answers that beat the baseline."""

from functools import partial

from upweight.losses.offline import importance_weighted_nll, weighted_nll
from upweight.methods.method import Method
from upweight.settings.losses import WeightedSettings
from upweight.sources.logs.source import good_answers

_GOOD = good_answers("advantage")
_variant = partial(Method, settings=WeightedSettings, defaults={"clip": 0.9, "kl_weight": 0.0})

A_LOL = _variant(
    "a_lol", _GOOD, importance_weighted_nll, auto={"scores": 3, "unscored": 3, "rounds": 2}
)
A_LOL_SEQ = _variant("a_lol_seq", _GOOD, partial(importance_weighted_nll, per_token=True))
A_LOL_KL = _variant("a_lol_kl", _GOOD, weighted_nll, defaults={"clip": 0.9, "kl_weight": 0.2})
A_LOL_REF_FREE = _variant(
    "a_lol_ref_free", good_answers("advantage", reference=False), weighted_nll
)
R_LOL = _variant("r_lol", good_answers("reward"), importance_weighted_nll)
