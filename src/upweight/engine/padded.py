"""For models that cannot be packed: their own forward pass, with the head at answer tokens only."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from upweight.data.records import Group
from upweight.engine.base import CompletionStates
from upweight.engine.collator import Collator
from upweight.engine.head import LMHead
from upweight.engine.plain import PlainEngine, last_states, scoring_inputs

_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_SOFTCAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_PROBE = (Group([1, 2], [[3, 1, 2]]), Group([3], [[2, 1]]))

log = logging.getLogger(__name__)


class LogitTransform(NamedTuple):
    """What a forward pass does besides multiplying the last states by the head's weight."""

    scale: float = 1.0
    softcap: float | None = None


class PaddedEngine(PlainEngine):
    """The plain engine, without logits at prompts and padding.

    Given the model's `transform`, it leaves the head to an `LMHead`, which works in chunks.
    Otherwise the model's own head gets the answers' states, all at once.
    """

    def __init__(
        self,
        collator: Collator,
        dtype: torch.dtype,
        transform: LogitTransform | None,
        router_loss: bool = False,
    ) -> None:
        super().__init__(collator, router_loss)
        self.transform = transform
        self._dtype = dtype

    def completion_states(self, groups: Sequence[Group]) -> CompletionStates:
        inputs, scored = scoring_inputs(self.collator, groups)

        def select(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            return args[0][:1, :1].detach() if self.transform else args[0][scored][None]

        with self._model.get_output_embeddings().register_forward_pre_hook(select):
            output, router_loss = self._forward(inputs, scored)
        hidden = last_states(self._model, output)[scored]
        if self.transform is None:
            return CompletionStates(hidden, self.collator.suppress(output.logits[0]), router_loss)
        head = replace(LMHead.of(self.collator, self._dtype), **self.transform._asdict())
        return CompletionStates(hidden, head, router_loss)


def padded_engine(collator: Collator, dtype: torch.dtype, router_loss: bool) -> PlainEngine:
    """The fastest of the padded engines that one short pass shows to give the model's logits."""
    model = collator.model
    if model.device.type == "meta":  # There are no values to check, and only memory is counted.
        transform = LogitTransform() if _is_linear(model.get_output_embeddings()) else None
        return PaddedEngine(collator, dtype, transform, router_loss)
    try:
        with torch.no_grad(), torch.autocast(model.device.type, dtype, dtype != torch.float32):
            probe = _Probe.run(collator)
    except Exception as error:  # An unusual model can fail the probe in any way.
        log.info("Computing logits at every position, which takes more memory: %r", error)
        return PlainEngine(collator, router_loss)
    if (transform := probe.transform(model)) is None:
        log.info("This model's vocabulary head cannot run in chunks, which takes more memory.")
    return PaddedEngine(collator, dtype, transform, router_loss)


class _Probe(NamedTuple):
    """A pass in which the head's output was replaced, to show what the model does to it.

    Real logits would not do: they may be too small for a cap to change them.
    """

    hidden: Tensor
    head_input: Tensor
    head_output: Tensor
    logits: Tensor

    @classmethod
    def run(cls, collator: Collator) -> "_Probe":
        model, calls = collator.model, []
        inputs, scored = scoring_inputs(collator, _PROBE)

        def substitute(_: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
            shape = int(scored.sum()), output.shape[-1]
            steps = torch.arange(shape[0] * shape[1], device=output.device).view(shape)
            # Powers of two of both signs, from 1/64 to 1,024, which every precision holds.
            calls.append((args[0][scored], 2.0 ** (steps % 17 - 6) * (1 - steps % 2 * 2)))
            return calls[-1][1][None].clone()

        with model.get_output_embeddings().register_forward_hook(substitute):
            output = model(**inputs)
        if len(calls) != 1 or output.logits.shape[:-1] != (1, *calls[0][0].shape[:-1]):
            raise ValueError("the head is not applied once to each position")
        return cls(last_states(model, output)[scored], *calls[0], output.logits[0])

    def transform(self, model: Any) -> LogitTransform | None:
        """The scale and soft cap, among those in the config, that reproduce the probe's logits."""
        layer, config = model.get_output_embeddings(), model.config.get_text_config(decoder=True)
        shapes = self.hidden.shape, self.logits.shape
        if not _is_linear(layer) or shapes != (self.head_input.shape, self.head_output.shape):
            return None
        named = _numbers(config, _SCALES)
        scales = [1.0, *named, *(1 / value for value in named), self.hidden.shape[1] ** -0.5]
        softcaps = [None, *_numbers(config, _SOFTCAPS)]
        bias = getattr(model, "final_logits_bias", 0)
        for before, after, softcap in product(scales, scales, softcaps):
            logits = after * self.head_output
            if softcap:
                logits = softcap * torch.tanh(logits / softcap)
            if _equal(self.head_input, before * self.hidden) and _equal(self.logits, logits + bias):
                found = LogitTransform(before * after, softcap)
                # `LMHead` adds a bias last.
                return found if layer.bias is None or (after, softcap) == (1, None) else None
        return None


def _numbers(config: Any, names: Sequence[str]) -> list[float]:
    values = (getattr(config, name, None) for name in names)
    return [value for value in values if isinstance(value, float | int) and value]


def _is_linear(layer: Any) -> bool:
    """PEFT's wrappers for trained tokens and trained copies show their effective weight."""
    inner = getattr(layer, "original_module", layer)
    return type(inner) is nn.Linear and (inner is layer or inner.bias is None)


def _equal(actual: Tensor, expected: Tensor) -> bool:
    """Up to rounding. Zeros would prove nothing."""
    tolerance = 4 * torch.finfo(actual.dtype).eps
    return bool(actual.any()) and torch.allclose(actual, expected.to(actual), tolerance, 1e-6)
