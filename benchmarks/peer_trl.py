"""TRL's supervised, DPO and GRPO trainers."""

from pathlib import Path
from typing import Any

import peers
import work
from datasets import Dataset
from meter import Meter
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from work import Pair, Task


class _TokenizedDPOTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset


def run(task: Task, meter: Meter, folder: Path) -> None:
    model = peers.load(task)
    train(peers.adapted(model) if task.lora else model, task, meter, folder)


def train(model: Any, task: Task, meter: Meter, folder: Path) -> None:
    parts = {"model": model, "processing_class": AutoTokenizer.from_pretrained(task.model)}
    arguments = {"max_steps": task.updates} | peers.trainer_arguments(task, folder)
    {"sft": _sft, "dpo": _dpo, "grpo": _grpo}[task.method](task, meter, parts, arguments).train()


def _sft(task: Task, meter: Meter, parts: dict[str, Any], arguments: dict[str, Any]) -> Any:
    # TRL averages over tokens, and upweight over answers.
    meter.loss_scales = [sum(len(p.chosen_ids) for p in b) / task.batch for b in task.batches]
    rows = [
        {
            "input_ids": [*pair.prompt_ids, *pair.chosen_ids],
            "labels": [-100] * len(pair.prompt_ids) + list(pair.chosen_ids),
        }
        for pair in _least_padded(task)
    ]
    config = SFTConfig(max_length=None, train_sampling_strategy="sequential", **arguments)
    return SFTTrainer(args=config, train_dataset=Dataset.from_list(rows), **parts)


def _dpo(task: Task, _: Meter, parts: dict[str, Any], arguments: dict[str, Any]) -> Any:
    columns = "prompt_ids", "chosen_ids", "rejected_ids"
    rows = [{name: getattr(pair, name) for name in columns} for pair in _least_padded(task)]
    config = DPOConfig(
        beta=work.DPO_BETA, max_length=None, train_sampling_strategy="sequential", **arguments
    )
    return _TokenizedDPOTrainer(args=config, train_dataset=Dataset.from_list(rows), **parts)


def _grpo(task: Task, meter: Meter, parts: dict[str, Any], arguments: dict[str, Any]) -> Any:
    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        meter.sampled_tokens += sum(map(len, completion_ids))
        return work.id_reward(completion_ids)

    if "continuous_batching" in task.settings:
        arguments["use_transformers_continuous_batching"] = True
        arguments["transformers_continuous_batching_config"] = peers.continuous_batching(task)
    config = GRPOConfig(
        num_generations=task.samples,
        max_completion_length=task.lengths.sampled,
        generation_kwargs={"eos_token_id": peers.NO_TOKEN},
        loss_type="dapo",
        beta=0.0,
        **arguments,
    )
    prompts = Dataset.from_list([{"prompt": pair.prompt} for pair in task.pairs])
    trainer = GRPOTrainer(reward_funcs=reward, args=config, train_dataset=prompts, **parts)
    trainer.eos_token_ids = [peers.NO_TOKEN]
    return trainer


def _least_padded(task: Task) -> list[Pair]:
    """Each update's examples by length, so that like ones share a micro-batch."""
    return [pair for batch in task.batches for pair in sorted(batch, key=lambda p: p.tokens)]
