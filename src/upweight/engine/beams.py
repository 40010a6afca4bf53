"""Beam search, by transformers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from upweight.engine.base import Ids
from upweight.engine.collator import Collator
from upweight.engine.plain import generate
from upweight.engine.sampler import Rollout, SamplingParams, penalized, require_finite


def beam_search(
    collator: Collator,
    prompts: Sequence[Ids],
    params: SamplingParams,
    stop_ids: Sequence[int],
    spare_ids: Tensor | None,
    has_ended: Callable[[Ids], bool],
) -> list[Rollout]:
    """The best completion for each prompt, without log-probs."""
    is_causal = not collator.model.config.is_encoder_decoder
    start = max(map(len, prompts)) if is_causal else 1
    probe = torch.zeros(1, device=collator.model.device)  # Keeps any NaN until the search is over.

    def process(sequences: Tensor, logprobs: Tensor) -> Tensor:
        probe.add_(logprobs[:, 0].sum())
        if collator.suppressed_tokens:
            logprobs = collator.suppress(logprobs).log_softmax(-1)
        if spare_ids is not None:
            logprobs = logprobs.index_fill(1, spare_ids, -torch.inf).log_softmax(-1)
        if params.repetition_penalty == 1:
            return logprobs
        # transformers' own penalty counts padding as seen, so a result would depend on its batch.
        seen = (
            [*(prompts[row // params.beams] if is_causal else ()), *ids]
            for row, ids in enumerate(sequences[:, start:].tolist())
        )
        return penalized(logprobs, seen, params.repetition_penalty)

    options = {"max_new_tokens": params.max_tokens, "eos_token_id": list(stop_ids) or None}
    rollouts = []
    for ids in generate(collator, prompts, has_ended, process, num_beams=params.beams, **options):
        end = next((end for end in range(1, len(ids) + 1) if has_ended(ids[:end])), None)
        rollouts.append(Rollout(ids[:end], stopped=end is not None))
    require_finite(probe.tolist())
    return rollouts
