"""A turn computes only the tokens that the last prompt lacked, and samples as if it had not."""

import pytest
import tiny
import torch

from upweight.engine.causal import CausalEngine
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
    computed = [call.args[1].size for call in prefills]
    assert computed[::2] == [9 + 5, 4 + 3 + 3 + 4, 3 + 1 + 5]


def test_what_does_not_fit_is_computed_again(llama):
    assert_unchanged(tiny.policy(llama), cache := PrefixCache(max_tokens=20))
    assert cache.tokens == 14


def test_the_cache_is_the_first_to_go_when_memory_runs_out(llama, monkeypatch):
    policy, attend, calls = tiny.policy(llama), PackedRow.__call__, iter(range(100))

    def failing(*arguments):
        if next(calls) == 5:  # in the middle of the second turn
            raise torch.OutOfMemoryError
        return attend(*arguments)

    monkeypatch.setattr(PackedRow, "__call__", failing)
    assert_unchanged(policy, cache := PrefixCache(100))
    assert cache.tokens == 0
