"""Running a frozen model: in batches of similar length, and never twice on the same tokens."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from upweight.data.records import Group
from upweight.engine.batching import tree_batches
from upweight.engine.classifier import PackedClassifier
from upweight.engine.hardware import Hardware, choose_device
from upweight.engine.rope_scaling import scale_rope_by_row
from upweight.engine.trunks import Trunks
from upweight.errors import UserError
from upweight.models.storage.digests import model_digest
from upweight.rewards.encoding import Encoded, classifier_logits
from upweight.runtime.cache import Cache, digest
from upweight.runtime.terminal import counted

FORMAT_VERSION = 1
CPU_BATCH_TOKENS = 2048
ACCELERATOR_BATCH_TOKENS = 8192

Forward = Callable[[PreTrainedModel, Sequence[Encoded]], Tensor]


class Runner:
    """Maps token ids to one vector each. `purpose` tells different `forward`s apart in the cache.

    Keys are made of the weights and the token ids themselves, so no retrained folder, edited
    template or changed tokenizer can be served an old result.
    """

    def __init__(
        self, model: PreTrainedModel, forward: Forward, purpose: str, cache: Cache, device: str
    ) -> None:
        self.fingerprint = digest(FORMAT_VERSION, purpose, model_digest(model))
        self._model = model.eval().requires_grad_(False).to(choose_device(device))
        self._model.config.use_cache = False
        scale_rope_by_row(self._model)
        self._forward = forward
        self._packed = PackedClassifier.of(self._model) if forward is classifier_logits else None
        self._cache = cache

    def __call__(self, encoded: Sequence[Encoded]) -> list[list[float]]:
        return self._cache.fetch(encoded, lambda row: digest(self.fingerprint, row), self._compute)

    @torch.no_grad()
    def _compute(self, encoded: Sequence[Encoded]) -> list[list[float]]:
        model, ids = self._model, [row["input_ids"] for row in encoded]
        budget = CPU_BATCH_TOKENS if model.device.type == "cpu" else ACCELERATOR_BATCH_TOKENS
        groups = [Group(own, ()) for own in ids]
        if self._packed:
            batches = tree_batches(groups, budget, borrows=True)
        else:
            batches = list(batches_by_length(list(map(len, ids)), budget))
        hardware = Hardware(model.device, next(model.parameters()).dtype, budget)
        vectors: dict[int, list[float]] = {}
        with (
            Trunks(hardware, [[groups[i] for i in batch] for batch in batches]) as trunks,
            torch.autocast(model.device.type, enabled=False),  # The policy's must not leak in.
        ):
            for batch in batches:
                if self._packed:
                    outputs = self._packed.logits([ids[i] for i in batch])
                else:
                    outputs = self._forward(model, [encoded[i] for i in batch])
                if not outputs.isfinite().all():
                    raise FloatingPointError("the model's output is not finite")
                vectors.update(zip(batch, outputs.tolist(), strict=True))
                trunks.advance()
        return [vectors[i] for i in range(len(encoded))]


def batches_by_length(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Indices, longest first. A batch, once padded, fits the budget and is mostly real tokens."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if batch:
            width = lengths[batch[0]]
            if (len(batch) + 1) * width > budget or lengths[index] < 0.75 * width - 8:
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch


def token_limit(model: PreTrainedModel, asked: int | None, usual: int) -> int:
    """The limit that the user asked for, or else the usual one, within the model's positions."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return asked or usual
    # RoBERTa and its kin number their positions from just past the pad id.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    if asked and asked > positions:
        raise UserError(
            f"{model.config.name_or_path} reads at most {counted(positions, 'token')}. "
            f"Lower max_tokens={asked}."
        )
    return asked or min(usual, positions)
