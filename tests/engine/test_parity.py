"""Each engine's log-probs and gradients, against transformers run one row at a time."""

import logging

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from upweight.engine import head
from upweight.engine.causal import CausalEngine
from upweight.engine.choice import FAST_CAUSAL, FAST_SEQ2SEQ
from upweight.engine.kernels import looped
from upweight.engine.kernels.devices import KERNELS
from upweight.engine.padded import PaddedEngine
from upweight.engine.plain import PlainEngine
from upweight.engine.seq2seq import Seq2SeqEngine

pytestmark = pytest.mark.any_device

LANGUAGE_MODELS = [name for name in tiny.ARCHITECTURES if name != "bert"]
LORA, FULL = {"lora_rank": 4}, {"lora_rank": 0}
# Rows longer than the sliding window of 4, one-token answers and a one-token prompt.
GROUPS = tiny.groups((9, 7, 1, 3), (1, 6), (5, 1))


def outcome(policy, groups=GROUPS, temperature=1.0):
    logprobs = policy.logprobs(groups, temperature)
    return logprobs, tiny.gradients(policy.model, logprobs)


def assert_parity(folder, train, groups=GROUPS, temperature=1.0):
    fast, plain = (tiny.policy(folder, train, engine=engine) for engine in ("auto", "plain"))
    tiny.nudge(fast.model)
    tiny.nudge(plain.model)
    logprobs = tiny.logprobs(plain.model, groups, temperature)
    expected = logprobs, tiny.gradients(plain.model, logprobs)
    assert any(gradient.any() for gradient in expected[1].values())
    assert type(plain.engine) is PlainEngine
    tiny.assert_close(outcome(plain, groups, temperature), expected)
    tiny.assert_close(outcome(fast, groups, temperature), expected)
    return fast


def test_every_fast_architecture_is_tested():
    assert set(LANGUAGE_MODELS) - FAST_CAUSAL - FAST_SEQ2SEQ == {"gpt_neo", "bloom", "mamba"}
    assert set(LANGUAGE_MODELS) >= FAST_CAUSAL | FAST_SEQ2SEQ


@pytest.mark.parametrize("train", [LORA, FULL], ids=["lora", "full"])
@pytest.mark.parametrize("architecture", LANGUAGE_MODELS)
def test_engines_agree_with_transformers(tmp_path, caplog, architecture, train):
    with caplog.at_level(logging.INFO, "upweight"):
        fast = assert_parity(tiny.save(tmp_path, architecture), train)
    engines = dict.fromkeys(FAST_CAUSAL, CausalEngine) | dict.fromkeys(FAST_SEQ2SEQ, Seq2SeqEngine)
    assert type(fast.engine) is engines.get(architecture, PaddedEngine)
    assert ("Using padded batches" in caplog.text) == (architecture not in engines)


WINDOWED = {
    "use_sliding_window": True,
    "sliding_window": 4,
    "layer_types": ["full_attention", "sliding_attention"],
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("llama", {"rope_parameters": YARN, "attention_bias": True, "num_key_value_heads": 1}),
        ("phi3", {"sliding_window": 4}),
        ("qwen3", WINDOWED),
        ("smollm3", {**WINDOWED, "no_rope_layer_interval": 2}),
        ("gemma3_text", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4, "mlp_only_layers": [0]}),
        ("bart", {"scale_embedding": True}),
    ],
)
def test_options_that_could_break_a_fast_path(tmp_path, architecture, options):
    fast = assert_parity(tiny.save(tmp_path, architecture, **options), LORA)
    assert not isinstance(fast.engine, PlainEngine)


def test_a_flan_t5_head_is_untied_and_unscaled(tmp_path):
    tiny.save(tmp_path, "t5", tie_word_embeddings=False, feed_forward_proj="gated-gelu")
    model = assert_parity(tiny.untie_head(tmp_path), FULL).model
    assert model.lm_head.weight is not model.shared.weight


def test_barts_logit_bias_counts(tmp_path):
    file = f"{tiny.save(tmp_path, 'bart')}/model.safetensors"
    weights = load_file(file)
    weights["final_logits_bias"] = torch.randn_like(weights["final_logits_bias"])
    save_file(weights, file, {"format": "pt"})
    assert assert_parity(tmp_path, LORA).model.final_logits_bias.all()


@pytest.mark.parametrize(
    ("options", "train", "reason"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, LORA, "rotary embedding"),
        ({}, {"lora_targets": ["q_proj", "lm_head"]}, "head is adapted"),
    ],
)
def test_what_the_fast_engine_cannot_serve_gets_a_notice(tmp_path, caplog, options, train, reason):
    with caplog.at_level(logging.INFO, "upweight"):
        fast = assert_parity(tiny.save(tmp_path, "llama", **options), train)
    assert type(fast.engine) is PaddedEngine
    assert reason in caplog.text


