"""From hidden states to the log-probs of completion tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from upweight.engine.base import CompletionStates
from upweight.engine.head import LMHead
from upweight.engine.kernels.matmul import fast_linear
from upweight.losses.kl import exact_entropy, exact_kl

_CACHED_LOGITS = 2**19
"""This many logits fit in a CPU's cache, where they stay through the steps of a softmax."""


class TokenScores(NamedTuple):
    """What one pass over the logits gives, as one value for each token."""

    logprobs: Tensor
    kl: Tensor | None = None
    """The exact KL from the reference, if one was given."""
    entropy: Tensor | None = None


def token_scores(
    states: CompletionStates,
    targets: Tensor,
    temperature: float,
    reference: CompletionStates | None,
    entropy: bool = False,
) -> TokenScores:
    """No more than one chunk of logits is alive at a time, in either pass."""

    def score(span: slice) -> tuple[Tensor, Tensor | None, Tensor | None]:
        log_softmax = _log_softmax(states, span, temperature)
        kl = _kl(log_softmax, _log_softmax(reference, span, temperature)) if reference else None
        logprobs = log_softmax.gather(1, targets[span, None])[:, 0]
        return logprobs, kl, exact_entropy(log_softmax) if entropy else None

    head = states.head
    if not isinstance(head, LMHead):
        return TokenScores(*score(slice(None)))
    size = head.chunk_tokens
    if not (reference or entropy) and (head.is_frozen_linear or not torch.is_grad_enabled()):
        pieces = zip(states.hidden.split(size), targets.split(size), strict=True)
        logprobs = [_FrozenHeadLogprobs.apply(*piece, head, temperature) for piece in pieces]
        return TokenScores(torch.cat(logprobs))
    chunks = [
        checkpoint(score, span, use_reentrant=False) if torch.is_grad_enabled() else score(span)
        for span in (slice(start, start + size) for start in range(0, len(targets) or 1, size))
    ]
    columns = zip(*chunks, strict=True)
    return TokenScores._make(None if parts[0] is None else torch.cat(parts) for parts in columns)


def _kl(policy: Tensor, reference: Tensor) -> Tensor:
    """Models with one tokenizer may pad their vocabularies to different sizes."""
    return exact_kl(policy[:, : reference.shape[1]], reference[:, : policy.shape[1]])


def _log_softmax(states: CompletionStates, span: slice, temperature: float) -> Tensor:
    head = states.head
    return _normalized(
        head(states.hidden[span]) if isinstance(head, LMHead) else head[span], temperature
    )


def _normalized(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


class _FrozenHeadLogprobs(torch.autograd.Function):
    """Log-probs under a frozen head. Saves each token's gradient in place of its logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, head: LMHead, temperature: float
    ) -> Tensor:
        logits, logprobs = head(hidden), []
        size = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
        for rows, chosen in zip(logits.split(size), targets[:, None].split(size), strict=True):
            log_softmax = _normalized(rows, temperature)
            logprobs.append(log_softmax.gather(1, chosen))
            if ctx.needs_input_grad[0]:
                # Softmax minus one-hot. expm1 stays exact where the target is nearly certain.
                rows.copy_(log_softmax.exp_().scatter_(1, chosen, logprobs[-1].expm1()))
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(fast_linear(logits.to(head.weight.dtype), head.weight.T))
            ctx.factor = -head.scale / temperature
        return torch.cat(logprobs)[:, 0]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden,) = ctx.saved_tensors
        return grad_hidden * (grad_outputs[0] * ctx.factor)[:, None], None, None, None
