"""From hidden states to the log-probs of completion tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from upweight.engine.base import CompletionStates
from upweight.engine.head import LMHead
from upweight.engine.kernels.devices import kernels_for
from upweight.engine.kernels.fusion import Fusion, fuses
from upweight.engine.kernels.matmul import fast_linear
from upweight.losses.kl import exact_entropy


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
        if isinstance(head, LMHead) and fuses(targets) and not needs_softmax:
            logprobs = _Logprobs.apply(head(states.hidden[span]), targets[span], temperature)
            return logprobs, None, None
        log_softmax = states.alignment.with_shared_end(_log_softmax(states, span, temperature))
        kl = None
        if reference:
            kl = reference.alignment.kl(log_softmax, _log_softmax(reference, span, temperature))
        logprobs = log_softmax.gather(1, targets[span, None])[:, 0]
        return logprobs, kl, exact_entropy(log_softmax) if entropy else None

    head = states.head
    needs_softmax = reference or entropy or states.alignment.ends
    if not isinstance(head, LMHead):
        return TokenScores(*score(slice(None)))
    size = head.chunk_tokens
    if not needs_softmax and (head.is_frozen_linear or not torch.is_grad_enabled()):
        pieces = zip(states.hidden.split(size), targets.split(size), strict=True)
        logprobs = [_FrozenHeadLogprobs.apply(*piece, head, temperature) for piece in pieces]
        return TokenScores(torch.cat(logprobs))
    chunks = [
        checkpoint(score, span, use_reentrant=False) if torch.is_grad_enabled() else score(span)
        for span in (slice(start, start + size) for start in range(0, len(targets) or 1, size))
    ]
    columns = zip(*chunks, strict=True)
    return TokenScores._make(None if parts[0] is None else torch.cat(parts) for parts in columns)


def _log_softmax(states: CompletionStates, span: slice, temperature: float) -> Tensor:
    head = states.head
    logits = head(states.hidden[span]) if isinstance(head, LMHead) else head[span]
    return _normalized(logits, temperature)


def _normalized(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def _in_place(
    logits: Tensor, targets: Tensor, temperature: float, needs_gradient: bool
) -> tuple[Tensor, ...]:
    """The targets' log-probs and, if needed, softmax minus one-hot, written over the logits."""
    size, logprobs = max(1, kernels_for(logits.device).softmax_logits // logits.shape[1]), []
    for rows, chosen in zip(logits.split(size), targets[:, None].split(size), strict=True):
        log_softmax = _normalized(rows, temperature)
        logprobs.append(log_softmax.gather(1, chosen))
        if needs_gradient:
            # expm1 stays exact where the target is nearly certain.
            rows.copy_(log_softmax.exp_().scatter_(1, chosen, logprobs[-1].expm1()))
    joined = torch.cat(logprobs)[:, 0]
    return (joined, logits) if needs_gradient else (joined,)


def _pointwise(
    logits: Tensor, targets: Tensor, temperature: float, needs_gradient: bool
) -> tuple[Tensor, ...]:
    """The same without indexing, so that a compiler need never store the logits in fp32."""
    log_softmax = _normalized(logits, temperature)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    logprobs = log_softmax.where(is_target, 0).sum(-1)
    if not needs_gradient:
        return (logprobs,)
    return logprobs, log_softmax.expm1().where(is_target, log_softmax.exp()).to(logits.dtype)


_target_logprobs = Fusion("log-softmax", _in_place, _pointwise)


class _Logprobs(torch.autograd.Function):
    """The targets' log-probs from a trained head's logits, which may be overwritten."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        logprobs, gradient = _target_logprobs(logits.detach(), targets, temperature, True)
        ctx.save_for_backward(gradient)
        ctx.temperature = temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        factor = (grad_outputs[0] / -ctx.temperature).to(gradient.dtype)
        return gradient * factor[:, None], None, None


class _FrozenHeadLogprobs(torch.autograd.Function):
    """Log-probs under a frozen head. Saves each token's gradient in place of its logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, head: LMHead, temperature: float
    ) -> Tensor:
        needs_gradient = ctx.needs_input_grad[0]
        logprobs, *gradient = _target_logprobs(head(hidden), targets, temperature, needs_gradient)
        if needs_gradient:
            ctx.save_for_backward(fast_linear(gradient[0].to(head.weight.dtype), head.weight.T))
            ctx.factor = -head.scale / temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden,) = ctx.saved_tensors
        return grad_hidden * (grad_outputs[0] * ctx.factor)[:, None], None, None, None
