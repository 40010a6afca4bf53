"""Each method's class, by name."""

from typing import Any

from upweight.losses.offline import OBJECTIVES
from upweight.methods.base import Method
from upweight.methods.group_relative import GRPO, RLOO
from upweight.methods.ppo import PPO
from upweight.methods.preference import DPO, PRO
from upweight.methods.regression import Regression
from upweight.methods.reward_model import RewardModel
from upweight.methods.weighted import Weighted

METHODS: dict[str, type[Method[Any]]] = {
    **dict.fromkeys(OBJECTIVES, Weighted),
    "a_reg": Regression,
    "dpo": DPO,
    "pro": PRO,
    "reward_model": RewardModel,
    "ppo": PPO,
    "grpo": GRPO,
    "rloo": RLOO,
}
