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
        weight = layer.weight if torch.is_grad_enabled() else layer.weight.detach()
        bias = getattr(model, "final_logits_bias", None)
        if collator.suppressed_tokens:
            bias = collator.suppress(torch.zeros(len(weight), device=weight.device))
        scaled = getattr(config, "scale_decoder_outputs", False)
        return cls(
            weight=weight.to(dtype),
            bias=None if bias is None else bias.flatten(),
            scale=config.d_model**-0.5 if scaled else 1.0,
            softcap=getattr(config, "final_logit_softcapping", None),
        )

    @property
    def chunk_tokens(self) -> int:
        budget = kernels_for(self.weight.device).chunk_logits
        return max(1, budget // len(self.weight))

    @property
    def is_frozen_linear(self) -> bool:
        return self.softcap is None and not self.weight.requires_grad

    @cached_property
    def _typical_row(self) -> Tensor:
        return self.weight.detach()[::64].mean(0)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Logits, up to a constant per token. They may be in the weight's precision."""
        hidden = (hidden * self.scale).to(self.weight.dtype)
        if self.softcap is not None:
            logits = (hidden @ self.weight.T).float()
            return self.softcap * torch.tanh(logits / self.softcap)
        # GPT-2's logits lie near -100, where bf16 steps by 0.5. Removing their common level
        # inside the matmul's fp32 accumulator keeps the digits that the softmax needs.
        if hidden.dtype == torch.float32 and not torch.is_grad_enabled():
            logits = fast_linear(hidden, self.weight)
        else:
            level = hidden.detach() @ self._typical_row
            logits = torch.addmm(-level[:, None], hidden, self.weight.T)
        return logits if self.bias is None else logits + self.bias
