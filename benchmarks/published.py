"""A-LoL's published loop, rendered plainly: padded batches of four, logits at every position,
and a second model that runs at every step.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import work
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from work import Pair

from upweight.training.order import shuffled_batch

MICRO_BATCH = 4


def a_lol(pairs: Sequence[Pair], _: Path) -> Callable[[], float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(work.MODEL)
    base, reference = (
        AutoModelForCausalLM.from_pretrained(work.MODEL, dtype=torch.bfloat16).to(device)
        for _ in range(2)
    )
    lora = LoraConfig(r=work.LORA_RANK, lora_alpha=work.LORA_ALPHA, target_modules="all-linear")
    policy = get_peft_model(base, lora)
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, work.LEARNING_RATE, weight_decay=0)

    def padded(texts: list[str], side: str) -> tuple[Tensor, Tensor]:
        rows = [torch.tensor(ids, device=device) for ids in tokenizer(texts)["input_ids"]]
        masks = [torch.ones_like(row) for row in rows]
        return pad_sequence(rows, True, 0, side), pad_sequence(masks, True, 0, side)

    def loss(batch: Sequence[Pair]) -> Tensor:
        prompts = padded([pair.prompt for pair in batch], "left")
        answers = padded([pair.chosen + tokenizer.eos_token for pair in batch], "right")
        with torch.no_grad():
            reference_nll = _nll(reference, prompts, answers)
        nll = _nll(policy, prompts, answers)
        ratio = (reference_nll - nll.detach()).exp().clamp(1 - work.A_LOL_CLIP, 1 + work.A_LOL_CLIP)
        advantages = torch.tensor([pair.advantage for pair in batch], device=device)
        return (advantages * ratio * nll).sum() / work.A_LOL_BATCH

    def train() -> float:
        losses = []
        for step in range(len(pairs) // work.A_LOL_BATCH):
            # upweight's order, so that the two first losses can be compared.
            batch = [pairs[i] for i in shuffled_batch(len(pairs), work.A_LOL_BATCH, 0, step)]
            losses.append(0.0)
            for start in range(0, len(batch), MICRO_BATCH):
                part = loss(batch[start : start + MICRO_BATCH])
                part.backward()
                losses[-1] += part.item()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return losses[0]

    return train


def _nll(model: Any, prompts: tuple[Tensor, Tensor], answers: tuple[Tensor, Tensor]) -> Tensor:
    ids, mask = (torch.cat(sides, dim=1) for sides in zip(prompts, answers, strict=True))
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(
        input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False
    ).logits
    predicting = logits[:, prompts[0].shape[1] - 1 : -1].float()
    losses = cross_entropy(predicting.flatten(0, 1), answers[0].flatten(), reduction="none")
    return (losses.view_as(answers[1]) * answers[1]).sum(1)


if __name__ == "__main__":
    work.compete({"a_lol": a_lol})
