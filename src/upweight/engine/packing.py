"""Groups laid out in one row without padding, each prompt once."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from upweight.data.records import Group
from upweight.engine.kernels import varlen
from upweight.engine.kernels.attention import AttentionParams, additive_mask, attend, prefers_matmul
from upweight.engine.kernels.transfer import upload

_QUERY_BLOCK = 192


class PackedRow:
    """A batch as one sequence, prompt, completion, completion, prompt, ..., and its attention.

    A completion's last token predicts nothing, so it is left out. Each completion continues its
    prompt's positions, and attends to that prompt and to itself.
    """

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []
        logit_indices: list[int] = []
        # Per group: the length of its prompt, then of each completion.
        self._spans: list[list[int]] = []
        self.sequences: list[tuple[range, range]] = []
        """For each completion, where its prompt lies in the row, and where it does."""
        for prompt, completions, *_ in groups:
            ids += prompt
            positions += range(len(prompt))
            prompt_end = len(ids) - 1
            prompt_span = range(len(ids) - len(prompt), len(ids))
            inputs = [completion[:-1] for completion in completions]
            for completion in inputs:
                span = range(len(ids), len(ids) + len(completion))
                logit_indices += [prompt_end, *span]
                self.sequences.append((prompt_span, span))
                ids += completion
                positions += range(len(prompt), len(prompt) + len(completion))
            self._spans.append(
                [len(prompt), *(len(completion) for completion in inputs if completion)]
            )
        lists = [ids], [positions], logit_indices
        on_host = [torch.tensor(values, dtype=torch.long) for values in lists]
        # For each completion token, `logit_indices` has the position whose state predicts it.
        self.ids, self.positions, self.logit_indices = upload(on_host, device)
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def __call__(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if varlen.has_kernel(layer, query):
            heads = len(query), len(key), query.shape[2]
            if _kernel_agrees(query.device, query.dtype, heads, layer.window is not None):
                return self.varlen_attention(layer, query, key, value)
        return self.looped_attention(layer, query, key, value)

    @cached_property
    def varlen_attention(self) -> varlen.VarlenAttention:
        return varlen.VarlenAttention(self._spans, self.ids.device)

    def looped_attention(
        self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        lengths = [length for spans in self._spans for length in spans]
        queries, keys, values = (part.split(lengths, dim=1) for part in (query, key, value))
        prompts = accumulate(map(len, self._spans), initial=0)
        outputs = []
        for prompt, spans in zip(prompts, self._spans, strict=False):
            outputs += self._causal(layer, queries[prompt], keys[prompt], values[prompt])
            for completion in range(prompt + 1, prompt + len(spans)):
                seen = (
                    torch.cat([part[prompt], part[completion]], dim=1) for part in (keys, values)
                )
                outputs += self._causal(layer, queries[completion], *seen)
        # Joined token by token, which is the order that the output projection reads.
        return torch.cat([output.transpose(0, 1) for output in outputs]).transpose(0, 1)

    def _causal(
        self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor
    ) -> list[Tensor]:
        """Causal attention for queries that are the last tokens of the keys' sequence."""
        whole = query.shape[1] == key.shape[1] and layer.window is None and layer.is_plain_softmax
        if whole and not prefers_matmul(key):
            inputs = query[None], key[None], value[None]
            output = scaled_dot_product_attention(
                *inputs, is_causal=True, scale=layer.scale, enable_gqa=len(query) != len(key)
            )
            return [output[0]]
        outputs = []
        end = key.shape[1] - query.shape[1]
        # Blocks of queries skip most of the masked half of the score matrix, and keys
        # that lie before their window.
        for block in query.split(_QUERY_BLOCK, dim=1):
            end += block.shape[1]
            stacked = block.reshape(len(key), -1, block.shape[2])
            start = max(0, end - block.shape[1] - layer.window + 1) if layer.window else 0
            mask = self._mask(block, end - start, layer.window, len(query) // len(key))
            is_whole = end - start == key.shape[1]
            seen = (key, value) if is_whole else (key[:, start:end], value[:, start:end])
            outputs.append(attend(layer, stacked, *seen, mask).reshape(block.shape))
        return outputs

    def _mask(self, block: Tensor, keys: int, window: int | None, repeats: int) -> Tensor:
        queries = block.shape[1]
        if (queries, keys, window) not in self._masks:
            indices = torch.arange(keys, device=block.device)
            distance = indices[-queries:, None] - indices
            visible = (distance >= 0) & (distance < (window or keys))
            mask = additive_mask(visible, block.dtype)
            self._masks[queries, keys, window] = mask.repeat(repeats, 1)
        return self._masks[queries, keys, window]


@cache
@torch.no_grad()
def _kernel_agrees(
    device: torch.device, dtype: torch.dtype, heads: tuple[int, int, int], has_window: bool
) -> bool:
    """Builds of torch differ in their flash kernels, so first compare it with the plain loop."""
    row = PackedRow([Group([0] * 5, [[0] * 4, [0] * 3]), Group([0] * 2, [[0] * 7])], device)
    (queries, keys, size), generator = heads, torch.Generator().manual_seed(0)
    shapes = ((count, row.ids.shape[1], size) for count in (queries, keys, keys))
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    layer = AttentionParams(0, size**-0.5, 4 if has_window else None, None)
    expected = row.looped_attention(layer, *inputs)
    return varlen.agrees(lambda: row.varlen_attention(layer, *inputs), expected)
