"""A-LoL's published loop, rendered plainly: padded batches of four, logits at every position,
and a second model that runs at every step.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peers
import torch
import work
from meter import DEVICE, Meter
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from work import Pair, Task

MICRO_BATCH = 4


def run(task: Task, _: Meter, __: Path) -> None:
    policy, reference = peers.adapted(peers.load(task)), peers.load(task)
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, task.learning_rate, weight_decay=0)
    size = task.settings.get("micro_batch", MICRO_BATCH)
    for batch in task.batches:
        for start in range(0, len(batch), size):
            (_loss(policy, reference, batch[start : start + size]) / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _loss(policy: Any, reference: Any, pairs: Sequence[Pair]) -> Tensor:
    prompts = _padded([pair.prompt_ids for pair in pairs], "left")
    answers = _padded([pair.chosen_ids for pair in pairs], "right")
    with torch.no_grad():
        reference_nll = _nll(reference, prompts, answers)
    nll = _nll(policy, prompts, answers)
    ratio = (reference_nll - nll.detach()).exp().clamp(1 - work.A_LOL_CLIP, 1 + work.A_LOL_CLIP)
    advantages = torch.tensor([pair.advantage for pair in pairs], device=DEVICE)
    return (advantages * ratio * nll).sum()


def _padded(rows: Sequence[Sequence[int]], side: str) -> tuple[Tensor, Tensor]:
    ids = [torch.tensor(row, device=DEVICE) for row in rows]
    masks = [torch.ones_like(row) for row in ids]
    return pad_sequence(ids, True, 0, side), pad_sequence(masks, True, 0, side)


def _nll(model: Any, prompts: tuple[Tensor, Tensor], answers: tuple[Tensor, Tensor]) -> Tensor:
    ids, mask = (torch.cat(sides, dim=1) for sides in zip(prompts, answers, strict=True))
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(
        input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False
    ).logits
    predicting = logits[:, prompts[0].shape[1] - 1 : -1].float()
    losses = cross_entropy(predicting.flatten(0, 1), answers[0].flatten(), reduction="none")
    return (losses.view_as(answers[1]) * answers[1]).sum(1)
