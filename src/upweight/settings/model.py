"""Which model to load, and which of its weights to train."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from upweight.settings.base import Location, Settings, Several
from upweight.settings.optimizer import Fraction


class ModelSettings(Settings):
    """Which model to load, and how to run it."""

    model: Location
    """A hub id, a folder, a PEFT adapter or a run folder."""
    base_model: Location | None = None
    """The model under an adapter, in place of the one that the adapter names."""
    tokenizer: Location | None = None
    """Default: the model's own."""
    image_features: Location | None = None
    """Let a T5 see images: a vision model, or a published vit.pth or detr, clip or resnet .npy."""
    quantize: Literal["none", "nf4", "fp4"] = "none"
    """Hold the frozen weights in 4 bits (QLoRA). Needs bitsandbytes."""
    double_quantize: bool = True
    """Quantize the quantization constants too."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of matrix products. auto: bfloat16 where the hardware has it, on older GPUs
    float16 for models that do not overflow in it, and otherwise float32."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps... auto: the accelerator, if there is one."""
    engine: Literal["auto", "static", "plain"] = "auto"
    """static decodes with fixed shapes, as auto does on CUDA. plain turns every fast path off."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens per forward pass. Changes memory and speed, never the result. It is halved if memory
    runs out. Default on CUDA: from the free memory."""
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """With several processes. ddp: each holds the model. fsdp: each holds a shard of it."""
    trust_remote_code: bool = False
    """Allow a model to run its own Python code."""

    def with_model(self, name: str) -> Self:
        """The settings that load another model, such as a reference, in the same way."""
        return self.model_copy(update={"model": name, "base_model": None})


class AdapterSettings(Settings):
    """Which of a model's weights are trained."""

    lora_rank: NonNegativeInt | None = None
    """0 trains all weights. Default: 16, or the rank of the adapter being continued."""
    lora_alpha: PositiveFloat | None = None
    """The update is scaled by alpha / rank. Default: twice the rank."""
    lora_dropout: Fraction = 0.0
    """Ignored by methods that compare the policy with a reference or with its own samples.
    It never applies to experts."""
    lora_targets: Several[str] = []
    """Names of layers, or all. Default: linear ones and experts, but no head or image encoder.
    For experts, up_proj stands for all of gate_up_proj."""
    dora: bool = False
    """Also train the length of each row of the adapted weights (DoRA). It is slower."""
    add_tokens: Several[str] = []
    """New tokens for the vocabulary. Their embeddings start at the mean, and are trained."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    router_aux_loss_coef: NonNegativeFloat = 0.0
    """For a mixture of experts: the weight of the router's load-balancing loss, such as 0.001."""
