"""Decoding in groups of slots, which finished prompts hand on to waiting ones."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from upweight.data.records import Group
from upweight.engine.batching import tree_batches
from upweight.engine.causal import CausalEngine
from upweight.engine.decode.cache import Layout, PagedCache
from upweight.engine.decode.graphs import CheckedCapture, Step
from upweight.engine.decode.step import DecodeStep
from upweight.engine.joined import fixed_weights, prepacked_linears
from upweight.engine.prefix_cache import Segment
from upweight.engine.sampler import STEPS_PER_READ, Sampler
from upweight.engine.tree import Tokens

_FEWEST_STATIC_SLOTS = 8
"""A graph of fewer rows is no faster, and each new count costs a capture."""
_SHARE_TO_REFILL = 1 / 8
"""A pass over prompts costs at least a step, so it waits until this share of groups is free."""


@dataclass(frozen=True)
class Limits:
    """The memory that one call of the decoder may take."""

    slots: int
    prefill_tokens: int
    weight_bytes: int
    """For the static mode's copies of the linear layers and of adapted experts."""


@dataclass
class Static:
    """The mode for GPUs: steps keep their shapes, and the host reads their tokens seldom."""

    capture: CheckedCapture | None = None


class Scheduler:
    """The host's side of one call: which row is in which slot, and which rows wait."""

    def __init__(
        self,
        engine: CausalEngine,
        sampler: Sampler,
        prompts: Sequence[Tokens],
        layout: Layout,
        limits: Limits,
        static: Static | None,
    ) -> None:
        self._engine, self._sampler, self._prompts = engine, sampler, prompts
        self._limits, self._static = limits, static
        samples, max_tokens = sampler.params.samples, sampler.params.max_tokens
        self._size = min(samples, limits.slots)
        # In this order, a prompt shares the most with the one before it.
        self._waiting = deque(
            range(prompt * samples, (prompt + 1) * samples)[start : start + self._size]
            for prompt in sorted(range(len(prompts)), key=prompts.__getitem__)
            for start in range(0, samples, self._size)
        )
        self._groups = min(limits.slots // self._size, len(self._waiting))
        cache = PagedCache(layout, self._groups, self._size, max_tokens, sampler.device)
        cache.reserve(max_tokens if static else 1)
        self._step = DecodeStep(engine, sampler, cache)
        self._rows: dict[int, int] = {}  # by slot
        self._last_prompt: Segment | None = None

    def decode(self) -> None:
        """Fill all the sampler's rollouts."""
        backbone, dtype = self._engine.collator.backbone, self._engine.dtype
        weights: AbstractContextManager[None]
        if self._static:
            weights = fixed_weights(backbone, dtype, self._limits.weight_bytes)
        else:
            self._refill()  # Whole prompts are faster before the weights are laid out for steps.
            weights = prepacked_linears(backbone, dtype, len(self._rows))
        run: Step | None = None
        with weights:
            while self._refill():
                if self._shrink() or not run:
                    run = None  # This frees the last graph.
                    run = self._runner()
                for _ in range(steps := self._steps_before_reading()):
                    run()
                self._read(steps)

    def _runner(self) -> Step:
        if not self._static:
            return self._step_unfinished
        if self._static.capture and (self._waiting or self._steps_left() > STEPS_PER_READ):
            return self._static.capture(self._step, self._step.state.tensors)
        return self._step

    def _step_unfinished(self) -> None:
        self._step.cache.reserve(max(self._lengths()))
        is_full = len(self._rows) == self._groups * self._size
        self._step(None if is_full else torch.tensor([*self._rows], device=self._sampler.device))

    def _lengths(self) -> list[int]:
        """Of the answers in the slots, as far as they were read."""
        return [len(self._sampler.rollouts[row].ids) for row in self._rows.values()]

    def _steps_left(self) -> int:
        return self._sampler.params.max_tokens - max(1, min(self._lengths()))

    def _steps_before_reading(self) -> int:
        if self._static:
            return min(STEPS_PER_READ, self._steps_left())
        return int(all(self._lengths()))  # A first token may already end its row.

    def _read(self, steps: int) -> None:
        """The host sync: reads the last steps' tokens, and frees the slots of finished rows."""
        state = self._step.state
        records = state.records[:, -steps - 1 :].tolist()
        for (slot, row), length in zip([*self._rows.items()], self._lengths(), strict=True):
            # A row that has just begun also has the token that its prompt gave.
            if self._sampler.extend(row, records[slot][bool(length) :]):
                del self._rows[slot]
        if self._sampler.params.stop:  # The device knows only of stop tokens.
            state.going.copy_(torch.tensor([slot in self._rows for slot in range(len(records))]))

    def _busy_groups(self) -> list[int]:
        return sorted({slot // self._size for slot in self._rows})

    def _shrink(self) -> bool:
        """Drops the empty groups once they are many. Returns whether it did."""
        busy, size = self._busy_groups(), self._size
        share, fewest = (0.5, _FEWEST_STATIC_SLOTS) if self._static else (0.75, 0)
        if self._waiting or len(busy) > share * self._groups or self._groups * size <= fewest:
            return False
        self._step.keep(busy)
        self._groups, first = len(busy), {group: new * size for new, group in enumerate(busy)}
        self._rows = {first[slot // size] + slot % size: row for slot, row in self._rows.items()}
        return True

    def _refill(self) -> bool:
        """Give free groups to waiting prompts. False once all rows have ended."""
        free = sorted(set(range(self._groups)).difference(self._busy_groups()))
        if len(free) < min(_SHARE_TO_REFILL * self._groups, len(self._waiting)):
            return True
        starting = [(group, self._waiting.popleft()) for group in free[: len(self._waiting)]]
        prompts = [Group(self._sampler.prompts[self._prompt_of(rows)], ()) for _, rows in starting]
        batches = tree_batches(prompts, self._limits.prefill_tokens, borrows=True)
        for batch in batches:
            is_last = batch is batches[-1] and not self._waiting
            self._start(dict(starting[index] for index in batch), is_last)
        return bool(self._rows)

    def _start(self, rows_of: Mapping[int, range], is_last: bool) -> None:
        """Run some prompts, each into its group."""
        prompt_of = {group: self._prompt_of(rows) for group, rows in rows_of.items()}
        prompts, prefixes = [self._prompts[i] for i in prompt_of.values()], self._sampler.prefixes
        row = self._engine.prompt_row(prompts, prefixes, self._last_prompt)
        # A cached prompt must not borrow from `_last_prompt`, which it would outlast.
        is_cached = prefixes and not self._last_prompt and prefixes.has_room(row.size)
        if is_cached or not is_last:
            row.keep(None if is_cached else prompts[-1])
        row.watcher = self._step.cache.filling(prompt_of, row.places)
        hidden = self._engine.prefill(row, list(map(len, rows_of.values())))
        if prefixes and is_cached:
            prefixes.segments.append(row.segment())
        elif not is_last:
            self._last_prompt = row.segment()
        started = {
            group * self._size + seat: number
            for group, rows in rows_of.items()
            for seat, number in enumerate(rows)
        }
        self._step.start([*started], [*started.values()], hidden)
        self._rows |= started

    def _prompt_of(self, rows: range) -> int:
        return rows.start // self._sampler.params.samples
