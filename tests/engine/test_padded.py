"""Models that cannot be packed keep their own numbers when the head runs only at answers."""

import pytest
import tiny
import torch
import transformers

from upweight.engine.head import LMHead
from upweight.engine.padded import LogitTransform, PaddedEngine
from upweight.engine.plain import PlainEngine

LLAMA = tiny.ARCHITECTURES["llama"]
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
HYBRID = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
# Each with what it does to its logits.
MODELS = {
    "qwen3_5_text": (LLAMA | HYBRID, LogitTransform()),
    "granite": (LLAMA | {"logits_scaling": 4.0}, LogitTransform(0.25)),
    "cohere": (LLAMA | {"logit_scale": 0.5}, LogitTransform(0.5)),
    "vaultgemma": (LLAMA | {"final_logit_softcapping": 2.0}, LogitTransform(softcap=2.0)),
    "phi": (SMALL | {"intermediate_size": 64}, LogitTransform()),  # a head with a bias
    "umt5": (tiny.ARCHITECTURES["t5"], LogitTransform(32**-0.5)),
    "bert": (tiny.ARCHITECTURES["bert"] | {"is_decoder": True}, None),  # a layer before the head
}
GROUPS = tiny.groups((9, 7, 1), (1, 6))


def assert_own_numbers(policy):
    tiny.nudge(policy.model)
    ours, own = policy.logprobs(GROUPS, 0.7), tiny.logprobs(policy.model, GROUPS, 0.7)
    tiny.assert_close(ours, own)
    tiny.assert_close(tiny.gradients(policy.model, ours), tiny.gradients(policy.model, own))


def rows_through_the_models_head(policy):
    rows, layer = [], policy.model.get_output_embeddings()
    with layer.register_forward_hook(lambda *call: rows.append(call[-1].shape[:-1].numel())):
        policy.score(GROUPS)
    return rows


@pytest.mark.parametrize("name", MODELS)
def test_the_head_runs_in_chunks_with_the_models_scale_cap_and_bias(tmp_path, monkeypatch, name):
    options, transform = MODELS[name]
    monkeypatch.setitem(tiny.ARCHITECTURES, name, options)
    monkeypatch.setattr(LMHead, "chunk_tokens", 4)
    folder = tiny.save(tmp_path, name)
    for rank in (2, 0):
        policy = tiny.policy(folder, {"lora_rank": rank})
        assert policy.engine.transform == transform
        assert_own_numbers(policy)
    assert rows_through_the_models_head(policy) == [1 if transform else 14]


@pytest.mark.parametrize(
    ("change", "engine"),
    [
        (lambda logits: 300 * torch.tanh(logits / 300), PaddedEngine),  # too wide for real logits
        (lambda logits: logits * 1.001, PaddedEngine),
        (lambda logits: logits.index_fill(-1, torch.tensor([5]), -30), PaddedEngine),
        (lambda logits: logits.flatten(0, 1), None),
    ],
)
def test_what_no_setting_declares_is_left_to_the_model(tmp_path, monkeypatch, change, engine):
    kind = transformers.GPTNeoForCausalLM
    forward = kind.forward

    def odd(model, input_ids, **options):
        output = forward(model, input_ids, **options)
        output.logits = change(output.logits)
        if engine is None:  # It needs logits at every position.
            output.logits = output.logits.view(*input_ids.shape, -1)
        return output

    monkeypatch.setattr(kind, "forward", odd)
    policy = tiny.policy(tiny.save(tmp_path, "gpt_neo"), {"lora_rank": 0})
    assert type(policy.engine) is (engine or PlainEngine)
    assert rows_through_the_models_head(policy) == [14 if engine else 3 * 15]
    assert_own_numbers(policy)


def test_the_plain_engine_computes_logits_at_every_position(tmp_path):
    policy = tiny.policy(tiny.save(tmp_path, "gpt_neo"), engine="plain")
    assert rows_through_the_models_head(policy) == [3 * 15]


def test_a_reference_keeps_its_heads_bias_when_the_weights_are_swapped_back(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.ARCHITECTURES, "phi", MODELS["phi"][0])
    policy = tiny.policy(tiny.save(tmp_path, "phi"), {"lora_rank": 0}, dtype="bfloat16")
    with torch.no_grad():
        states = policy.states(GROUPS)
        before = states.head(states.hidden)
        policy.model.lm_head.bias.data = torch.arange(len(tiny.VOCABULARY)).float()
        assert torch.equal(states.head(states.hidden), before)
