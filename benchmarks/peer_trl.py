"""TRL's side, without activation checkpointing, which is its default but costs it time."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import work
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer
from work import Pair


def dpo(pairs: Sequence[Pair], folder: Path, micro_batch: int) -> Callable[[], float]:
    rows = [
        {"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected}
        for pair in pairs[: work.DPO_PAIRS]
    ]
    config = DPOConfig(beta=work.DPO_BETA, **_common(folder, work.DPO_BATCH, micro_batch))
    dataset = Dataset.from_list(rows)
    return _timed(DPOTrainer(work.MODEL, args=config, train_dataset=dataset, peft_config=_lora()))


def grpo(pairs: Sequence[Pair], folder: Path, micro_batch: int) -> Callable[[], float]:
    config = GRPOConfig(
        num_generations=work.GRPO_SAMPLES,
        max_completion_length=work.GRPO_TOKENS,
        loss_type="dapo",
        beta=0.0,
        **_common(folder, work.GRPO_PROMPTS * work.GRPO_SAMPLES, micro_batch),
    )
    dataset = Dataset.from_list([{"prompt": pair.prompt} for pair in pairs[: work.GRPO_PROMPTS]])
    return _timed(GRPOTrainer(work.MODEL, work.vowel_share, config, dataset, peft_config=_lora()))


def _common(folder: Path, batch: int, micro_batch: int) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "model_init_kwargs": {"dtype": torch.bfloat16},
        "use_cpu": not torch.cuda.is_available(),
        "bf16": True,
        "activation_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "num_train_epochs": 1,
        "learning_rate": work.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _lora() -> LoraConfig:
    return LoraConfig(r=work.LORA_RANK, lora_alpha=work.LORA_ALPHA, target_modules="all-linear")


def _timed(trainer: Any) -> Callable[[], float]:
    def train() -> float:
        trainer.train()
        return trainer.state.log_history[0]["loss"]

    return train


if __name__ == "__main__":
    work.compete({"dpo": dpo, "grpo": grpo})
