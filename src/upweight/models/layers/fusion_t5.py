"""The fusion T5 of MM-CoT and ARES, under the names that their checkpoints use."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import T5Config, T5ForConditionalGeneration
from transformers.models.t5.modeling_t5 import T5Stack

FUSION_LAYERS = ("image_dense", "mha_layer", "gate_dense")

# The gate starts 5% open: the text passes almost unchanged, yet the image gets a gradient.
_GATE_BIAS = -3.0


def is_fusion_weight(name: str) -> bool:
    return any(part in FUSION_LAYERS for part in name.split("."))


def in_newer_layout(name: str) -> str:
    """The older checkpoints keep the fusion layers outside the encoder."""
    return f"encoder.{name}" if name.startswith(FUSION_LAYERS) else name


class ImageAttention(nn.Module):
    """One-head `nn.MultiheadAttention`, except that it calls `out_proj`, so that LoRA acts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, text: Tensor, image: Tensor, image_mask: Tensor | None) -> Tensor:
        parts = (text, image, image), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3)
        query, key, value = (linear(*part) for part in zip(*parts, strict=True))
        mask = None if image_mask is None else image_mask[:, None]
        return self.out_proj(scaled_dot_product_attention(query, key, value, mask))


class FusionEncoder(T5Stack):
    """T5's encoder, whose output attends to image features and is mixed with them by a gate."""

    def __init__(self, config: T5Config, image_width: int) -> None:
        super().__init__(config)
        self.image_width = image_width
        self.image_dense = nn.Linear(image_width, config.d_model)
        self.mha_layer = ImageAttention(config.d_model)
        self.gate_dense = nn.Linear(2 * config.d_model, config.d_model)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_features: Tensor | None = None,
        image_mask: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """`image_features` is [rows, patches, width]. Without it, zeros are fused."""
        output = super().forward(input_ids=input_ids, attention_mask=attention_mask, **options)
        text = output.last_hidden_state
        if image_features is None:
            image_features = text.new_zeros(len(text), 1, self.image_width)
        attended = self.mha_layer(text, self.image_dense(image_features.to(text.dtype)), image_mask)
        gate = self.gate_dense(torch.cat([text, attended], dim=-1)).sigmoid()
        output.last_hidden_state = (1 - gate) * text + gate * attended
        return output

    @torch.no_grad()
    def start_fusion(self) -> None:
        """New fusion layers that add nothing yet, and are the same at every load."""
        generator = torch.Generator().manual_seed(0)
        for name, weight in self.named_parameters():
            if is_fusion_weight(name):
                weight.zero_()
        for weight in (self.image_dense.weight, self.mha_layer.in_proj_weight):
            weight.copy_(
                torch.randn(weight.shape, generator=generator) / (3 * weight.shape[1]) ** 0.5
            )
        self.gate_dense.bias.fill_(_GATE_BIAS)


class T5ForMultimodalGeneration(T5ForConditionalGeneration):
    """A T5 with a `FusionEncoder`."""

    def __init__(self, config: T5Config, image_width: int, fusion_is_new: bool = False) -> None:
        """With `fusion_is_new`, the checkpoint to be loaded is a plain T5's."""
        super().__init__(config)
        self.fusion_is_new = fusion_is_new
        self.encoder = FusionEncoder(self.get_encoder().config, image_width)
        self.post_init()

    def save_pretrained(self, *args: Any, **options: Any) -> None:
        """Always in the newer key layout, whichever was loaded."""
        super().save_pretrained(*args, **options | {"save_original_format": False})
