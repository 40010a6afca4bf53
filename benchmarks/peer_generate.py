"""Sampling with transformers' own `generate`, or with its continuous batching."""

from pathlib import Path

import peers
import torch
from meter import DEVICE, Meter
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig
from work import Task


def run(task: Task, meter: Meter, _: Path) -> None:
    model = peers.load(task)
    sampling = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=task.lengths.sampled,
        num_return_sequences=task.samples,
        eos_token_id=peers.NO_TOKEN,
        pad_token_id=0,
        **peers.own_settings(task),
    )
    prompts = sorted((list(pair.prompt_ids) for pair in task.pairs), key=len)
    if "continuous_batching" in task.settings:
        batching = ContinuousBatchingConfig(**peers.continuous_batching(task))
        answers = model.generate_batch(prompts, sampling, batching, progress_bar=False)
        meter.sampled_tokens = sum(len(answer.generated_tokens) for answer in answers.values())
        return
    size = task.settings.get("prompts_at_once", len(prompts))
    for start in range(0, len(prompts), size):
        rows = [torch.tensor(ids, device=DEVICE) for ids in prompts[start : start + size]]
        ids = pad_sequence(rows, True, 0, "left")
        mask = pad_sequence(list(map(torch.ones_like, rows)), True, 0, "left")
        with torch.inference_mode():
            whole = model.generate(ids, attention_mask=mask, generation_config=sampling)
        meter.sampled_tokens += whole[:, ids.shape[1] :].numel()
