import pytest
import tiny
import torch

from upweight.engine.plain import PlainEngine
from upweight.engine.sampler import SamplingParams
from upweight.errors import UserError
from upweight.models.storage.saving import save_model

bitsandbytes = pytest.importorskip("bitsandbytes")

GROUPS = tiny.groups((6, 5, 1), (2, 3))
LORA = {"lora_rank": 2}


@pytest.mark.parametrize(
    ("architecture", "kind", "double"),
    [
        ("llama", "nf4", True),
        ("llama", "nf4", False),
        ("llama", "fp4", True),
        ("llama", "fp4", False),
        ("gpt2", "nf4", True),
        ("t5", "nf4", True),
    ],
)
def test_4_bit_engines_agree(tmp_path, architecture, kind, double):
    folder = tiny.save(tmp_path, architecture, initializer_range=0.05)
    outcomes = []
    for engine in ("auto", "plain"):
        policy = tiny.policy(folder, LORA, quantize=kind, double_quantize=double, engine=engine)
        assert isinstance(policy.engine, PlainEngine) == (engine == "plain")
        layers = [m for m in policy.model.modules() if isinstance(m, bitsandbytes.nn.Linear4bit)]
        states = [layer.weight.quant_state for layer in layers]
        assert {(state.quant_type, state.nested) for state in states} == {(kind, double)}
        untrained = torch.cat(policy.logprobs(GROUPS))
        tiny.nudge(policy.model)
        logprobs = policy.logprobs(GROUPS)
        outcomes.append((logprobs, tiny.gradients(policy.model, logprobs)))
    tiny.assert_close(*outcomes)
    unquantized = torch.cat(tiny.policy(folder).logprobs(GROUPS))
    assert 1e-3 < (untrained - unquantized).abs().mean() < 0.3


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_4_bit_model_still_trains_after_an_evaluation(tmp_path, engine, dtype):
    # Wide enough for bitsandbytes' CPU kernel, and with layers that have no adapter.
    folder = tiny.save(tmp_path, "llama", hidden_size=64, head_dim=32)
    train = {**LORA, "lora_targets": ["q_proj", "v_proj"], "activation_checkpointing": True}
    policy = tiny.policy(folder, train, quantize="nf4", engine=engine, dtype=dtype)
    tiny.nudge(policy.model)
    before = tiny.gradients(policy.model, policy.logprobs(GROUPS))
    with torch.no_grad():
        policy.logprobs(GROUPS)
    policy.sample([[3, 4]], [(0,)], SamplingParams(2))
    assert all(gradient.any() for gradient in before.values())
    tiny.assert_close(tiny.gradients(policy.model, policy.logprobs(GROUPS)), before, 1e-6)


def test_a_checkpoint_stored_in_4_bits_takes_lora_only(tmp_path):
    quantized = tiny.policy(tiny.save(tmp_path / "base", "llama"), quantize="nf4")
    save_model(quantized.model, quantized.tokenizer, tmp_path / "stored")
    policy = tiny.policy(tmp_path / "stored", LORA)
    tiny.assert_close(policy.logprobs(GROUPS), quantized.logprobs(GROUPS))
    with pytest.raises(UserError, match="--lora-rank"):
        tiny.policy(tmp_path / "stored", {"lora_rank": 0})
