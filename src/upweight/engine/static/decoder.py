"""Decoding in a fixed number of slots, which finished rows hand on to waiting prompts."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from upweight.engine.base import Ids
from upweight.engine.causal import CausalEngine
from upweight.engine.choice import FAST_VISION
from upweight.engine.collator import Collator
from upweight.engine.head import LMHead
from upweight.engine.joined import fixed_weights
from upweight.engine.kernels.attention import PackedAttention
from upweight.engine.kernels.devices import kernels_for
from upweight.engine.sampler import Rollout, Sampler, SamplingParams, require_finite
from upweight.engine.static.graphs import CheckedCapture, Step, capture_on_cuda
from upweight.engine.static.step import STEPS_PER_SYNC, DecodeStep

_FEWEST_SLOTS = 8
"""A step of fewer rows is no faster, and each new count costs a capture."""


@dataclass(frozen=True)
class StaticLimits:
    """The memory that one call of the static decoder may take."""

    slots: int
    prefill_tokens: int
    weight_bytes: int
    """For copies of the linear layers and of adapted experts."""


class StaticDecoder:
    """Decodes for a `CausalEngine` with fixed shapes, and on CUDA by replaying a graph."""

    def __init__(self, engine: CausalEngine, dtype: torch.dtype) -> None:
        self._engine, self._dtype = engine, dtype
        self._device = engine.collator.model.device
        self.capture = CheckedCapture(capture_on_cuda) if kernels_for(self._device).graphs else None

    def serves(self, prompts: Sequence[Ids], params: SamplingParams) -> bool:
        packs_images = self._engine.collator.model.config.model_type in FAST_VISION
        return params.beams == 1 and (packs_images or all(min(ids) >= 0 for ids in prompts))

    def decode(self, sampler: Sampler, limits: StaticLimits) -> None:
        """Fill all the sampler's rollouts."""
        head = LMHead.of(self._engine.collator, self._dtype)
        step = DecodeStep(self._backbone, head, sampler, min(limits.slots, len(sampler.rollouts)))
        slots = _Slots(self._engine, sampler, step, limits.prefill_tokens)
        backbone, device = self._engine.collator.backbone, self._device.type
        is_autocast = torch.is_autocast_enabled(device)
        # A graph must not point into autocast's cache.
        uncached = torch.autocast(device, self._dtype, is_autocast, cache_enabled=False)
        with fixed_weights(backbone, self._dtype, limits.weight_bytes), uncached:
            run: Step | None = None
            while slots.refill():
                if slots.shrink() or not run:
                    run = step  # This frees the last graph.
                    if self.capture and slots.outlasts_sync:
                        run = self.capture(step, step.state.tensors)
                steps = min(STEPS_PER_SYNC, slots.steps_left)
                for _ in range(steps):
                    run()
                slots.sync(steps)

    def _backbone(self, ids: Tensor, positions: Tensor, attention: PackedAttention) -> Tensor:
        # The base class's method: a vision collator would sync with the host to look for images.
        inputs = Collator.packed(self._engine.collator, ids)
        # Without a mask, GPT-2 reads the ids to warn of padding. The attention ignores it.
        inputs["attention_mask"] = torch.ones_like(ids)
        return self._engine.run(inputs, positions, attention).last_hidden_state[0]


