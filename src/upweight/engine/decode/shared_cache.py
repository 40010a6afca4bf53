"""A decoding cache that holds each prompt's keys and values once for all its samples."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from upweight.engine.kernels.attention import Layer, additive, attend
from upweight.engine.packing import PackedRow

_LEAST_GROWTH = 64
"""Strips widen in leaps: each copies them, and a CPU compiles a kernel for each new shape."""


class SharedCache:
    """One strip a prompt: its own tokens, right-aligned, then a slot for each sample at each step.

    A mask keeps samples apart, so one product serves them all and reads every key once.
    """

    def __init__(self, row: PackedRow, lengths: Sequence[int], samples: int, steps: int) -> None:
        device = row.ids.device
        self._row = row
        self._samples = samples
        self._prompt_width = max(lengths)
        self._full_width = self._prompt_width + samples * steps
        self._width = self._widened(self._prompt_width)
        self._lengths = torch.tensor(lengths, device=device)
        self._keys: dict[int, Tensor] = {}  # by layer: [prompts, heads, width, size]
        self._values: dict[int, Tensor] = {}
        self._masks: dict[int | None, Tensor] = {}
        self._step = -1
        rows = torch.arange(len(lengths) * samples, device=device)
        self._prompt_of_row, self._sample_of_row = rows // samples, rows % samples

    def prefill(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The layout of the prompts' pass, which also stores their keys and values."""
        prompts = torch.repeat_interleave(self._lengths)
        slots = self._row.positions[0] + self._prompt_width - self._lengths[prompts]
        for store, new in ((self._keys, key), (self._values, value)):
            strips = new.new_zeros(len(self._lengths), len(new), self._width, new.shape[2])
            strips[prompts, :, slots] = new.transpose(0, 1)
            store[layer.index] = strips
        return self._row(layer, query, key, value)

    def advance(self, going_on: Tensor) -> Tensor:
        """Move to the next step with only these rows, and return their position ids."""
        self._step += 1
        self._masks.clear()
        self._prompt_of_row = self._prompt_of_row[going_on]
        self._sample_of_row = self._sample_of_row[going_on]
        prompts, renumbered = self._prompt_of_row.unique(return_inverse=True)
        # Dropping strips copies the rest, so wait until a quarter of them are idle.
        if len(prompts) <= 0.75 * len(self._lengths):
            self._prompt_of_row, self._lengths = renumbered, self._lengths[prompts]
            self._change(lambda strips: strips[prompts])
        if self._prompt_width + (self._step + 1) * self._samples > self._width:
            self._width = self._widened(self._width)
            self._change(lambda strips: pad(strips, (0, 0, 0, self._width - strips.shape[2])))
        return self._lengths[self._prompt_of_row] + self._step

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The layout of one step: each live row's newest token."""
        prompt, sample = self._prompt_of_row, self._sample_of_row
        start = self._prompt_width + self._step * self._samples
        keys, values = self._keys[layer.index], self._values[layer.index]
        keys[prompt, :, start + sample] = key.transpose(0, 1)
        values[prompt, :, start + sample] = value.transpose(0, 1)

        prompts, heads, _, size = keys.shape
        stack = len(query) // heads
        slots = query.new_zeros(prompts, heads, self._samples, stack, size)
        slots[prompt, :, sample] = query.transpose(0, 1).unflatten(1, (heads, stack))
        if layer.window not in self._masks:
            visible = self._visible(layer.window).repeat_interleave(stack, dim=1)
            self._masks[layer.window] = additive(visible, query.dtype)[:, None]
        output = attend(layer, slots.flatten(2, 3), keys, values, self._masks[layer.window])
        return output.unflatten(2, (-1, stack))[prompt, :, sample].flatten(1, 2).transpose(0, 1)

    def _widened(self, width: int) -> int:
        return min(width + max(_LEAST_GROWTH, self._samples, width // 8), self._full_width)

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        for store in (self._keys, self._values):
            for index, strips in store.items():
                store[index] = change(strips)

    def _visible(self, window: int | None) -> Tensor:
        """[prompts, samples, width]"""
        device = self._lengths.device
        offset = torch.arange(self._width, device=device) - self._prompt_width
        in_prompt = (offset < 0) & (offset >= -self._lengths[:, None, None])
        samples = torch.arange(self._samples, device=device)[:, None]
        age = self._step - torch.where(offset < 0, offset, offset // self._samples)
        visible = in_prompt | ((offset >= 0) & (age >= 0) & (offset % self._samples == samples))
        return visible if window is None else visible & (age < window)
