"""Beam search, by transformers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from upweight.engine.base import Ids
from upweight.engine.feed import Feed, pad
from upweight.engine.plain import generate
from upweight.engine.sampler import Decoding, Sample


def beam_search(
    feed: Feed,
    prompts: Sequence[Ids],
    decoding: Decoding,
    stop_ids: Sequence[int],
    has_ended: Callable[[Ids], bool],
) -> list[Sample]:
    """The best answer for each prompt, without log-probs."""
    model = feed.model
    if model.config.is_encoder_decoder:
        unseen = torch.ones(len(prompts), device=model.device)
    else:
        unseen = (~pad(prompts, model.device)[1]).sum(1)
    penalize = partial(_penalize, unseen, decoding.repetition_penalty)

    def ban(_: Tensor, logprobs: Tensor) -> Tensor:
        return feed.allowed(logprobs).log_softmax(-1)

    answers = generate(
        feed,
        prompts,
        has_ended,
        processors=[ban, penalize] if feed.banned else [penalize],
        max_new_tokens=decoding.max_tokens,
        num_beams=decoding.beams,
        eos_token_id=list(stop_ids) or None,
    )
    samples = []
    for ids in answers:
        end = next((end for end in range(1, len(ids) + 1) if has_ended(ids[:end])), None)
        samples.append(Sample(ids[:end], stopped=end is not None))
    return samples


def _penalize(unseen: Tensor, penalty: float, sequences: Tensor, logprobs: Tensor) -> Tensor:
    """The repetition penalty, sparing each row's first `unseen` tokens.

    transformers' own counts padding as seen, which makes an answer depend on its batch.
    """
    unseen = unseen.repeat_interleave(len(sequences) // len(unseen))
    real = torch.arange(sequences.shape[1], device=sequences.device) >= unseen[:, None]
    seen = torch.zeros_like(logprobs).scatter_add_(1, sequences, real.to(logprobs.dtype)) > 0
    return torch.where(seen, logprobs * penalty, logprobs)
