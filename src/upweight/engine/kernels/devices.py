"""Which kernels each kind of device gets. This is the one place that decides."""

import ctypes
import platform
from dataclasses import dataclass

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for these options of mallopt


@dataclass(frozen=True)
class Kernels:
    """A device's fast paths. The defaults suit any accelerator."""

    is_host: bool = False
    """Whether its tensors are in the host's memory, so that reading them costs nothing."""
    onednn: bool = False
    matmul_attention_keys: int = 0
    """Up to this many keys, batched matmuls beat the flash kernel. Under a mask, always."""
    flash_attention: bool = False
    """Whether packed rows may attend in one call of the variable-length kernel."""
    compiler: str | None = None
    """The `torch.compile` backend that fuses pointwise steps. None leaves them unfused."""
    graphs: bool = False
    """Whether decoding has fixed shapes by default, and replays its step as a CUDA graph."""
    pinned_memory: bool = False
    """Whether copies from pinned host memory to it are asynchronous."""
    chunk_logits: int = 2**26
    """The most logits that the LM head makes at once."""
    softmax_logits: int = 2**26
    """The most that go through a softmax at once. On a CPU, this many stay in the cache."""


KERNELS = {
    "cpu": Kernels(
        is_host=True,
        onednn=True,
        matmul_attention_keys=1024,
        chunk_logits=2**23,
        softmax_logits=2**19,
    ),
    "cuda": Kernels(flash_attention=True, compiler="inductor", graphs=True, pinned_memory=True),
}
_OTHER = Kernels()


def kernels_for(device: torch.device) -> Kernels:
    return KERNELS.get(device.type, _OTHER)


def reuse_freed_memory() -> None:
    """Keep glibc from handing each freed activation back, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**26)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
