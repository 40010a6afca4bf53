import pytest
import torch
from transformers import AutoConfig

from upweight.engine.hardware import fastest_dtype


@pytest.mark.parametrize(
    ("capability", "family", "stored", "expected"),
    [
        ((8, 0), "gemma2", "bfloat16", torch.bfloat16),
        ((7, 5), "llama", "bfloat16", torch.float16),
        ((7, 5), "gemma2", "bfloat16", torch.float32),
        ((7, 5), "t5", "float32", torch.float32),
        ((7, 5), "bloom", "float16", torch.float16),
        ((6, 1), "llama", "float16", torch.float32),
    ],
)
def test_a_gpu_gets_float16_only_where_it_is_fast_and_safe(
    monkeypatch, capability, family, stored, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: capability >= (8, 0))
    config = AutoConfig.for_model(family, dtype=stored)
    assert fastest_dtype(torch.device("cuda"), config) == expected
