"""The LM head, applied a chunk of tokens at a time."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from upweight.engine.collator import Collator
from upweight.engine.kernels.devices import kernels_for
from upweight.engine.kernels.matmul import fast_linear


@dataclass(frozen=True)
class LMHead:
    """Turns hidden states into logits, as the model's own forward pass would."""

    weight: Tensor  # [vocabulary, width], in the precision of matmuls
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, collator: Collator, dtype: torch.dtype) -> "LMHead":
        """The head as it is now: later swaps of the model's weights do not reach it."""
        model = collator.model
        layer, config = model.get_output_embeddings(), model.config
        weight, bias = layer.weight, getattr(model, "final_logits_bias", None)
        if (own := getattr(layer, "bias", None)) is not None:
            bias = own if bias is None else own + bias
        if not torch.is_grad_enabled():
            weight, bias = weight.detach(), None if bias is None else bias.detach()
        if collator.suppressed_tokens:
            zeros = torch.zeros(len(weight), device=weight.device)
            bias = collator.suppress(zeros if bias is None else zeros + bias)
        scaled = getattr(config, "scale_decoder_outputs", False)
        # Gemma 4 applies its text model's cap. Gemma 3 and LLaVA ignore it.
        capped = config.get_text_config() if config.model_type.startswith("gemma4") else config
        return cls(
            weight=weight.to(dtype),
            bias=None if bias is None else bias.flatten(),
            scale=config.d_model**-0.5 if scaled else 1.0,
            softcap=getattr(capped, "final_logit_softcapping", None),
        )

    @property
    def chunk_tokens(self) -> int:
        budget = kernels_for(self.weight.device).chunk_logits
        return max(1, budget // len(self.weight))

    @property
    def is_frozen_linear(self) -> bool:
        is_trained = self.weight.requires_grad or getattr(self.bias, "requires_grad", False)
        return self.softcap is None and not is_trained

    @cached_property
    def _typical_row(self) -> Tensor:
        return self.weight.detach()[::64].mean(0)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Logits, up to a constant per token. They may be in the weight's precision."""
        hidden = (hidden * self.scale).to(self.weight.dtype)
        if self.softcap is not None:
            logits = self.softcap * torch.tanh((hidden @ self.weight.T).float() / self.softcap)
        elif hidden.dtype == torch.float32 and not torch.is_grad_enabled():
            logits = fast_linear(hidden, self.weight)
        else:
            # GPT-2's logits lie near -100, where bf16 steps by 0.5. Removing their common level
            # inside the matmul's fp32 accumulator keeps the digits that the softmax needs.
            level = hidden.detach() @ self._typical_row
            logits = torch.addmm(-level[:, None], hidden, self.weight.T)
        return logits if self.bias is None else logits + self.bias
