"""The methods by name: the settings that each takes, and its own defaults."""

from collections.abc import Mapping
from typing import Any, Literal

from upweight.settings.base import Settings
from upweight.settings.decoding import DecodingSettings, MetricSettings
from upweight.settings.methods import (
    OfflineSettings,
    OnlineSettings,
    PPOSettings,
    PreferenceSettings,
    RatioSettings,
    RolloutSettings,
)

MethodName = Literal[
    "auto", "a_reg",
    "nll", "wbc", "r_gold", "r_lol", "a_lol", "a_lol_ref_free", "a_lol_seq", "a_lol_kl",
    "dpo", "pro", "reward_model", "ppo", "grpo", "rloo",
]  # fmt: skip

_WEIGH_BY_REWARD = ("wbc", "r_gold", "r_lol")
_WEIGH_BY_ADVANTAGE = ("a_lol", "a_lol_ref_free", "a_lol_seq", "a_lol_kl", "a_reg")

_BY_REWARD = {"clip": 0.9, "kl_weight": 0.0, "sampling": "none"}
_BY_ADVANTAGE = _BY_REWARD | {"sampling": "good_priority"}
_GROUP_RELATIVE = {"clip": 0.2, "kl_weight": 0.0, "samples": 8, "rollout_epochs": 1}
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("nll", *_WEIGH_BY_REWARD), _BY_REWARD),
    **dict.fromkeys(("a_lol", "a_lol_ref_free", "a_lol_seq"), _BY_ADVANTAGE),
    "a_lol_kl": _BY_ADVANTAGE | {"kl_weight": 0.2},
    "a_reg": {"kl_weight": 0.05},
    "ppo": {"clip": 0.2, "kl_weight": 0.05, "samples": 1, "rollout_epochs": 2},
    "grpo": _GROUP_RELATIVE,
    "rloo": _GROUP_RELATIVE | {"kl_weight": 0.05},
}


_FAMILIES = {
    "auto": "auto",
    **dict.fromkeys(("dpo", "pro"), "preference"),
    "reward_model": "reward_model",
    **dict.fromkeys(("ppo", "grpo", "rloo"), "online"),
}


def _keys(*groups: type[Settings]) -> set[str]:
    return {key for group in groups for key in group.model_fields}


_FOR_POLICIES = _keys(DecodingSettings, MetricSettings) - {"seed"} | {
    *("reward", "prompt_template", "chat", "chat_template", "eval_temperature", "eval_samples")
}
_ONLINE = _FOR_POLICIES | _keys(RatioSettings, RolloutSettings, OnlineSettings)
_OFFLINE = _FOR_POLICIES | _keys(RatioSettings, OfflineSettings)
_ONLY_PUBLISHED = {"clip", "sampling", "shrink_steps", "kl_estimator", "refresh_threshold"}
_TAKEN = {
    "auto": _FOR_POLICIES | {"rounds"},
    "a_reg": _OFFLINE - _ONLY_PUBLISHED,
    "nll": _OFFLINE - {"rounds"},
    "dpo": _FOR_POLICIES | {"reference", "beta", "reference_free"},
    "pro": _FOR_POLICIES | {"sft_weight"},
    "reward_model": {"reward_loss"},
    "ppo": _ONLINE | _keys(PPOSettings),
    "grpo": _ONLINE,
    "rloo": _ONLINE,
}
_NOT_FOR_ALL = _ONLINE | _OFFLINE | _keys(PPOSettings, PreferenceSettings)


def defaults_of(method: str, rounds: object = None) -> dict[str, Any]:
    """For settings that were left unset."""
    defaults = dict(_DEFAULTS.get(method, {}))
    if rounds and method != "auto":
        # Rounds pass over the same answers often, so a_reg comes nearer to its point of rest.
        defaults |= {"samples": 2} | ({"kl_weight": 0.1} if method == "a_reg" else {})
    return defaults


def weight_of(method: str) -> Literal["one", "reward", "advantage"]:
    """What an offline method weighs an answer by."""
    if method in _WEIGH_BY_ADVANTAGE:
        return "advantage"
    return "reward" if method in _WEIGH_BY_REWARD else "one"


def family_of(method: str) -> str:
    return _FAMILIES.get(method, "offline")


def refused_keys(method: str, rounds: object = None) -> set[str]:
    """The settings that would have no effect on this method. For auto: on one that it may pick."""
    taken = _TAKEN.get(method, _OFFLINE)
    return (
        _NOT_FOR_ALL - taken - (_keys(RolloutSettings) if rounds and "rounds" in taken else set())
    )


def taken_by(method: object, values: Mapping[str, Any], rounds: object = None) -> dict[str, Any]:
    """`values` without the settings that are only for other methods."""
    refused = refused_keys(str(method or "auto"), rounds or values.get("rounds"))
    return {key: value for key, value in values.items() if key not in refused}
