"""Fast paths that tiny models on a CPU would not reach by themselves."""

import logging
from itertools import pairwise

import pytest
import tiny
import torch

from upweight.engine import joined, packing
from upweight.engine.decode import cache
from upweight.engine.kernels import matmul, varlen
from upweight.engine.sampler import SamplingParams

GROUPS = tiny.groups((9, 7, 1, 3), (1, 6), (5, 1))
needs_onednn = pytest.mark.skipif(not matmul.can_prepack(torch.float32), reason="needs x86 oneDNN")


def twins(folder, train, **settings):
    policies = [tiny.policy(folder, train, engine=name, **settings) for name in ("auto", "plain")]
    for policy in policies:
        tiny.nudge(policy.model)
    return policies


def outcome(policy):
    rows = policy.logprobs(GROUPS)
    return rows, tiny.gradients(policy.model, rows)


@pytest.fixture
def any_size(monkeypatch, kernels):
    monkeypatch.setattr(matmul, "_MIN_WEIGHTS", 0)
    kernels(softmax_logits=3 * len(tiny.VOCABULARY))
    monkeypatch.setattr(cache, "_LEAST_GROWTH", 4)
    monkeypatch.setattr(cache, "_ALIGNMENT", 1)


@needs_onednn
@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "t5"])
def test_fp32_products_through_onednn(tmp_path, any_size, architecture):
    fast, plain = twins(tiny.save(tmp_path, architecture), {"lora_rank": 4})
    with torch.profiler.profile() as profile:
        found = outcome(fast)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}
    tiny.assert_close(found, outcome(plain))


def test_a_feed_forward_layer_that_is_partly_adapted(tmp_path):
    folder = tiny.save(tmp_path, "llama", mlp_bias=True)
    fast, plain = twins(folder, {"lora_targets": ["q_proj", "up_proj"]})
    tiny.assert_close(outcome(fast), outcome(plain))


@needs_onednn
@pytest.mark.parametrize(
    ("architecture", "train", "settings"),
    [
        ("gpt2", {"lora_rank": 2}, {}),
        ("qwen2", {"lora_targets": ["q_proj", "v_proj", "down_proj"]}, {}),
        ("llama", {"lora_rank": 0}, {}),
        ("llama", {"lora_rank": 2}, {"quantize": "nf4"}),
        ("bart", {"lora_rank": 2}, {}),
        ("t5", None, {}),
    ],
)
def test_prepacked_weights_draw_as_plain_ones_and_are_let_go(
    tmp_path, any_size, spy, architecture, train, settings
):
    fast, plain = twins(tiny.save(tmp_path, architecture), train, **settings)
    forwards = [vars(module).get("forward") for module in fast.model.modules()]
    copies = spy(joined, "prepack")
    for seed in range(2):  # The second time, the weights have moved.
        asked = (
            [group.prompt for group in GROUPS],
            [[0], [1], [2]],
            SamplingParams(9, 1.5, samples=3),
        )
        ours, theirs = ([s for g in policy.sample(*asked) for s in g] for policy in (fast, plain))
        assert [one.ids for one in ours] == [one.ids for one in theirs]
        tiny.assert_close([one.logprobs for one in ours], [one.logprobs for one in theirs])
        for policy in (fast, plain):
            tiny.nudge(policy.model, seed)
    assert copies
    assert forwards == [vars(module).get("forward") for module in fast.model.modules()]


def as_documented(query, key, value, starts_q, starts_k, _, __, layer):
    """What torch's kernel computes. It has no CPU form."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    outputs = []
    for (a, b), (c, d) in zip(pairwise(starts_q), pairwise(starts_k), strict=True):
        behind = torch.arange(d - c)[a - b :, None] - torch.arange(d - c)
        hidden = (behind < 0) | (behind >= (layer.window or d - c))
        scores = torch.einsum("qhs,khs->hqk", query[a:b], key[c:d]) * layer.scale
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khs->qhs", weights, value[c:d]))
    return torch.cat(outputs), None


def misaligned(*args, **options):
    return as_documented(*args, **options)[0].flip(0), None


@pytest.mark.parametrize("kernel", [as_documented, misaligned])
def test_the_variable_length_kernel_is_used_only_if_it_is_right(
    tmp_path, monkeypatch, caplog, spy, kernel
):
    monkeypatch.setattr(varlen, "has_kernel", lambda *_: True)
    monkeypatch.setattr(varlen, "flash_attention", kernel)
    packing._kernel_agrees.cache_clear()
    fast, plain = twins(tiny.save(tmp_path, "qwen2"), {"lora_rank": 4})  # one layer has a window
    calls = spy(varlen, "flash_attention")
    with caplog.at_level(logging.INFO, "upweight"):
        tiny.assert_close(outcome(fast), outcome(plain))
    packing._kernel_agrees.cache_clear()
    is_right = kernel is as_documented
    assert (len(calls), "Not using" in caplog.text) == ((4, False) if is_right else (2, True))


@needs_onednn
def test_a_layer_that_computes_in_its_own_way_is_not_prepacked(tmp_path, any_size):
    class Scaled(torch.nn.Linear):  # as an 8-bit layer is
        def forward(self, x):
            return super().forward(x) * 50

    fast, plain = twins(tiny.save(tmp_path, "llama"), None)
    for policy in (fast, plain):
        policy.model.model.layers[0].mlp.down_proj.__class__ = Scaled
    asked = [GROUPS[0].prompt], [[0]], SamplingParams(9, 1.5, samples=3)
    ours, theirs = ([one.logprobs for one in p.sample(*asked)[0]] for p in (fast, plain))
    tiny.assert_close(ours, theirs)
