"""What the peers share. A peer's `settings` hold a few keys of ours, and any of its own."""

import math
from pathlib import Path
from typing import Any

import torch
import work
from meter import DEVICE, ON_GPU
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from work import Task

NO_TOKEN = 2**30
"""An end-of-text id that is never sampled."""
_OUR_KEYS = ("attention", "micro_batch", "continuous_batching", "prompts_at_once")
_PAGE_TOKENS = 32


def load(task: Task, kind: Any = AutoModelForCausalLM) -> Any:
    """Weights that are trained are fp32, as upweight's are."""
    dtype = getattr(torch, task.dtype)
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    quantized = {}
    if task.nf4:
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **nf4)
        quantized = {"quantization_config": config}
    return kind.from_pretrained(
        task.model,
        dtype=dtype if task.lora else torch.float32,
        device_map={"": DEVICE},
        attn_implementation=task.settings.get("attention", "sdpa"),
        use_kernels=False,  # They come from the Hub, and the workers are offline.
        **quantized,
    )


def adapted(model: Any) -> Any:
    """Seeded as upweight's adapter is, so that the losses agree after an update too."""
    torch.manual_seed(0)
    lora = LoraConfig(r=work.LORA_RANK, lora_alpha=work.LORA_ALPHA, target_modules="all-linear")
    return get_peft_model(model, lora)


def own_settings(task: Task) -> dict[str, Any]:
    return {key: value for key, value in task.settings.items() if key not in _OUR_KEYS}


def trainer_arguments(task: Task, folder: Path) -> dict[str, Any]:
    """TRL's defaults would add activation checkpointing, and bf16 autocast to fp32."""
    answers = task.batch * task.samples
    micro_batch = math.gcd(task.settings.get("micro_batch", 1), answers)
    return {
        "output_dir": str(folder),
        "use_cpu": not ON_GPU,
        "bf16": task.dtype == "bfloat16",
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": answers // micro_batch,
        "learning_rate": task.learning_rate,
        "lr_scheduler_type": "constant",
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | own_settings(task)


def continuous_batching(task: Task) -> dict[str, Any]:
    """A cache that just holds the work. The default would take half the machine's memory."""
    lengths = (len(pair.prompt_ids) + task.lengths.sampled for pair in task.pairs)
    pages = task.samples * sum(length // _PAGE_TOKENS + 1 for length in lengths)
    return {
        "max_batch_tokens": task.settings["continuous_batching"],
        "page_size": _PAGE_TOKENS,
        "num_blocks": pages * 3 // 2,  # The scheduler keeps a margin free.
    }
