"""What an update costs: its reads of the device, the items it skips, and its micro-batch."""

from contextlib import nullcontext
from dataclasses import replace
from functools import wraps

import pytest
import torch
import toy
from reads import Reads

from upweight.methods.config import TrainConfig
from upweight.methods.grpo import GRPO, grpo_loss
from upweight.models.policy import Policy
from upweight.planning import micro_batch
from upweight.sources.online.loader import RolloutLoader
from upweight.training.learner import PolicyLearner

ALONE = {"val": "none", "test": "none"}


def varies_for_some(prompts, completions):
    pairs = zip(prompts, completions, strict=True)
    return [len(completion) * ("film" in prompt) for prompt, completion in pairs]


@pytest.mark.parametrize("method", ["dpo", "sft", "a_reg", "grpo"])
def test_an_update_reads_the_device_at_most_six_times(
    tmp_path, llama, toy_logs, toy_prompts, spy, method
):
    pairs = toy.write(tmp_path / "pairs.jsonl", toy.pairs(64))
    # The second of these updates is on the first one's rollout, so no sampling is counted.
    online = {"data": toy_prompts, "reward": varies_for_some, "samples": 2, "rollout_epochs": 2}
    given = {"dpo": {"data": pairs}, "grpo": online}.get(method, {"data": toy_logs})
    given |= {"imitate": "all"} if method == "sft" else {}
    given |= ALONE | {
        "method": method,
        "model": llama,
        "batch_size": 32,
        "steps": 2,
        "save_every": 2,
    }
    reads, passes = Reads(), spy(PolicyLearner, "loss")

    def around_the_second_update(row):
        if row["step"] == 1:
            passes.clear()
            reads.__enter__()
        else:
            reads.__exit__(None, None, None)

    given |= {"engine": "static", "micro_batch_tokens": 16, "callbacks": [around_the_second_update]}
    toy.train(tmp_path / "run", **given)
    assert len(passes) > 6
    assert 0 < reads.counts.total() <= 6, reads.counts


@pytest.mark.parametrize("method", ["dpo", "kto", "a_lol", "ppo"])
def test_a_pass_keeps_to_its_device_and_never_reads_it(
    tmp_path, llama, toy_logs, toy_prompts, spy, monkeypatch, method
):
    """The meta device has no values to read, and refuses to mix with a CPU's tensors."""
    given = {"data": toy_prompts, "reward": toy.reward} if method == "ppo" else {"data": toy_logs}
    passes = spy(PolicyLearner, "loss")
    toy.train(tmp_path, method=method, model=llama, steps=1, batch_size=4, **given | ALONE)
    learner, *arguments = passes[-1].args
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It has none either.
    learner.hardware.device = torch.device("meta")
    for module in filter(None, [learner.model, learner.critic and learner.critic.head]):
        module.to("meta")
    learner.loss(*arguments).total.backward()
    assert all(weight.grad.is_meta for weight in learner.parameters().values())


@pytest.fixture
def online(tmp_path, llama, toy_prompts, spy):
    """Trains, and gives the run and how many completions each update skipped."""
    updates = spy(RolloutLoader, "update")
    usual = ALONE | {"model": llama, "data": toy_prompts, "reward": varies_for_some, "lr": 0.002}
    usual |= {"batch_size": 6, "rollout_size": 6, "samples": 3, "optimizer": "sgd"}

    def train(name, **given):
        updates.clear()
        run = toy.train(tmp_path / name, **usual | given)
        return run, [len(call.result.skipped) for call in updates]

    return train


@pytest.mark.parametrize("name", ["grpo", "gspo", "cispo", "dr_grpo", "rloo"])
def test_skipping_answers_without_an_advantage_changes_nothing(online, spy, monkeypatch, name):
    scored = spy(Policy, "score")
    given = {"method": name, "steps": 2, "rollout_epochs": 2, "kl_weight": 0, "clip": 0.2}
    run, skipped = online("skipping", **given)
    rows = sum(len(call.args[1]) for call in scored)
    scored.clear()
    monkeypatch.setattr(TrainConfig, "is_advantage_weighted", False)
    whole, none = online("whole", **given)
    assert none == [0, 0] and 0 < skipped[0] == skipped[1] < 18
    assert rows == sum(len(call.args[1]) for call in scored) - skipped[0]
    for ours, theirs in zip(toy.updates(run), toy.updates(whole), strict=True):
        assert ours["grad_norm"] > 0
        assert ours.keys() == theirs.keys()
        for key in ours.keys() - {"seconds"}:
            is_number = isinstance(ours[key], float)
            assert ours[key] == (pytest.approx(theirs[key], abs=1e-5) if is_number else theirs[key])
    torch.testing.assert_close(toy.weights(run), toy.weights(whole))


@pytest.mark.parametrize(
    "given",
    [
        {"method": "grpo", "kl_weight": 0.1},
        {"method": "grpo", "entropy_weight": 0.1},
        {
            "method": replace(
                GRPO, name="own", loss=wraps(grpo_loss)(lambda *args: grpo_loss(*args))
            )
        },
        {"method": "ppo", "kl_weight": 0},
    ],
)
def test_nothing_is_skipped_where_another_term_may_have_a_gradient(online, given):
    assert online("run", steps=1, **given)[1] == [0]


def test_the_micro_batch_follows_free_memory(tmp_path, llama, toy_logs, monkeypatch, spy):
    loaded, estimates = spy(PolicyLearner, "micro_batches"), spy(micro_batch, "estimate")

    def tokens(free, **given):
        monkeypatch.setattr(micro_batch, "free_bytes", lambda _: free)
        given |= ALONE | {"method": "sft", "model": llama, "data": toy_logs, "steps": 1}
        run = toy.train(tmp_path / str(len(loaded)), **given)
        assert ("micro_batch_tokens: null" in run.config.read_text()) == (len(given) == 6)
        return loaded[-1].args[0].hardware.micro_batch_tokens

    assert (tokens(None), tokens(10**12, micro_batch_tokens=99), estimates) == (1024, 99, [])
    assert (tokens(10**12), tokens(0)) == (2**15, 256)
    found = estimates[0].result
    needed = found.peak + found.activations * (3000 / found.micro_batch_tokens - 1)
    assert tokens(needed / 0.8) == 2048
    monkeypatch.setattr(micro_batch.processes, "gather", lambda own, *_: [own, 0])
    settings, splits = estimates[0].args[:2]
    assert micro_batch.with_micro_batch(settings, splits).micro_batch_tokens == 256