class _Slots:
    """The host's side of decoding: which row is in which slot, and which rows wait."""

    def __init__(
        self, engine: CausalEngine, sampler: Sampler, step: DecodeStep, prefill_tokens: int
    ) -> None:
        self._engine, self._sampler, self._step = engine, sampler, step
        self._prefill_tokens = prefill_tokens
        self._count, samples = len(step.state.going), sampler.params.samples
        self._rollouts: dict[int, Rollout] = {}  # by slot
        # A prompt's rows start together, so that it is computed once, unless they are too many.
        self._waiting = deque(
            range(start, min(start + self._count, first + samples))
            for first in range(0, len(sampler.rollouts), samples)
            for start in range(first, first + samples, self._count)
        )

    @property
    def steps_left(self) -> int:
        """The most steps that any row in a slot still needs."""
        shortest = min(len(rollout.ids) for rollout in self._rollouts.values())
        return self._sampler.params.max_tokens - shortest

    @property
    def outlasts_sync(self) -> bool:
        """Whether decoding may outlast the next host sync."""
        return bool(self._waiting) or self.steps_left > STEPS_PER_SYNC

    def refill(self) -> bool:
        """Give free slots to waiting rows. False once all rows have ended."""
        free = [slot for slot in range(self._count) if slot not in self._rollouts]
        while self._can_start(free):
            starting: list[dict[int, int]] = []
            tokens = 0
            while self._can_start(free):
                tokens += len(self._prompt(self._waiting[0].start))
                if starting and tokens > self._prefill_tokens:
                    break
                starting.append({row: free.pop(0) for row in self._waiting.popleft()})
            self._start(starting)
        return bool(self._rollouts)

    def shrink(self) -> bool:
        """Halves the slots while the remaining rows fit in them. Returns whether it did."""
        count = self._count
        while not self._waiting and count // 2 >= max(len(self._rollouts), _FEWEST_SLOTS):
            count //= 2
        if count == self._count:
            return False
        kept = sorted(range(self._count), key=lambda slot: slot not in self._rollouts)[:count]
        self._step.keep(kept)
        self._rollouts = dict(enumerate(map(self._rollouts.__getitem__, sorted(self._rollouts))))
        self._count = count
        return True

    def sync(self, steps: int) -> None:
        """The host sync: reads the last steps' tokens, and frees the slots of finished rows."""
        state = self._step.state
        records = state.records[:, -steps:].mT.tolist()
        for slot, rollout in list(self._rollouts.items()):
            if self._extend(rollout, *records[slot]):
                del self._rollouts[slot]
        if self._sampler.params.stop:  # The device knows only of stop tokens.
            state.going.copy_(torch.tensor([slot in self._rollouts for slot in range(self._count)]))

    def _can_start(self, free: Sequence[int]) -> bool:
        return bool(self._waiting) and len(self._waiting[0]) <= len(free)

    def _extend(
        self,
        rollout: Rollout,
        tokens: list[float],
        logprobs: list[float],
        entropies: list[float],
        values: list[float],
    ) -> bool:
        """Add a row's new tokens, up to its end. Returns whether it has ended."""
        sampler, start = self._sampler, len(rollout.ids)
        ids = rollout.ids + list(map(int, tokens[: sampler.params.max_tokens - start]))
        ends = range(start + 1, len(ids) + 1)
        end = next((end for end in ends if ids[end - 1] in sampler.stop_ids), len(ids))
        require_finite(logprobs[: end - start])
        # Stop strings need the tokenizer, so go token by token only once one is found.
        if stopped := sampler.has_ended(ids[:end], end - start):
            end = next(end for end in ends if sampler.has_ended(ids[:end]))
        rollout.ids, rollout.stopped = ids[:end], stopped
        rollout.logprobs += logprobs[: end - start]
        rollout.entropies += entropies[: end - start]
        rollout.values += values[: end - start] if sampler.value_head else []
        return rollout.stopped or end == sampler.params.max_tokens

    def _start(self, starting: Sequence[dict[int, int]]) -> None:
        """Prefill some prompts. For each, `starting` maps its rows to their slots."""
        engine, step = self._engine, self._step
        prompts = [self._prompt(min(rows)) for rows in starting]
        prefixes, slots = self._sampler.prefixes, [list(rows.values()) for rows in starting]
        packed = engine.prompt_row(prompts, prefixes)
        fill = step.cache.filling(packed, slots)
        hidden = engine.prefill(packed, fill, list(map(len, slots)), prefixes)
        slot_of = {row: slot for rows in starting for row, slot in rows.items()}
        step.state.start(slot_of, self._sampler, hidden)
        self._rollouts |= {slot: self._sampler.rollouts[row] for row, slot in slot_of.items()}

    def _prompt(self, row: int) -> Ids:
        return self._sampler.prompts[row // self._sampler.params.samples]
