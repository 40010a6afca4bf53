"""upweight's side, through its public functions. A baseline's older code runs it too."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import peft  # noqa: F401 (imported once by the worker, and not by each run)
import work
from meter import Meter
from work import Pair, Task

import upweight
from upweight.models.policy import Policy
from upweight.training.order import shuffled_batch

METHODS: dict[str, dict[str, Any]] = {
    "sft": {"method": "nll"},
    # A-LoL's loss and work, with the advantages given: neither side is timed on the value fit.
    "a_lol": {"method": "r_lol", "reward_scale": "none", "clip": work.A_LOL_CLIP},
    "dpo": {"method": "dpo", "beta": work.DPO_BETA},
    "grpo": {"method": "grpo", "kl_weight": 0},
    "ppo": {
        "method": "ppo",
        "clip": work.PPO_CLIP,
        "value_clip": work.PPO_CLIP,
        "kl_weight": work.PPO_KL_WEIGHT,
        "value_weight": work.PPO_VALUE_WEIGHT,
        "gae_lambda": work.PPO_LAMBDA,
        # As in TRL, which has no shared critic, no running statistics and no gradient clipping.
        "critic": "separate",
        "normalize_rewards": False,
        "max_grad_norm": 0,
    },
}


def run(task: Task, meter: Meter, folder: Path) -> None:
    sample, asked = Policy.sample, {tuple(pair.prompt_ids) for pair in task.pairs}

    def never_ends(policy: Policy, prompts: Sequence[Any], *args: Any, **options: Any) -> Any:
        if not asked.issuperset(map(tuple, prompts)):
            raise RuntimeError("upweight's prompts are not the tokens that its peer gets.")
        with patch.object(policy.codec, "stop_ids", frozenset()):
            groups = sample(policy, prompts, *args, **options)
        meter.sampled_tokens += sum(len(answer.ids) for group in groups for answer in group)
        return groups

    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps(_row(task.method, p)) + "\n" for p in _unshuffled(task)))
    common = {
        "model": task.model,
        "data": data,
        "dtype": task.dtype,
        "chat": False,  # The prompts have been through the template.
        "engine": "plain" if task.side == "plain" else "auto",
        "max_prompt_tokens": task.lengths.prompt,
        "max_completion_tokens": task.lengths.sampled
        if task.sampled_tokens
        else task.lengths.answer,
    }
    with patch.object(Policy, "sample", never_ends):
        if task.method == "sample":
            options = {"out": folder / "answers.jsonl", "samples": task.samples, "temperature": 1}
            upweight.generate(**common | options | task.settings)
        else:
            upweight.train(out=folder / "run", **common | _training(task) | task.settings)


def _training(task: Task) -> dict[str, Any]:
    options = METHODS[task.method] | {
        "steps": task.updates,
        "batch_size": task.batch,
        "lr": task.learning_rate,
        "schedule": "constant",
        "val": "none",
        "test": "none",
        "validations": 1,
        "lora_rank": work.LORA_RANK if task.lora else 0,
        "lora_alpha": work.LORA_ALPHA if task.lora else None,
        "quantize": "nf4" if task.nf4 else "none",
        "activation_checkpointing": False,
    }
    epochs = task.updates - task.warmup
    rollout = {"samples": task.samples, "rollout_size": task.batch, "rollout_epochs": epochs}
    return options | rollout | {"reward": work.id_reward} if task.sampled_tokens else options


def _row(method: str, pair: Pair) -> dict[str, Any]:
    answers = {
        "sft": {"completion": pair.chosen},
        "a_lol": {"completion": pair.chosen, "reward": pair.advantage},
        "dpo": {"chosen": pair.chosen, "rejected": pair.rejected},
    }
    return {"prompt": pair.prompt} | answers.get(method, {})


def _unshuffled(task: Task) -> Iterable[Pair]:
    """In the order that upweight's own shuffle turns into the peer's batches."""
    places = shuffled_batch(len(task.pairs), len(task.pairs), seed=0, step=0)
    by_place = dict(zip(places, task.pairs, strict=True))
    return map(by_place.get, sorted(places))
