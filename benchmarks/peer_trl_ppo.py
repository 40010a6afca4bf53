"""The PPO trainer of TRL 1.12, the last release that had one."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import peers
import torch
import work
from datasets import Dataset
from meter import Meter
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer
from trl.experimental.ppo import PPOConfig, PPOTrainer
from work import Task


class Critic(nn.Module):
    """A trunk and a value head that starts at zero, as upweight's separate critic does."""

    base_model_prefix = "trunk"

    def __init__(self, trunk: Any) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = nn.Linear(trunk.config.hidden_size, 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def score(self, hidden: Tensor) -> Tensor:
        return self.head(hidden.float())


class FunctionReward(nn.Module):
    """TRL takes only a reward model. This one costs what upweight's reward function costs."""

    base_model_prefix = "trunk"

    def __init__(self, answer_tokens: int, watch: Callable[[Tensor], object]) -> None:
        super().__init__()
        self._answer_tokens, self._watch = answer_tokens, watch

    def trunk(self, input_ids: Tensor, **_: Any) -> Any:
        return SimpleNamespace(hidden_states=[input_ids])

    def score(self, ids: Tensor) -> Tensor:
        answers = ids[:, -self._answer_tokens :]
        self._watch(answers)
        rewards = torch.tensor(work.id_reward(answers.tolist()), device=ids.device)
        return rewards[:, None, None].expand(*ids.shape, 1)


def run(task: Task, meter: Meter, folder: Path) -> None:
    def count(answers: Tensor) -> None:
        meter.sampled_tokens += answers.numel()

    config = ppo_config(task.updates, task.lengths.sampled, **peers.trainer_arguments(task, folder))
    ppo_trainer(
        config,
        AutoTokenizer.from_pretrained(task.model),
        peers.adapted(peers.load(task)),
        Critic(peers.adapted(peers.load(task, AutoModel))),
        FunctionReward(task.lengths.sampled, count),
        [pair.prompt_ids for pair in task.pairs for _ in range(task.samples)],
    ).train()


def ppo_config(epochs: int, answer_tokens: int, **arguments: Any) -> PPOConfig:
    return PPOConfig(
        num_train_epochs=1,
        num_ppo_epochs=epochs,
        response_length=answer_tokens,
        temperature=1.0,
        cliprange=work.PPO_CLIP,
        cliprange_value=work.PPO_CLIP,
        kl_coef=work.PPO_KL_WEIGHT,
        vf_coef=work.PPO_VALUE_WEIGHT,
        lam=work.PPO_LAMBDA,
        num_sample_generations=0,
        **arguments,
    )


def ppo_trainer(
    config: PPOConfig, tokenizer: Any, policy: Any, critic: Critic, reward: Any, prompts: list[Any]
) -> PPOTrainer:
    """For one rollout of all the prompts."""
    tokenizer.add_special_tokens({"pad_token": "[PADDING]"})  # TRL masks by the token's value.
    tokenizer.padding_side = "left"
    rows = [{"input_ids": ids} for ids in prompts]
    trainer = PPOTrainer(config, tokenizer, policy, None, reward, Dataset.from_list(rows), critic)
    # On a loader's last batch, accelerate would make an update of every micro-batch.
    trainer.dataloader = [trainer.data_collator(rows)]
    return trainer
