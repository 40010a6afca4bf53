"""A decoding cache that holds each prompt's keys and values once for all its samples."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from upweight.engine.kernels.attention import AttentionParams, additive_mask, attend
from upweight.engine.packing import PackedRow

_MIN_GROWTH = 64
"""Slots that the cache gains at a time. It grows seldom, because growing copies it, and a CPU
compiles a kernel for each new shape."""


class SharedCache:
    """The KV cache for sampling several completions of each prompt.

    Each prompt has one row: its own tokens, left-padded, then a slot for every sample at every
    step. A mask hides the samples from each other, so one matmul serves all of them and reads
    the prompt's keys once.
    """

    def __init__(self, row: PackedRow, samples: int, steps: int) -> None:
        device, lengths = row.ids.device, list(map(len, row.places))
        self._samples = samples
        self._prompt_width = max(lengths)
        self._full_width = self._prompt_width + samples * steps
        self._width = self._grown(self._prompt_width)
        self._lengths = torch.tensor(lengths, device=device)
        # Padding reads the first place, and is masked.
        padded = [np.pad(own, (max(lengths) - len(own), 0)) for own in row.places]
        self._sources = torch.from_numpy(np.stack(padded)).to(device)
        self._keys: dict[int, Tensor] = {}  # by layer: [prompts, heads, width, size]
        self._values: dict[int, Tensor] = {}
        self._masks: dict[int | None, Tensor] = {}
        self._places: dict[int, tuple[Tensor, Tensor]] = {}  # by the number of key heads
        self._step = -1
        rows = torch.arange(len(lengths) * samples, device=device)
        self._prompt_of_row, self._sample_of_row = rows // samples, rows % samples

    def fill(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Cache the prompts' keys and values, during the pass over them."""
        for store, new in ((self._keys, key), (self._values, value)):
            cached = new.new_zeros(len(self._lengths), len(new), self._width, new.shape[2])
            cached[:, :, : self._prompt_width] = new[:, self._sources].transpose(0, 1)
            store[layer.index] = cached

    def advance(self, unfinished: Tensor) -> Tensor:
        """Move to the next step with only these rows, and return their position ids."""
        self._step += 1
        self._masks.clear()
        self._places.clear()
        self._prompt_of_row = self._prompt_of_row[unfinished]
        self._sample_of_row = self._sample_of_row[unfinished]
        prompts, renumbered = self._prompt_of_row.unique(return_inverse=True)
        # Dropping finished prompts copies the others, so wait until a quarter have finished.
        if len(prompts) <= 0.75 * len(self._lengths):
            self._prompt_of_row, self._lengths = renumbered, self._lengths[prompts]
            self._update(lambda cached: cached[prompts])
        if self._prompt_width + (self._step + 1) * self._samples > self._width:
            self._width = self._grown(self._width)
            self._update(lambda cached: pad(cached, (0, 0, 0, self._width - cached.shape[2])))
        return self._lengths[self._prompt_of_row] + self._step

    def __call__(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention for one decoding step, over each active sample's newest token."""
        keys, values = self._keys[layer.index], self._values[layer.index]
        prompts, heads, _, size = keys.shape
        repeats = len(query) // heads
        if heads not in self._places:
            self._places[heads] = self._places_of_rows(heads)
        in_cache, in_queries = self._places[heads]
        keys.view(-1, size).index_copy_(0, in_cache, key.transpose(0, 1).reshape(-1, size))
        values.view(-1, size).index_copy_(0, in_cache, value.transpose(0, 1).reshape(-1, size))

        queries = query.new_zeros(prompts * heads * self._samples, repeats * size)
        queries.index_copy_(0, in_queries, query.transpose(0, 1).reshape(-1, repeats * size))
        if layer.window not in self._masks:
            visible = self._visible(layer.window).repeat_interleave(repeats, dim=1)
            self._masks[layer.window] = additive_mask(visible, query.dtype)[:, None]
        mask = self._masks[layer.window]
        output = attend(layer, queries.view(prompts, heads, -1, size), keys, values, mask)
        output = output.reshape(queries.shape).index_select(0, in_queries)
        return output.view(-1, len(query), size).transpose(0, 1)

    def _places_of_rows(self, heads: int) -> tuple[Tensor, Tensor]:
        """Flat indices, in the cache and among the queries, of each active row's key heads."""
        of_prompt = torch.arange(heads, device=self._lengths.device)
        head, sample = (
            self._prompt_of_row[:, None] * heads + of_prompt,
            self._sample_of_row[:, None],
        )
        slot = self._prompt_width + self._step * self._samples + sample
        return (head * self._width + slot).flatten(), (head * self._samples + sample).flatten()

    def _grown(self, width: int) -> int:
        return min(width + max(_MIN_GROWTH, self._samples, width // 8), self._full_width)

    def _update(self, transform: Callable[[Tensor], Tensor]) -> None:
        for store in (self._keys, self._values):
            for index, cached in store.items():
                store[index] = transform(cached)

    def _visible(self, window: int | None) -> Tensor:
        """[prompts, samples, width]: the slots that each sample may attend to at this step."""
        device = self._lengths.device
        offset = torch.arange(self._width, device=device) - self._prompt_width
        in_prompt = (offset < 0) & (offset >= -self._lengths[:, None, None])
        samples = torch.arange(self._samples, device=device)[:, None]
        age = self._step - torch.where(offset < 0, offset, offset // self._samples)
        visible = in_prompt | ((offset >= 0) & (age >= 0) & (offset % self._samples == samples))
        return visible if window is None else visible & (age < window)