def test_rows_longer_than_the_query_block_and_the_product_limit(tmp_path):
    folder = tiny.save(tmp_path, "qwen2", max_position_embeddings=2048)  # one layer has a window
    lengths = KERNELS["cpu"].matmul_attention_keys + 6, looped._QUERY_BLOCK + 9
    assert_parity(folder, LORA, tiny.groups(lengths))


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("product_keys", [0, 1024], ids=["as_on_a_gpu", "as_on_a_cpu"])
def test_both_attention_kernels_in_small_blocks(
    tmp_path, monkeypatch, kernels, architecture, product_keys
):
    """Without products, a CPU takes every branch that an accelerator does."""
    kernels(matmul_attention_keys=product_keys)
    monkeypatch.setattr(looped, "_QUERY_BLOCK", 4)
    assert_parity(tiny.save(tmp_path, architecture), LORA)


@pytest.fixture
def small_chunks(kernels):
    kernels(chunk_logits=4 * len(tiny.VOCABULARY))


@pytest.mark.parametrize(
    ("architecture", "train"), [("gpt2", LORA), ("gpt2", FULL), ("gemma2", LORA)]
)
def test_several_head_chunks_at_a_temperature(tmp_path, small_chunks, architecture, train):
    assert_parity(tiny.save(tmp_path, architecture), train, temperature=0.7)


@pytest.mark.parametrize("train", [LORA, FULL], ids=["lora", "full"])
def test_no_logits_wait_for_the_backward_pass(tmp_path, monkeypatch, kernels, train):
    policy = tiny.policy(tiny.save(tmp_path, vocab_size=97), train)
    kernels(chunk_logits=4 * 97)
    chunks, kept, logits = [], [], head.LMHead.__call__
    monkeypatch.setattr(head.LMHead, "__call__", lambda h, x: chunks.append(len(x)) or logits(h, x))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        policy.score(GROUPS)
    assert chunks == [4, 4, 4, 4, 2]  # the 18 answer tokens, and no prompt token
    assert not [shape for shape in kept if 97 in shape]


@pytest.mark.parametrize(
    ("architecture", "engine", "reference_engine"),
    [("llama", "auto", "auto"), ("llama", "auto", "plain"), ("t5", "plain", "auto")],
)
def test_exact_kl_and_its_gradient(tmp_path, small_chunks, architecture, engine, reference_engine):
    folder = tiny.save(tmp_path, architecture)
    policy, twin = (tiny.policy(folder, LORA, engine=name) for name in (engine, "plain"))
    tiny.nudge(policy.model)
    tiny.nudge(twin.model)
    reference = tiny.policy(folder, engine=reference_engine)
    own, other = (tiny.log_softmaxes(one.model, GROUPS, 0.7) for one in (twin, reference))
    expected = [(p.exp() * (p - q)).sum(-1) for p, q in zip(own, other, strict=True)]

    scores = policy.score(GROUPS, 0.7, reference.states(GROUPS))
    kl = scores.kl[scores.mask]
    assert kl.min() > 1e-4
    assert not scores.kl[~scores.mask].any()
    tiny.assert_close(kl, torch.cat(expected))
    tiny.assert_close(tiny.gradients(policy.model, [kl]), tiny.gradients(twin.model, expected))


@pytest.mark.parametrize(
    ("architecture", "train", "dtype"),
    [("gpt2", LORA, "bfloat16"), ("bart", FULL, "bfloat16"), ("qwen2", LORA, "float16")],
)
def test_half_precision_is_close_to_fp32(tmp_path, architecture, train, dtype):
    folder = tiny.save(tmp_path, architecture)
    half, whole = (tiny.policy(folder, train, dtype=name) for name in (dtype, "float32"))
    tiny.nudge(half.model)
    tiny.nudge(whole.model)
    (logprobs, gradients), (exact_logprobs, exact_gradients) = outcome(half), outcome(whole)
    assert 0 < (torch.cat(logprobs) - torch.cat(exact_logprobs)).abs().mean() < 0.03
    assert {row.dtype for row in [*logprobs, *gradients.values()]} == {torch.float32}
    flat = (torch.cat([g.flatten() for g in one.values()]) for one in (gradients, exact_gradients))
    assert torch.cosine_similarity(*flat, dim=0) > 0.99


def test_bf16_logits_far_from_zero_keep_their_digits():
    torch.manual_seed(0)
    weight, hidden = 0.1 * torch.randn(512, 64), torch.randn(8, 64)
    weight[:, 0], hidden[:, 0] = -1, 100
    weight, hidden = weight.bfloat16(), hidden.bfloat16()
    exact = (hidden.float() @ weight.float().T).log_softmax(-1)
    assert ((hidden @ weight.T).float().log_softmax(-1) - exact).abs().max() > 0.2
    assert (head.LMHead(weight)(hidden).float().log_softmax(-1) - exact).abs().max() < 0.02


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_prompt_states_are_the_last_layers(tmp_path, device, architecture, engine):
    policy = tiny.policy(tiny.save(tmp_path, architecture), engine=engine, micro_batch_tokens=12)
    trunk = policy.model.get_encoder() if architecture == "t5" else policy.model.base_model
    prompts = [group.prompt for group in GROUPS]
    expected = {i: trunk(torch.tensor([ids], device=device))[0][0] for i, ids in enumerate(prompts)}
    tiny.assert_close(dict(policy.prompt_states(prompts)), expected)
