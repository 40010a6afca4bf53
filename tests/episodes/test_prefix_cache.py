"""A turn computes only the tokens that the last prompt lacked, and samples as if it had not."""

import pytest
import tiny
import torch

from upweight.engine.causal import CausalEngine
from upweight.engine.kernels import varlen
from upweight.engine.packing import PackedRow
from upweight.engine.prefix_cache import PrefixCache
from upweight.engine.sampler import SamplingParams

PARAMS = SamplingParams(max_tokens=3, temperature=1.0, samples=2)
A, B, C, D = (group.prompt for group in tiny.groups((9,), (5,), (4,), (3,)))
TURNS = [[A, B], [A + C, A + D, B + D, C], [A + C + D, B + D, A + D + B]]


def assert_unchanged(policy, cache):
    for prompts in TURNS:
        keys = [[place] for place in range(len(prompts))]
        ours, plain = (policy.sample(prompts, keys, PARAMS, prefixes=it) for it in (cache, None))
        for one, other in zip(sum(ours, []), sum(plain, []), strict=True):  # noqa: RUF017
            assert one.ids == other.ids
            assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)


@pytest.mark.parametrize("engine", ["auto", "static"])
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])  # absolute positions; a window
def test_only_new_tokens_are_computed(architecture, engine, tmp_path, spy):
    policy = tiny.policy(tiny.save(tmp_path, architecture), engine=engine)
    prefills = spy(CausalEngine, "prefill")
    assert_unchanged(policy, policy.decoder.prefix_cache())
    computed = [sum(call.args[1].counts) for call in prefills]
    assert computed[::2] == [9 + 5, 4 + 3 + 3 + 4, 3 + 3 + 5]


def test_what_does_not_fit_is_computed_again(llama):
    assert_unchanged(tiny.policy(llama), cache := PrefixCache(max_tokens=20))
    assert cache.tokens == 14


def test_a_kernel_gets_a_query_for_each_key(llama, monkeypatch):
    monkeypatch.setattr(varlen, "has_kernel", lambda layer, query: True)
    monkeypatch.setattr(PackedRow, "__call__", PackedRow.looped_attention)
    assert_unchanged(tiny.policy(llama), PrefixCache(100))


def test_the_cache_is_the_first_to_go_when_memory_runs_out(llama, monkeypatch):
    policy, extended, calls = tiny.policy(llama), PrefixCache.extended, iter(range(100))

    def failing(*arguments):
        if next(calls) == 3:  # in the middle of the second turn
            raise torch.OutOfMemoryError
        return extended(*arguments)

    monkeypatch.setattr(PrefixCache, "extended", failing)
    assert_unchanged(policy, cache := PrefixCache(100))
    assert cache.tokens == 0
