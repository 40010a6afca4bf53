"""Checkpoints of earlier formats, as today's."""

from typing import Any

import torch

from upweight.data.records import Group
from upweight.training.experience import Experience


def from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 2 renamed some keys, and gave sampled completions their loss masks."""
    trainer, loader = saved.pop("standing"), saved.pop("method")
    trainer |= {"global_step": trainer.pop("step"), "best_score": trainer.pop("best_merit")}
    if "rounds" in loader:
        loader["reference_score"] = loader.pop("reference_merit", None)
        rounds = loader["rounds"]
        rounds["loss_mask"] = torch.ones_like(rounds["ids"], dtype=torch.bool)
        rounds["stopped"] = torch.ones_like(rounds["rewards"], dtype=torch.bool)  # not read again
    if "groups" in loader:
        loader["groups"] = [[_experience(**one) for one in group] for group in loader["groups"]]
    return saved | {"trainer": trainer, "rewards": loader.pop("rewards"), "loader": loader}


def _experience(prompt: list[int], ids: list[int], logprobs: Any, rewards: Any, **same: Any) -> Any:
    own = {"sampled_logprobs": logprobs, "token_rewards": rewards, "rewards": rewards.sum()[None]}
    return Experience(Group(prompt, [ids]), **own, **same).stored()
