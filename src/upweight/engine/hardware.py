"""The device and precision to compute in."""

import math
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from upweight.errors import UserError
from upweight.runtime import processes
from upweight.runtime.terminal import counted
from upweight.settings.model import ModelSettings

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_FLOAT16_FAMILIES = frozenset({"gpt2", "gpt_neox", "llama", "mistral", "phi3", "smollm3"})
"""Their activations stay within float16's range. Gemma's, T5's and Qwen2's do not."""


@dataclass
class Hardware:
    """Where and how a model runs in this process."""

    device: torch.device
    dtype: torch.dtype
    """Of frozen weights and matmuls. Trained weights are always fp32."""
    micro_batch_tokens: int
    """Training on CUDA sizes it by free memory. Halved when memory runs out."""
    sharded: bool = False

    @classmethod
    def choose(cls, settings: ModelSettings, config: Any = None) -> "Hardware":
        """`config` is the model's, without which float16 is never chosen."""
        device = choose_device(settings.device)
        is_open = settings.dtype == "auto"
        dtype = fastest_dtype(device, config) if is_open else getattr(torch, settings.dtype)
        budget = 1024 if device.type == "cpu" else 4096
        sharded = asks_for_shards(settings) and processes.count() > 1
        return cls(device, dtype, settings.micro_batch_tokens or budget, sharded)

    @property
    def memory(self) -> int:
        """The total memory for each process in bytes, ignoring what is in use."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
        total = min(psutil.virtual_memory().total, int(limit) if limit.isdecimal() else math.inf)
        return int(total) // _local_processes()

    @property
    def free_memory(self) -> int:
        """The bytes that this process can still take."""
        if (free := free_bytes(self.device)) is not None:
            return free
        available = psutil.virtual_memory().available // _local_processes()
        return min(available, self.memory - psutil.Process().memory_info().rss)

    def autocast(self, cached: bool = True) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        # Under FSDP, autocast's cache would keep a full copy of every gathered weight.
        return torch.autocast(
            self.device.type, self.dtype, cache_enabled=cached and not self.sharded
        )

    def __str__(self) -> str:
        kind = f"{self.device}, {str(self.dtype).removeprefix('torch.')}"
        if processes.count() == 1:
            return kind
        how = "sharded over" if self.sharded else "copied in"
        return f"{kind}, {how} {counted(processes.count(), 'process', 'processes')}"


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        # With this process's own index: transformers loads in threads, whose current device is 0.
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {name} is not available here. Try auto or cpu.") from error


def fastest_dtype(device: torch.device, config: Any) -> torch.dtype:
    """Of those that are safe. Older GPUs, such as a T4, are fast only in float16."""
    if _has_fast_bfloat16(device):
        return torch.bfloat16
    is_stored_so = getattr(config, "dtype", None) == torch.float16
    is_safe = is_stored_so or getattr(config, "model_type", None) in _FLOAT16_FAMILIES
    return torch.float16 if is_safe and _has_fast_float16(device) else torch.float32


def free_bytes(device: torch.device) -> int | None:
    """What CUDA has free, with what torch holds unused. None for any other device."""
    if device.type != "cuda":
        return None
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def asks_for_shards(settings: ModelSettings) -> bool:
    by_launcher = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    asked = by_launcher if settings.parallel == "auto" else settings.parallel == "fsdp"
    if asked and settings.quantize != "none":
        raise UserError("4-bit weights cannot be sharded. Use --parallel ddp, or --quantize none.")
    return asked


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _has_fast_float16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)


def _has_fast_bfloat16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32, so only real instructions count."""
    if device.type == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    module = {"cuda": torch.cuda, "xpu": torch.xpu}.get(device.type)
    return module is not None and module.is_bf16_supported(including_emulation=False)
