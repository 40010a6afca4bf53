"""--max-staleness 1: what runs beside what, which weights sample, and how the loss allows."""

import threading
import time

import pytest
import torch
import toy
from pytest import approx

from upweight.errors import UserError
from upweight.losses.batch import Batch
from upweight.losses.importance import importance_weighted
from upweight.losses.policy_gradient import token_clipped_loss
from upweight.sources.online.loader import RolloutLoader
from upweight.training.collector import Collector

PATIENCE = 60


def test_each_tokens_gradient_is_weighted_up_to_the_cap():
    old = torch.tensor([[0.2, 0.6, 0.3, 0.9]]).log()
    logprobs, mask = old.clone().requires_grad_(), torch.tensor([[True, True, True, False]])
    sampled = torch.tensor([[0.4, 0.2, 0.2, torch.nan]]).log()
    batch, metrics = importance_weighted(Batch(logprobs, mask, 3.0 * mask, old, sampled), cap=2)
    loss = token_clipped_loss(batch, (0.8, 1.2))
    loss.total.backward()
    assert logprobs.grad[0].tolist() == approx([-3 * 0.5, -3 * 2, -3 * 1.5, 0])
    assert (loss.metrics["ratio"].value, loss.metrics["clipped_share"].value) == (1, 0)
    assert [mean.value for mean in metrics.values()] == approx([4 / 3, 1 / 3])


def test_a_rollout_is_scored_during_the_update_before_and_the_sampling_after(train, spy):
    sampled, updated, seen = spy(Collector, "sample"), [], []

    def patient(completions):
        """Without overlap, none of what it waits for could happen."""
        number = len(seen)
        for _ in range(PATIENCE * 20):
            if is_met := len(sampled) >= min(number + 2, 4) and len(updated) >= number:
                break
            time.sleep(0.05)
        seen.append(is_met)
        return toy.reward(completions)

    run = train(reward=patient, max_staleness=1, steps=4, callbacks=[updated.append])
    assert seen == [True] * 4 and run.summary["reward_calls"] == 4 * 8
    assert len(sampled) == 5  # The last is kept, unscored, for a continuation.


def test_a_server_samples_during_the_update(vllm, train):
    server, first_update, waits = vllm(), threading.Event(), []

    def hold_the_second_rollout(route, body):
        if body.get("stop_token_ids") and len(server.sampled()) >= 2:
            waits.append(first_update.wait(PATIENCE))

    server.before = hold_the_second_rollout
    train(generator=server.address, max_staleness=1, callbacks=[lambda _: first_update.set()])
    assert waits == [True] * 6


@pytest.mark.parametrize("served", [False, True])
def test_a_rollout_is_one_behind_and_the_loss_starts_from_the_present(served, vllm, train, spy):
    updates, generator = spy(RolloutLoader, "update"), vllm().address if served else "local"
    run = train(max_staleness=1, generator=generator, rollout_epochs=2, steps=6, kl_weight=0.1)
    first, second, third = (call.result.items for call in updates[::2])

    def gap(items, one, other):
        return max((getattr(i, one) - getattr(i, other)).abs().max() for i in items)

    assert gap([*first, *second], "sampled_logprobs", "reference_logprobs") < 1e-4
    assert gap(third, "sampled_logprobs", "reference_logprobs") > 0.05
    assert gap(second, "sampled_logprobs", "old_logprobs") > 0.05
    rows = toy.updates(run)[::2]
    assert [row["ratio"] for row in rows] == [1, 1, 1]
    assert rows[0]["importance_weight"] == approx(1, abs=1e-4) != rows[1]["importance_weight"]


@pytest.mark.parametrize("method", ["ppo", "dapo"])
def test_a_reward_that_fails_in_the_background_leaves_a_run_that_resumes_alike(method, train):
    calls, limit = [], [None]

    def service(completions):
        calls.append(len(completions))
        if len(calls) == limit[0]:
            raise UserError("The service is down.")
        return toy.reward(completions)

    settings = {"method": method, "reward": service, "max_staleness": 1, "steps": 6}
    settings |= {"rollout_size": 2, "save_every": 2}
    settings |= {"mask_truncated": False, "samples": 2} if method == "dapo" else {}
    whole = train("whole", **settings)
    limit[0] = len(calls) - 1
    calls.clear()
    with pytest.raises(UserError, match="down"):
        train(**settings)
    assert len(calls) == limit[0]
    resumed = train(**settings, resume=True)
    assert [row["loss"] for row in toy.updates(resumed)] == [r["loss"] for r in toy.updates(whole)]
    assert all(map(torch.equal, toy.weights(resumed).values(), toy.weights(whole).values()))


@pytest.mark.parametrize(("method", "served"), [("dapo", False), ("ppo", False), ("grpo", True)])
def test_a_continued_run_ends_as_one_long_run(method, served, vllm, train):
    settings = {"method": method, "max_staleness": 1, "schedule": "constant", "rollout_size": 4}
    settings |= {"mask_truncated": False, "samples": 2} if method == "dapo" else {}
    settings |= {"generator": vllm().address} if served else {}
    whole = train("whole", **settings, steps=8)
    train(**settings, steps=4)
    continued = train(**settings, steps=8, resume=True)
    assert all(map(torch.equal, toy.weights(continued).values(), toy.weights(whole).values()))


def test_held_out_reward_rises_with_overlap(train, tmp_path):
    unseen = toy.write(tmp_path / "unseen.jsonl", toy.prompts(56)[40:])
    sizes = {"batch_size": 4, "samples": 8, "steps": 10, "eval_temperature": 1, "eval_samples": 4}
    assert train(max_staleness=1, test=unseen, **sizes).summary["gain"]["low"] > 0.15
