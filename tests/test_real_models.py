"""The few tests that download pretrained models, for what random weights cannot show."""

import pytest
import tiny
import torch

from upweight.data.records import Completion, Example
from upweight.engine.sampler import SamplingParams

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Example(
    [{"role": "user", "content": "Name a river in Africa."}],
    [Completion("The Nile flows north through Egypt."), Completion("I would say the Congo.")],
)


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", SMOLLM, "google/flan-t5-small"])
def test_the_fast_engine_in_bfloat16_stays_near_the_plain_one_in_float32(model):
    fast, plain = tiny.policy(model, dtype="bfloat16"), tiny.policy(model, engine="plain")
    group = fast.codec.group(EXAMPLE)
    (samples,) = fast.sample([group.prompt], [(0,)], SamplingParams(8, temperature=1.0, samples=2))
    answers = [*group.completions, *(sample.ids for sample in samples)]
    exact = plain.logprobs([(group.prompt, answers)])
    scored = fast.logprobs([(group.prompt, answers)])
    sampled = [torch.tensor(sample.logprobs) for sample in samples]
    assert (torch.cat(scored) - torch.cat(exact)).abs().mean() < 0.1
    assert (torch.cat(sampled) - torch.cat(exact[2:])).abs().mean() < 0.1


def test_a_4_bit_model_still_trains_after_an_evaluation():
    policy = tiny.policy(SMOLLM, {}, quantize="nf4", dtype="auto", engine="plain")
    groups = [policy.codec.group(EXAMPLE)]
    with torch.no_grad():
        policy.logprobs(groups)
    gradients = tiny.gradients(policy.model, policy.logprobs(groups))
    ups = [gradient for name, gradient in gradients.items() if "lora_B" in name]
    assert len(ups) == 30 * 7
    assert all(gradient.any() for gradient in ups)
