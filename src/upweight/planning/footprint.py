"""The bytes that each part of a run takes in one process."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from upweight.data.records import Group
from upweight.engine.batching import share_prompts
from upweight.engine.choice import engine_for
from upweight.engine.head import LMHead
from upweight.engine.kernels.devices import kernels_for
from upweight.engine.padded import PaddedEngine
from upweight.engine.plain import PlainEngine
from upweight.engine.sampler import SamplingParams
from upweight.models.decoding_budget import cache_bytes, hidden_width
from upweight.models.policy import Policy
from upweight.models.storage.weights import unwrapped
from upweight.planning.skeleton import FP32, Skeleton
from upweight.settings.optimizer import OptimizerSettings

_LOGIT_COPIES = 3
"""The logits, their log-softmax, and its gradient."""
_ALIVE_WITHOUT_GRADIENTS = 0.6
"""A block's peak activations without gradients, as a share of what it saves with them."""


@dataclass(frozen=True)
class Pass:
    """The largest micro-batch."""

    tokens: int
    saved: float
    logits: float = 0

    @classmethod
    def of_policy(cls, skeleton: Skeleton, policy: Policy, groups: Sequence[Group]) -> "Pass":
        groups = share_prompts(groups)
        engine = engine_for(policy.engine, (group.prompt for group in groups))
        tokens = engine.cost(groups)
        text_alone = [group._replace(prompt=list(map(abs, group.prompt))) for group in groups]
        has_flash = kernels_for(policy.hardware.device).flash_attention
        with _FlashAttention() if has_flash and skeleton.dtype.itemsize == 2 else nullcontext():
            saved = skeleton.saved_bytes(partial(engine.completion_states, text_alone), tokens)
        head = unwrapped(policy.model).get_output_embeddings().weight
        rows = sum(len(answer) for group in groups for answer in group.completions)
        if type(engine) is PlainEngine:
            rows = tokens
        elif not isinstance(engine, PaddedEngine) or engine.transform:
            sized = torch.empty(len(head), 0, device=policy.hardware.device)
            rows = min(rows, LMHead(sized).chunk_tokens)
        # A trained head's gradient is made whole for each chunk, beside the sum so far.
        gradients = 2 * head.nbytes * head.requires_grad
        return cls(tokens, saved, _LOGIT_COPIES * rows * len(head) * FP32 + gradients)

    @classmethod
    def of_scorer(cls, skeleton: Skeleton, rows: int, width: int) -> "Pass":
        ids = torch.zeros(rows, width, dtype=torch.long, device="meta")
        backbone = unwrapped(skeleton.model).base_model
        return cls(
            rows * width, skeleton.saved_bytes(lambda: backbone(input_ids=ids), rows * width)
        )

    def activations(self, skeleton: Skeleton) -> float:
        saved, blocks = self.saved, max(len(skeleton.blocks), 1)
        # The backward pass needs room for about half a block's tensors more.
        working = 0.5 * saved / blocks
        if skeleton.settings.activation_checkpointing:
            inputs = self.tokens * hidden_width(skeleton.model) * skeleton.dtype.itemsize
            saved = saved / blocks + inputs * blocks
        return saved + max(working, self.logits) + skeleton.gathered_bytes


class _FlashAttention(TorchFunctionMode):
    """On the meta device attention saves its whole score matrix, which a flash kernel does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args[:3])[0]
        return func(*args, **kwargs or {})


def optimizer_bytes(settings: OptimizerSettings) -> float:
    """For each trained weight."""
    if settings.optimizer == "sgd":
        return FP32 * bool(settings.momentum)
    if settings.optimizer == "adafactor":
        return 0  # a row and a column for each matrix
    return 2 if settings.optimizer.endswith("8bit") else FP32 * (2 + settings.amsgrad)


def decoding_bytes(
    skeleton: Skeleton,
    policy: Policy,
    prefill: Pass,
    prompts: Sequence[Sequence[int]],
    decoding: SamplingParams,
) -> float:
    """Keys and values, with the pass over the prompts or a step's logits."""
    config = policy.model.config.get_text_config(decoder=True)
    blocks = max(len(skeleton.blocks), 1)
    per_token = cache_bytes(policy.model, skeleton.dtype)
    in_a_block = _ALIVE_WITHOUT_GRADIENTS * prefill.saved / prefill.tokens / blocks

    def size(batch: Sequence[int]) -> float:
        own, decoder = [prompts[index] for index in batch], policy.decoder
        rows, cached, prefilled = decoder.budget.load(own, decoding, bool(decoder.static))
        logits = _LOGIT_COPIES * rows * config.vocab_size * FP32
        return cached * per_token + max(prefilled * in_a_block, logits)

    return max(map(size, policy.decoder.batches(prompts, decoding)), default=0)


def baseline_bytes(skeleton: Skeleton, prompts: Sequence[Sequence[int]], count: int) -> float:
    """The last hidden states of `count` prompts like these."""
    return count * fmean(map(len, prompts)) * hidden_width(skeleton.model) * skeleton.dtype.itemsize
