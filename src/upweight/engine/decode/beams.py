"""Beam search, by transformers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from upweight.engine.base import Ids
from upweight.engine.collator import Collator, pad
from upweight.engine.decode.sampler import Rollout, SamplingParams
from upweight.engine.plain import generate


def beam_search(
    collator: Collator,
    prompts: Sequence[Ids],
    decoding: SamplingParams,
    stop_ids: Sequence[int],
    has_ended: Callable[[Ids], bool],
) -> list[Rollout]:
    """The best answer for each prompt, without log-probs."""
    model = collator.model
    if model.config.is_encoder_decoder:
        unseen = torch.ones(len(prompts), device=model.device)
    else:
        unseen = (~pad(prompts, model.device)[1]).sum(1)
    penalize = partial(_penalize, unseen, decoding.repetition_penalty)

    def ban(_: Tensor, logprobs: Tensor) -> Tensor:
        return collator.allowed(logprobs).log_softmax(-1)

    answers = generate(
        collator,
        prompts,
        has_ended,
        processors=[ban, penalize] if collator.banned else [penalize],
        max_new_tokens=decoding.max_tokens,
        num_beams=decoding.beams,
        eos_token_id=list(stop_ids) or None,
    )
    samples = []
    for ids in answers:
        end = next((end for end in range(1, len(ids) + 1) if has_ended(ids[:end])), None)
        samples.append(Rollout(ids[:end], stopped=end is not None))
    return samples


def _penalize(unseen: Tensor, penalty: float, sequences: Tensor, logprobs: Tensor) -> Tensor:
    """The repetition penalty, sparing each row's first `unseen` tokens.

    transformers' own counts padding as seen, which makes an answer depend on its batch.
    """
    unseen = unseen.repeat_interleave(len(sequences) // len(unseen))
    real = torch.arange(sequences.shape[1], device=sequences.device) >= unseen[:, None]
    seen = torch.zeros_like(logprobs).scatter_add_(1, sequences, real.to(logprobs.dtype)) > 0
    return torch.where(seen, logprobs * penalty, logprobs)
