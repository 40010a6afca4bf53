"""Tokens outside a loss mask are context: no loss, advantage or count sees them."""

from dataclasses import replace

import pytest
import tiny
import torch
import toy
from pytest import approx
from torch.overrides import TorchFunctionMode

import upweight
from upweight.data.records import Group
from upweight.methods.config import TrainConfig
from upweight.methods.registry import registered
from upweight.sampling.generator import LocalGenerator

BARE = {"val": "none", "test": "none", "optimizer": "sgd", "lr": 0.1, "steps": 2}
ONLINE = [n for n, m in registered().items() if isinstance(m.source, upweight.Rollouts)]
ON_ROLLOUTS = {"batch_size": 2, "samples": 4, "kl_weight": 0.1, "entropy_weight": 0.01}
ON_ROLLOUTS |= {"rollout_size": 2, "rollout_epochs": 2, "mask_truncated": False}


def by_first_token(completion_ids):
    return [ids[0] % 3 for ids in completion_ids]


@pytest.fixture
def with_context(monkeypatch):
    """From now on each rollout ends with two tokens that were not sampled, and junk about them."""
    generate = LocalGenerator.generate

    def extended(one):
        junk = {key: [*getattr(one, key), 9.0, 9.0] for key in ("logprobs", "entropies")}
        values = one.values and [*one.values, 9.0, 9.0]
        mask = [True] * len(one.ids) + [False] * 2
        return replace(one, ids=[*one.ids, 5, 6], loss_mask=mask, values=values, **junk)

    def generating(*arguments):
        return [list(map(extended, group)) for group in generate(*arguments)]

    return lambda: monkeypatch.setattr(LocalGenerator, "generate", generating)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((name, ON_ROLLOUTS) for name in ONLINE),
        ("ppo", ON_ROLLOUTS | {"critic": "separate", "engine": "plain"}),
        *((name, {"rounds": 2, "rollout_size": 4, "samples": 4}) for name in ("a_reg", "a_lol_kl")),
    ],
)
def test_context_from_a_generator_changes_no_metric(
    method, settings, with_context, gpt2, toy_prompts, tmp_path
):
    def rows(name):
        given = BARE | settings | {"model": gpt2, "data": toy_prompts, "reward": by_first_token}
        given |= {"teacher": gpt2} if method == "distill" else {}
        updates = toy.updates(toy.train(tmp_path / name, method=method, **given))
        return [{k: v for k, v in row.items() if k not in ("sample", "seconds")} for row in updates]

    plain = rows("plain")
    assert plain[0]["grad_norm"] > 0
    with_context()
    assert rows("extended") == [approx(row, rel=1e-3, abs=1e-4) for row in plain]


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_masked_tokens_are_read_but_not_scored(engine, llama):
    policy = upweight.load_policy(llama, dtype="float32", engine=engine)
    groups = tiny.groups((3, 5, 2))
    masks = [[False, True, False, False, True], [False, False]]
    masked = policy.logprobs([Group(groups[0].prompt, groups[0].completions, masks)])
    whole = tiny.logprobs(policy.model, groups)
    tiny.assert_close(masked, [row * torch.tensor(m) for row, m in zip(whole, masks, strict=True)])


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_entropies_and_their_gradients_are_the_softmaxs(engine, llama):
    policy, groups = tiny.policy(llama, {"lora_rank": 0}, engine=engine), tiny.groups((3, 5, 2))
    scores = policy.score(groups, temperature=0.7, entropy=True)
    expected = [-(r.exp() * r).sum(-1) for r in tiny.log_softmaxes(policy.model, groups, 0.7)]
    tiny.assert_close([scores.entropy[scores.mask]], [torch.cat(expected)])
    found, wanted = (
        tiny.gradients(policy.model, it) for it in ([scores.entropy[scores.mask]], expected)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-5)


class NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("item", "tolist", "__bool__", "__float__", "nonzero")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", registered())
def test_no_loss_waits_for_the_device(method, gpt2, toy_logs, tmp_path, monkeypatch):
    loss_function, calls = TrainConfig.loss_function, []

    def watched(config):
        def compute(batch):
            with NoReads():
                calls.append(loss_function(config)(batch))
            return calls[-1]

        return compute

    monkeypatch.setattr(TrainConfig, "loss_function", watched)
    online = ON_ROLLOUTS | {"reward": toy.reward} if method in ONLINE else {}
    online |= {"teacher": gpt2} if method == "distill" else {}
    data = toy.write(tmp_path / "data.jsonl", toy.logs(4))
    toy.train(
        tmp_path / "run", method=method, model=gpt2, data=data, **BARE | online | {"steps": 1}
    )
    assert all(isinstance(mean.total, torch.Tensor) for mean in calls[0].metrics.values())
