"""The keys and values of the rows being decoded, in pages that rows share.

A row reads up to three pages: the opening of most prompts, the rest of its prompt, and its own
tokens. The readers of a page have adjacent slots, so one matmul reads it once for all of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from upweight.engine import tree
from upweight.engine.kernels.attention import AttentionParams
from upweight.engine.packing import Watcher
from upweight.engine.tree import Tokens

_LEAST_SAVING = 1 / 8
"""An opening gets a page if that saves this share of the prompts' tokens."""
_ALIGNMENT = 16
_LEAST_GROWTH = 32
"""Pages grow seldom, because that copies them, and a CPU compiles a kernel for each shape."""


@dataclass(frozen=True)
class Layout:
    """Where each prompt is cut into pages."""

    cuts: np.ndarray
    """[prompts, 4]: 0, and the ends of the opening, of the prompt's page and of the prompt."""

    @classmethod
    def of(cls, prompts: Sequence[Tokens], samples: int) -> Self:
        opening, lengths = tree.best_opening(prompts), np.array([*map(tree.length, prompts)])
        shared = np.array([tree.common_length(opening, prompt) for prompt in prompts])
        shared *= shared.sum() - tree.length(opening) >= _LEAST_SAVING * lengths.sum()
        return cls(np.stack([0 * shared, shared, lengths if samples > 1 else shared, lengths], 1))

    @property
    def opening(self) -> int:
        return int(self.cuts[:, 1].max())

    @property
    def rests(self) -> list[int]:
        """Each prompt's tokens after the opening."""
        return (self.cuts[:, 3] - self.cuts[:, 1]).tolist()


class PagedCache:
    """Has `groups` of `group_size` slots. The slots of a group hold answers to one prompt."""

    def __init__(
        self, layout: Layout, groups: int, group_size: int, max_tokens: int, device: torch.device
    ) -> None:
        self._layout, self._group_size = layout, group_size
        self._widths = np.diff(layout.cuts).max(0).tolist()
        self._own_prompt, self._max_tokens = self._widths[-1], max_tokens
        self.levels = [level for level in (0, 1) if self._widths[level]] + [2]
        self.cuts = torch.zeros(groups * group_size, 4, dtype=torch.long, device=device)
        """Those of each slot's prompt."""
        self.pages: dict[int, list[Tensor]] = {}
        """By layer and level, as [keys and values, heads, pages, tokens, size]."""

    def reserve(self, tokens: int) -> None:
        """Make room for answers of this length."""
        if self._own_prompt + tokens > self._widths[-1]:
            width = self._own_prompt + tokens
            width = min(width + max(_LEAST_GROWTH, width // 8), self._own_prompt + self._max_tokens)
            self._widths[-1] = width + -width % _ALIGNMENT
            for pages in self.pages.values():
                pages[-1] = pad(pages[-1], (0, 0, 0, self._widths[-1] - pages[-1].shape[3]))

    def filling(self, prompt_of: Mapping[int, int], places: Sequence[np.ndarray]) -> Watcher:
        """Writes a prompt into each of these groups, during the pass that holds it at `places`."""
        cuts, size, device = self._layout.cuts[[*prompt_of.values()]], self._group_size, self.device
        slots = np.add.outer(size * np.array([*prompt_of]), np.arange(size))
        self.cuts[slots.flatten().tolist()] = torch.from_numpy(cuts.repeat(size, 0)).to(device)
        longest = int(cuts[:, 1].argmax())
        by_level = [
            [(0, longest)],
            [(group, prompt) for prompt, group in enumerate(prompt_of)],
            [(slot, prompt) for prompt, own in enumerate(slots) for slot in own],
        ]

        def copies(level: int) -> Tensor:
            """The page, the column and the place of each token."""
            found = []
            for page, prompt in by_level[level]:
                own = places[prompt][slice(*cuts[prompt, level : level + 2])]
                found.append(np.stack([np.full_like(own, page), np.arange(len(own)), own]))
            return torch.from_numpy(np.concatenate(found, axis=1)).to(device)

        indices = list(map(copies, self.levels))

        def fill(layer: AttentionParams, _: Tensor, key: Tensor, value: Tensor) -> None:
            if layer.index not in self.pages:
                self.pages[layer.index] = [self._empty(level, key) for level in self.levels]
            for pages, (page, column, place) in zip(self.pages[layer.index], indices, strict=True):
                pages[0][:, page, column], pages[1][:, page, column] = (
                    key[:, place],
                    value[:, place],
                )

        return fill

    def keep(self, groups: Sequence[int]) -> Tensor:
        """Drop all other groups. Returns the slots that are left."""
        kept = torch.tensor(groups, device=self.device)
        slots = torch.arange(len(self.cuts), device=self.device).view(-1, self._group_size)
        by_level = None, kept, slots[kept].flatten()
        for pages in self.pages.values():
            for at, level in enumerate(self.levels):
                if (index := by_level[level]) is not None:
                    pages[at] = pages[at].index_select(2, index)
        self.cuts = self.cuts[by_level[2]]
        return by_level[2]

    def visible(self, positions: Tensor, window: int | None) -> Tensor:
        """[slots, the tokens of all levels]: what the token at each slot's position may read."""
        found = []
        for level in self.levels:
            at = self.cuts[:, level, None] + torch.arange(self._widths[level], device=self.device)
            ends = self.cuts[:, level + 1] if level < 2 else positions + 1
            is_held = at < ends[:, None]
            found.append(is_held & (at > positions[:, None] - window) if window else is_held)
        return torch.cat(found, dim=1)

    @property
    def device(self) -> torch.device:
        return self.cuts.device

    def _empty(self, level: int, key: Tensor) -> Tensor:
        pages = (1, len(self.cuts) // self._group_size, len(self.cuts))[level]
        return key.new_zeros(2, len(key), pages, self._widths[level], key.shape[2])
