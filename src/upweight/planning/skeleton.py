"""A model on the meta device: every shape, and no values."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification
from transformers.pytorch_utils import Conv1D

from upweight.methods.config import TrainConfig
from upweight.models.layers.adapters import make_trainable
from upweight.models.layers.experts import expert_weights
from upweight.models.layers.token_rows import TokenRows
from upweight.models.storage.quantization import require_trainable
from upweight.models.storage.source import ModelSource, explained
from upweight.runtime.shards import divided_weights, stacks_of

FP32 = 4
# Half a byte, and a scale for every 64 weights, which double quantization holds in a byte.
_QUANTIZED_BYTES = {False: 0.5 + FP32 / 64, True: 0.5 + 1 / 64}


@dataclass(frozen=True)
class Skeleton:
    """A model without values, whose bytes can be counted."""

    model: Any
    settings: TrainConfig
    dtype: torch.dtype
    shards: int

    @classmethod
    def build(
        cls,
        source: ModelSource,
        settings: TrainConfig,
        dtype: torch.dtype,
        shards: int,
        trains: bool,
    ) -> "Skeleton":
        auto_class, task = source.auto_class, source.peft_task
        if settings.definition.source.trains_scorer:
            auto_class, task = AutoModelForSequenceClassification, "SEQ_CLS"
        if trains:
            require_trainable(source)
        with torch.device("meta"), explained(f"the model {source.base!r}"):
            model = auto_class.from_config(
                source.config, dtype=dtype, trust_remote_code=settings.trust_remote_code
            )
            if task == "SEQ_2_SEQ_LM" and not getattr(model.config, "scale_decoder_outputs", True):
                # Flan-T5 has a head of its own, which only its weights would show.
                model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
            if source.adapter:
                adapter = PeftConfig.from_pretrained(source.adapter, inference_mode=False)
                model = get_peft_model(model, adapter)
            if trains:
                whole_pass = settings.model_copy(update={"activation_checkpointing": False})
                model = make_trainable(model, whole_pass, task, TokenRows())
        return cls(model if trains else model.requires_grad_(False), settings, dtype, shards)

    @property
    def blocks(self) -> list[nn.Module]:
        return [block for stack in stacks_of(self.model) for block in stack]

    @property
    def trained_weights(self) -> float:
        """How many this process holds."""
        return sum(share * w.numel() for w, share in self._shares().items() if w.requires_grad)

    @property
    def frozen_bytes(self) -> float:
        sizes = dict.fromkeys(self._quantized(), _QUANTIZED_BYTES[self.settings.double_quantize])
        return sum(
            share * weight.numel() * sizes.get(weight, self.dtype.itemsize)
            for weight, share in self._shares().items()
            if not weight.requires_grad
        )

    @property
    def gathered_bytes(self) -> float:
        """A sharded pass holds two whole blocks, and one's gradients."""
        if self.shards == 1:
            return 0
        sizes = (
            sum(w.numel() * (2 + w.requires_grad) for w in divided_weights(block))
            for block in self.blocks
        )
        return self.dtype.itemsize * max(sizes, default=0)

    def saved_bytes(self, forward: Callable[[], object], tokens: int) -> float:
        """What a forward pass keeps for the backward pass."""
        saved: list[Tensor] = []
        try:
            with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: saved[0]):
                forward()
        except Exception:  # The pass needs real values, as a mixture of experts' routing does.
            return self._saved_by_shape(tokens)
        own = _storages(saved) - _storages(self.model.parameters())
        return sum(storage.nbytes() for storage in own)

    def _saved_by_shape(self, tokens: int) -> float:
        """An estimate: each layer's input and output, and a copy of each adapted expert stack."""
        wrappers = [module for module in self.model.modules() if isinstance(module, ParamWrapper)]
        folded = {
            w for one in wrappers for w in (*one.lora_A.parameters(), *one.lora_B.parameters())
        }
        stacks = (self.model.get_parameter(name) for name in expert_weights(self.model))
        top_k = getattr(self.model.config.get_text_config(), "num_experts_per_tok", None) or 1
        widths = sum(sum(weight.shape) for weight in self._matrices() if weight not in folded)
        widths += top_k * sum(sum(stack.shape[1:]) for stack in stacks)
        copies = sum(wrapper.get_param().nbytes for wrapper in wrappers)
        return 1.5 * widths * tokens * self.dtype.itemsize + copies

    def _shares(self) -> dict[nn.Parameter, float]:
        sharded = {weight for block in self.blocks for weight in divided_weights(block)}
        return {w: 1 / self.shards if w in sharded else 1 for w in self.model.parameters()}

    def _matrices(self) -> list[Tensor]:
        head = self.model.get_output_embeddings()
        linear = (m for m in self.model.modules() if isinstance(m, nn.Linear | Conv1D))
        return [layer.weight for layer in linear if layer is not head]

    def _quantized(self) -> list[Tensor]:
        is_stored_so = getattr(self.model.config, "quantization_config", None)
        return self._matrices() if self.settings.quantize != "none" or is_stored_so else []


def _storages(tensors: Iterable[Tensor]) -> set[torch.UntypedStorage]:
    """Views of one tensor count once."""
    return {tensor.untyped_storage() for tensor in tensors}
