"""Unsloth's model, under the TRL trainer that it patches."""

from unsloth import FastLanguageModel  # isort: skip (it patches what is imported after it)

from pathlib import Path

import peer_trl
import torch
import work
from meter import Meter
from work import Task


def run(task: Task, meter: Meter, folder: Path) -> None:
    checkpointing = "unsloth" if task.settings.get("gradient_checkpointing") else False
    model, _ = FastLanguageModel.from_pretrained(
        task.model,
        max_seq_length=task.lengths.prompt + task.lengths.answer,
        dtype=getattr(torch, task.dtype),
        load_in_4bit=False,
        use_gradient_checkpointing=checkpointing,
    )
    adapted = FastLanguageModel.get_peft_model(
        model,
        r=work.LORA_RANK,
        lora_alpha=work.LORA_ALPHA,
        use_gradient_checkpointing=checkpointing,
        random_state=0,
    )
    peer_trl.train(adapted, task, meter, folder)
