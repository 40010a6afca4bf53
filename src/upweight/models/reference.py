"""The frozen model that a policy is compared with."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from functools import partial

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.kernels.lora import is_idle, skipping
from upweight.engine.trunks import with_other_weights
from upweight.models.fingerprint import fingerprint
from upweight.models.layers.adapters import trainable
from upweight.models.policy import Policy
from upweight.runtime.cache import Cache, digest
from upweight.runtime.progress import progress
from upweight.runtime.shards import Stored, is_sharded, local, part_of

_CACHED_AT_ONCE = 256


class Reference:
    """The policy as it was at some step, or a separate model.

    For the policy at a step, only its trainable weights are kept, and swapped in during use, so
    with LoRA the base model is shared. Nothing is loaded until it is needed.
    """

    def __init__(
        self,
        policy: Policy,
        weights_at: Callable[[int], Mapping[str, Stored]],
        load_separate: Callable[[], Policy] | None = None,
    ) -> None:
        self._policy = policy
        self._weights_at = weights_at
        self._load_separate = load_separate
        self._separate: Policy | None = None
        self._weights: dict[str, Tensor] = {}
        self._idle: list[LoraLayer] = []
        self.step: int | None = None if load_separate else 0
        """The step whose weights it has, or None for a separate model."""

    def move_to(self, step: int | None) -> None:
        self.release()
        self.step = step

    def release(self) -> None:
        had_model, self._separate, self._weights = bool(self._separate), None, {}
        if had_model:
            gc.collect()  # Fused layers hold reference cycles.

    @contextmanager
    def active(self) -> Iterator[Policy]:
        """The reference, without gradients. The policy must not be used meanwhile."""
        with torch.no_grad():
            if self.step is None:
                assert self._load_separate
                self._separate = self._separate or self._load_separate()
                yield self._separate
                return
            parameters = trainable(self._policy.model)
            is_new = not self._weights
            if is_new:
                stored = self._weights_at(self.step)
                self._weights = {name: part_of(stored[name], p) for name, p in parameters.items()}
            self._swap(parameters)
            try:
                if is_new:
                    layers = self._policy.model.modules()
                    self._idle = [m for m in layers if isinstance(m, LoraLayer) and is_idle(m)]
                with skipping(self._idle), with_other_weights(self):
                    yield self._policy
            finally:
                self._swap(parameters)

    def cached_logprobs(self, groups: Sequence[Group], cache: Cache) -> list[Tensor]:
        """Token log-probs of every completion, each computed once for all runs."""
        rows = [row for group in groups for row in group.split()]
        logprobs: list[Tensor] = []
        with self.active() as reference, progress("Reference log-probs", len(rows)) as advance:
            model = digest(fingerprint(reference), astuple(reference.alignment))
            for start in range(0, len(rows), _CACHED_AT_ONCE):
                stored = cache.fetch(
                    rows[start : start + _CACHED_AT_ONCE],
                    key=partial(_cache_key, model),
                    compute=lambda missing: [*map(_to_bytes, reference.host_logprobs(missing))],
                )
                logprobs += map(_from_bytes, stored)
                advance(len(stored))
        return logprobs

    def _swap(self, parameters: Mapping[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            other = self._weights[name]
            if is_sharded(parameter):  # FSDP gathers from memory that it has pointers into.
                self._weights[name] = local(parameter).clone()
                local(parameter).copy_(other)
            else:
                parameter.data, self._weights[name] = other, parameter.data


def _to_bytes(logprobs: Tensor) -> bytes:
    return logprobs.numpy().astype("<f4").tobytes()


def _from_bytes(stored: bytes) -> Tensor:
    return torch.tensor(np.frombuffer(stored, "<f4"))


def _cache_key(model: str, row: Group) -> str:
    ids = list(row.prompt), list(row.completions[0])
    return digest("logprob bytes", model, *ids, row.loss_masks, row.restarts)
