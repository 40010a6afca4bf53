"""A device's fast paths really run. One that fails falls back, and other tests would pass."""

import logging

import pytest
import tiny
import torch

from upweight.engine.kernels import varlen
from upweight.engine.sampler import SamplingParams

pytestmark = pytest.mark.any_device

GROUPS = tiny.groups((9, 7, 1, 3), (1, 6), (5, 1))


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_half_precision_falls_back_nowhere(tmp_path, device, spy, caplog, lora_rank):
    caplog.set_level(logging.INFO, "upweight.engine")
    folder, flash_calls = tiny.save(tmp_path, "qwen2"), spy(varlen, "flash_attention")
    outcomes = []
    for engine in ("plain", "auto"):
        policy = tiny.policy(folder, {"lora_rank": lora_rank}, engine=engine, dtype="float16")
        tiny.nudge(policy.model)
        rows = policy.logprobs(GROUPS)
        outcomes.append((rows, tiny.gradients(policy.model, rows)))
    tiny.assert_close(*outcomes, tolerance=0.03)

    prompt = GROUPS[0].prompt
    [drawn] = policy.sample([prompt], [[0]], SamplingParams(20, temperature=1, samples=4))
    scored = policy.logprobs([(prompt, [one.ids for one in drawn])])
    tiny.assert_close([torch.tensor(one.logprobs) for one in drawn], scored, tolerance=0.03)

    assert not [line.message for line in caplog.records if line.name.startswith("upweight.engine")]
    assert bool(flash_calls) == bool(policy.decoder.static) == device.startswith("cuda")
