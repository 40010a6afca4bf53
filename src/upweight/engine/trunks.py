"""Openings that several micro-batches share, computed once for all of them.

In training, a trunk's keys and values are cut off from its graph, and gather the gradients of the
micro-batches. After the last of those, one backward pass takes the sum through the trunk.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.hardware import Hardware
from upweight.engine.prefix_cache import Segment
from upweight.engine.tree import Opening, Tokens, inputs_of, shared_openings

Compute = Callable[[Tokens, Sequence[Segment]], Segment]
"""Runs a model on an opening, given the segments of the openings that it extends."""

_PASS_OVERHEAD = 1 / 16
"""A pass of its own costs about as much as this share of a micro-batch."""

_current: ContextVar["Trunks | None"] = ContextVar("trunks", default=None)
_weights: ContextVar[Hashable] = ContextVar("weights", default=None)


@dataclass(frozen=True)
class _Trunk:
    segment: Segment
    cuts: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each tensor of its graph, with the leaf that stands in for it."""

    @classmethod
    def cut_off(cls, segment: Segment) -> Self:
        cuts = []

        def leaf(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            # In fp32, since many gradients are added up in it.
            cuts.append((tensor, tensor.detach().float().requires_grad_()))
            return cuts[-1][1]

        keys = {layer: leaf(tensor) for layer, tensor in segment.keys.items()}
        return cls(replace(segment, keys=keys, outputs=list(map(leaf, segment.outputs))), cuts)

    def backward(self) -> None:
        reached = [
            (end, leaf.grad.to(end.dtype)) for end, leaf in self.cuts if leaf.grad is not None
        ]
        if reached:
            torch.autograd.backward([end for end, _ in reached], [grad for _, grad in reached])


class Trunks:
    """A context for passes over `batches`, in order. Call `advance` after each.

    It serves every model that runs meanwhile, and costs nothing if none of them packs its rows.
    With `backward`, each batch's backward pass must come before its `advance`.
    """

    def __init__(
        self, hardware: Hardware, batches: Sequence[Iterable[Group]], backward: bool = False
    ) -> None:
        # Sharded processes must make equally many passes, so they share only within a batch.
        self._batches = () if hardware.sharded else batches
        self._budget = hardware.micro_batch_tokens
        self._backward, self._number = backward, 0
        self._by_model: dict[Hashable, dict[Opening, _Trunk]] = {}

    def __enter__(self) -> Self:
        self._outer = _current.set(self)
        return self

    def __exit__(self, *_: Any) -> None:
        _current.reset(self._outer)
        self._by_model.clear()

    @property
    def awaits_backward(self) -> bool:
        return any(trunk.cuts for trunks in self._by_model.values() for trunk in trunks.values())

    def advance(self, before_last: Callable[[], None] = lambda: None) -> None:
        """Let go of the trunks that no later batch needs, the outermost branches first.

        `before_last` is called before a backward pass that leaves no trunk waiting for one.
        """
        for trunks in self._by_model.values():
            for opening in [one for one in reversed(trunks) if one.last <= self._number]:
                if (trunk := trunks.pop(opening)).cuts and not self.awaits_backward:
                    before_last()
                trunk.backward()
        self._number += 1

    def segments(
        self, model: Hashable, sequences: Sequence[Tokens], compute: Compute
    ) -> list[Segment]:
        trunks = self._by_model.setdefault(model, {})
        for opening in self._openings.get(self._number, ()):
            if opening not in trunks and any(it.startswith(opening.tokens) for it in sequences):
                below = [trunks[one] for one in trunks if opening.tokens.startswith(one.tokens)]
                segment = compute(opening.tokens, [trunk.segment for trunk in below])
                trunks[opening] = _Trunk.cut_off(segment) if self._backward else _Trunk(segment)
        return [trunk.segment for trunk in trunks.values()]

    @cached_property
    def _openings(self) -> dict[int, list[Opening]]:
        """For each batch, those that last through it."""
        found: dict[int, list[Opening]] = {}
        if len(self._batches) > 1:
            shortest = max(1, int(_PASS_OVERHEAD * self._budget))
            inputs = list(map(inputs_of, self._batches))
            for opening in shared_openings(inputs, shortest, spare=self._budget):
                for number in range(opening.first, opening.last + 1):
                    found.setdefault(number, []).append(opening)
        return found


def shared_segments(
    engine: Hashable, sequences: Sequence[Tokens], compute: Compute
) -> list[Segment]:
    """What the sequences of the engine's present batch may borrow."""
    trunks, model = _current.get(), (engine, _weights.get(), torch.is_grad_enabled())
    return trunks.segments(model, sequences, compute) if trunks else []


@contextmanager
def with_other_weights(owner: Hashable) -> Iterator[None]:
    """Meanwhile a model holds `owner`'s weights, and so must not borrow from its own trunks."""
    outer = _weights.set(owner)
    try:
        yield
    finally:
        _weights.reset(outer)
