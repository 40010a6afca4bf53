"""Groups laid out in one row without padding, each prompt once."""

import logging
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from upweight.data.records import Group
from upweight.engine.kernels import varlen
from upweight.engine.kernels.attention import Layer, additive, attend, prefers_products

_QUERY_BLOCK = 192

log = logging.getLogger(__name__)


class PackedRow:
    """prompt, answer, answer, ..., prompt, answer, ...

    An answer's last token predicts nothing, so it is left out. Each answer continues its
    prompt's positions, and sees that prompt and itself.
    """

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []
        predictors: list[int] = []
        # Per group: the length of its prompt, then of each answer.
        self._spans: list[list[int]] = []
        for prompt, completions, *_ in groups:
            ids += prompt
            positions += range(len(prompt))
            prompt_end = len(ids) - 1
            fed = [completion[:-1] for completion in completions]
            for answer in fed:
                predictors += [prompt_end, *range(len(ids), len(ids) + len(answer))]
                ids += answer
                positions += range(len(prompt), len(prompt) + len(answer))
            self._spans.append([len(prompt), *(len(answer) for answer in fed if answer)])
        self.ids = torch.tensor([ids], device=device)
        self.positions = torch.tensor([positions], device=device)
        self.predictors = torch.tensor(predictors, dtype=torch.long, device=device)
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if varlen.has_kernel(layer, query):
            heads = len(query), len(key), query.shape[2]
            if _kernel_agrees(query.device, query.dtype, heads, layer.window is not None):
                return self.sequences(layer, query, key, value)
        return self.by_sequence(layer, query, key, value)

    @cached_property
    def sequences(self) -> varlen.Sequences:
        return varlen.Sequences(self._spans, self.ids.device)

    def by_sequence(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        lengths = [length for spans in self._spans for length in spans]
        queries, keys, values = (part.split(lengths, dim=1) for part in (query, key, value))
        firsts = accumulate(map(len, self._spans), initial=0)
        outputs = []
        for prompt, spans in zip(firsts, self._spans, strict=False):
            outputs += self._causal(layer, queries[prompt], keys[prompt], values[prompt])
            for answer in range(prompt + 1, prompt + len(spans)):
                seen = (torch.cat([part[prompt], part[answer]], dim=1) for part in (keys, values))
                outputs += self._causal(layer, queries[answer], *seen)
        # Joined token by token, the order in which the next product reads them.
        return torch.cat([output.transpose(0, 1) for output in outputs]).transpose(0, 1)

    def _causal(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Causal attention for queries that are the last tokens of the keys' sequence."""
        whole = query.shape[1] == key.shape[1] and layer.window is None and layer.softcap is None
        if whole and not prefers_products(key):
            inputs = query[None], key[None], value[None]
            output = scaled_dot_product_attention(
                *inputs, is_causal=True, scale=layer.scale, enable_gqa=len(query) != len(key)
            )
            return [output[0]]
        outputs = []
        end = key.shape[1] - query.shape[1]
        # Blocks of queries skip most of the masked half of the score matrix.
        for block in query.split(_QUERY_BLOCK, dim=1):
            end += block.shape[1]
            stacked = block.reshape(len(key), -1, block.shape[2])
            mask = self._mask(block, end, layer.window, len(query) // len(key))
            seen = (key, value) if end == key.shape[1] else (key[:, :end], value[:, :end])
            outputs.append(attend(layer, stacked, *seen, mask).reshape(block.shape))
        return outputs

    def _mask(self, block: Tensor, keys: int, window: int | None, stack: int) -> Tensor:
        queries = block.shape[1]
        if (queries, keys, window) not in self._masks:
            places = torch.arange(keys, device=block.device)
            distance = places[-queries:, None] - places
            visible = (distance >= 0) & (distance < (window or keys))
            self._masks[queries, keys, window] = additive(visible, block.dtype).repeat(stack, 1)
        return self._masks[queries, keys, window]


@cache
@torch.no_grad()
def _kernel_agrees(
    device: torch.device, dtype: torch.dtype, heads: tuple[int, int, int], has_window: bool
) -> bool:
    """Builds of torch differ in their flash kernels, so each is first held to its plain twin."""
    row = PackedRow([Group([0] * 5, [[0] * 4, [0] * 3]), Group([0] * 2, [[0] * 7])], device)
    (queries, keys, size), draws = heads, torch.Generator().manual_seed(0)
    shapes = ((count, row.ids.shape[1], size) for count in (queries, keys, keys))
    inputs = [torch.randn(shape, generator=draws).to(device, dtype) for shape in shapes]
    layer = Layer(0, size**-0.5, 4 if has_window else None, None)
    try:
        if torch.allclose(
            row.sequences(layer, *inputs), row.by_sequence(layer, *inputs), atol=0.05
        ):
            return True
        problem = "it gives other numbers"
    except (RuntimeError, ValueError) as error:
        problem = str(error)
    log.info("Not using the variable-length attention kernel, which is faster: %s", problem)
    return False
