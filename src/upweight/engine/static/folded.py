"""Weights into which PEFT would fold an adapter at every step, folded once for all the steps."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from peft.tuners.lora import ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn

from upweight.engine.joined import overridden


@contextmanager
def folded_adapters(model: nn.Module, max_bytes: int) -> Iterator[None]:
    """Within this context no weight may change. Experts beyond `max_bytes` run as usual."""
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, TrainableTokensLayer):
                stack.enter_context(_folded_tokens(layer))
        for wrapper in _adapted_experts(model):
            max_bytes -= wrapper.get_param().nbytes
            if max_bytes >= 0:
                stack.enter_context(_folded_experts(wrapper))
        yield


def folded_bytes(model: nn.Module) -> int:
    """What copies of all the adapted experts take."""
    return sum(layer.get_param().nbytes for layer in _adapted_experts(model))


def _adapted_experts(model: nn.Module) -> list[Any]:
    wrappers = (layer for layer in model.modules() if isinstance(layer, ParamWrapper))
    return [layer for layer in wrappers if not (layer.merged or layer.disable_adapters)]


def _folded_tokens(layer: Any) -> AbstractContextManager[None]:
    embeddings = layer.get_merged_weights(layer.active_adapters)
    return overridden(layer, "get_merged_weights", lambda _: embeddings)


@contextmanager
def _folded_experts(layer: Any) -> Iterator[None]:
    weight = layer.get_param()
    # As PEFT's forward pass folds it, so that sampling and scoring round alike.
    with layer._activate_lora(layer.active_adapters):
        folded = getattr(layer.get_base_layer(), layer.parameter_name)
    frozen, weight.data = weight.data, folded
    try:
        with overridden(layer, "forward", layer.base_layer.__call__):
            yield
    finally:
        weight.data = frozen
