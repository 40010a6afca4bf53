"""Rollouts: what is trained on, what a failing reward does, and how credit is given."""

from dataclasses import replace
from statistics import fmean, stdev

import pytest
import tiny
import torch
import toy
from pytest import approx

from upweight.models.decoder import Decoder
from upweight.models.policy import Policy
from upweight.rewards.failures import RewardFailure
from upweight.sources.online import loader as online
from upweight.sources.online.loader import RolloutLoader

PLAIN_PPO = {"method": "ppo", "rollout_size": 4, "rollout_epochs": 1, "kl_weight": 0}
PLAIN_PPO |= {"whiten_advantages": False, "normalize_rewards": False}


@pytest.fixture
def train(gpt2, toy_prompts, tmp_path):
    def run(out="run", **settings):
        usual = {"method": "grpo", "reward": toy.reward, "batch_size": 4, "samples": 4, "steps": 1}
        usual |= {"model": gpt2, "data": toy_prompts, "val": "none", "test": "none"}
        return toy.train(tmp_path / out, **usual | settings)

    return run


@pytest.fixture
def updates(spy):
    return spy(RolloutLoader, "update")


def drawn(call):
    """With the answers that have no advantage, and so need no backward pass."""
    return [*call.result.items, *call.result.skipped]


def test_the_sampled_ids_are_trained_on_and_empty_answers_are_scored(train, updates, spy):
    rollouts, scored, texts = spy(Policy, "sample"), spy(Policy, "score"), []

    def remembering(completions):
        texts.extend(completions)
        return toy.reward(completions)

    [row] = toy.updates(train(reward=remembering, samples=32, temperature=3))
    sampled = sorted(one.ids for group in rollouts[0].result for one in group)
    trained = [call.args[1] for call in scored if call.result.logprobs.requires_grad]
    assert sorted(group.completions[0] for batch in trained for group in batch) == sampled
    # Text hides BOS, so encoding it again would have lost these tokens.
    assert any(tiny.VOCABULARY["<bos>"] in ids for ids in sampled)
    assert [0] in sampled and "" in texts
    assert (len(texts), row["reward_failures"]) == (128, 0)


@pytest.mark.parametrize("method", ["ppo", "grpo", "rloo"])
def test_an_unscored_answer_is_left_out_and_one_that_breaks_the_reward_is_worst(
    method, train, updates
):
    def patchy(completions):
        # The first prompt keeps one answer, and the others all four.
        return [None, None, None, 3, float("nan"), float("inf"), 5, 3] + [4] * 8

    [row] = toy.updates(train(method=method, reward=patchy, rollout_size=4))
    rewards = sorted(item.token_rewards.sum().item() for item in drawn(updates[0]))
    assert rewards == [0, 0] + [3] * (2 if method == "ppo" else 1) + [4] * 8 + [5]
    assert (row["reward_failures"], row["reward"]) == (5, approx(43 / 13))


@pytest.mark.parametrize("allowed", [0.2, 1])
def test_too_many_failures_stop_with_a_checkpoint_that_resumes(allowed, train):
    answered, mended = [], []

    def service(completions):
        if len(answered) == 2 and not mended:
            return [None] * len(completions)
        answered.append(completions)
        return toy.reward(completions)

    settings = {"reward": service, "steps": 4, "save_every": 100, "max_reward_failures": allowed}
    with pytest.raises(RewardFailure, match="Mend the reward"):
        train(**settings)
    mended.append(True)
    resumed = train(resume=True, **settings)
    assert len(answered) == 4
    torch.testing.assert_close(
        toy.weights(resumed), toy.weights(train("whole", **settings)), rtol=0, atol=0
    )


@pytest.mark.parametrize("method", ["grpo", "rloo"])
def test_equal_rewards_give_exactly_no_gradient(method, train):
    def constant(completions):
        return [0.2] * len(completions)

    [row] = toy.updates(train(method=method, reward=constant, samples=7, kl_weight=0))
    assert (row["loss"], row["grad_norm"], row["constant_groups"]) == (0, 0, 1)


def test_group_advantages_compare_answers_to_one_prompt(train, updates, tmp_path):
    def scores(completions):
        return [0, 1, 5, 10, 10, 10]

    settings = {"reward": scores, "batch_size": 2, "samples": 3}
    train("grpo", **settings)
    train("rloo", method="rloo", kl_weight=0, **settings)
    train(
        "kl",
        method="rloo",
        kl_weight=0.5,
        reference=tiny.save(tmp_path / "other", seed=1),
        **settings,
    )
    grpo, rloo, penalized = (
        sorted(drawn(call), key=lambda item: item.token_rewards.sum()) for call in updates
    )
    spread = stdev([0, 1, 5]) + 1e-4
    assert [a.advantages[0] * spread for a in grpo] == approx([-2, -1, 3, 0, 0, 0])
    assert [a.advantages[0] for a in rloo] == approx([-3, -1.5, 4.5, 0, 0, 0])
    first, *others = (answer.kl.sum().item() for answer in penalized[3:])
    assert abs(first - fmean(others)) > 0.1
    assert penalized[3].advantages[0] == approx(-0.5 * (first - fmean(others)), abs=1e-5)


@pytest.fixture
def early_bonus(monkeypatch):
    """Every answer also earns 2 on its first token."""
    build = online.experience_of

    def with_bonus(*args):
        experience = build(*args)
        bonus = 2.0 * (torch.arange(len(experience.group.completions[0])) == 0)
        return replace(experience, token_rewards=experience.token_rewards + bonus)

    monkeypatch.setattr(online, "experience_of", with_bonus)


def test_a_return_holds_the_rewards_from_its_token_on(train, updates, early_bonus):
    def one(completions):
        return [1] * len(completions)

    train(reward=one, gamma=0.5, gae_lambda=1, steps=3, lr=0.01, temperature=3, **PLAIN_PPO)
    expected = {1: [3], 2: [2.5, 1], 3: [2.25, 0.5, 1], 4: [2.125, 0.25, 0.5, 1]}
    answers = [item for call in updates for item in call.result.items]
    assert len({len(answer.group.completions[0]) for answer in answers}) > 2
    assert answers[-1].values.abs().min() > 0
    for answer in answers:
        assert answer.returns.tolist() == approx(
            expected[len(answer.group.completions[0])], abs=1e-5
        )
    for update in (call.result for call in updates):
        # Answers of one length have the same discounted reward, and so no advantage.
        has_signal = len({len(answer.mask) for answer in update.items}) > 1
        for answer in update.items:
            surprise = has_signal * (answer.returns - answer.values)
            torch.testing.assert_close(answer.advantages, surprise)


def test_the_kl_penalty_falls_on_every_token(train, updates, tmp_path):
    reference = tiny.save(tmp_path / "other", seed=1)
    train(**PLAIN_PPO | {"kl_weight": 0.5, "gamma": 0, "reference": reference})
    for answer in updates[0].result.items:
        assert answer.kl.abs().min() > 0
        torch.testing.assert_close(answer.returns, answer.token_rewards - 0.5 * answer.kl)


@pytest.mark.parametrize("offset", [0, 3000])
@pytest.mark.parametrize("grouped", [False, True])
def test_totals_are_standardised_by_all_rewards_so_far(
    grouped, offset, train, updates, early_bonus
):
    def shifted(completions):
        return [offset + len(text) / 16 for text in completions]

    def paid(answer, items):
        others = [one for one in items if one.group.prompt == answer.group.prompt]
        others = [one.token_rewards.sum().item() for one in others if one is not answer]
        return answer.token_rewards.sum().item() - (fmean(others) if grouped else 0)

    settings = {"reward": shifted, "normalize_rewards": True, "group_baseline": grouped}
    train(**PLAIN_PPO | settings, gae_lambda=1, steps=2)
    seen = []
    for call in updates:
        totals = [paid(answer, call.result.items) for answer in call.result.items]
        seen += totals
        expected = [(total - fmean(seen)) / stdev(seen) for total in totals]
        assert [answer.returns[0] for answer in call.result.items] == approx(expected, abs=5e-3)


def test_advantages_are_whitened_over_each_update(train, updates):
    train(method="ppo", rollout_size=8, steps=2)
    for call in updates:
        flat = torch.cat([item.advantages for item in call.result.items])
        assert (flat.mean(), flat.std(), len(flat)) == approx((0, 1, call.result.tokens), abs=1e-4)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_rollout_values_are_the_critics(critic, engine, train, updates):
    run = train(critic=critic, engine=engine, steps=2, lr=0.01, **PLAIN_PPO)
    stored = torch.cat([item.values for item in updates[1].result.items])
    assert stored.abs().max() > 0.01
    assert toy.updates(run)[1]["value"] == approx(stored.mean().item(), abs=1e-5)
    folder = run.model / ("critic" if critic == "separate" else "")
    assert (folder / "value_head.safetensors").is_file()


@pytest.mark.parametrize(("target", "factor"), [(1e-3, 1.02), (1e3, 0.98)])
def test_the_kl_weight_adapts_after_each_rollout(target, factor, train, tmp_path):
    # 16 answers of a horizon of 160, with the error clamped at ±0.2.
    settings = {"kl_weight": 0.1, "adaptive_kl": target, "adaptive_kl_horizon": 160, "steps": 3}
    run = train(reference=tiny.save(tmp_path / "other", seed=1), **PLAIN_PPO | settings)
    assert [row["kl_weight"] for row in toy.updates(run)] == approx(
        [0.1, 0.1 * factor, 0.1 * factor**2]
    )


@pytest.mark.parametrize(("target", "rollouts"), [(1e-6, [1, 1, 2, 2]), (1e3, [1, 1, 1, 2])])
def test_a_rollout_is_left_once_the_policy_passes_the_target_kl(target, rollouts, train):
    run = train(rollout_epochs=3, target_kl=target, steps=4, lr=0.01)
    assert [row["rollout"] for row in toy.updates(run)] == rollouts


def test_an_epoch_takes_each_prompt_once_for_each_pass(train, updates):
    train(rollout_size=32, batch_size=16, rollout_epochs=2, samples=2, steps=None, epochs=1)
    batches = [{tuple(item.group.prompt) for item in drawn(call)} for call in updates]
    assert [len(batch) for batch in batches] == [16, 16, 16, 16, 8, 8]
    assert batches[0] | batches[1] == batches[2] | batches[3]
    assert batches[0] not in batches[2:]
    assert len(set.union(*batches)) == 40


def test_a_rollout_logs_its_diagnostics(train, spy):
    rollouts = spy(Policy, "sample")
    rewards = [{"use": toy.reward, "name": "nice", "weight": 2}, "length,train=false"]
    [row] = toy.updates(train(reward=rewards, temperature=2))
    samples = [one for group in rollouts[0].result for one in group]
    texts = [tiny.tokenizer().decode([t for t in one.ids if t > 1]) for one in samples]
    scores = toy.reward(texts)
    expected = {
        "reward": 2 * fmean(scores),
        "reward/nice": fmean(scores),
        "reward/length": fmean(len(text.split()) for text in texts),
        "entropy": fmean(entropy for one in samples for entropy in one.entropies),
        "length": fmean(len(one.ids) for one in samples),
        "stop_rate": fmean(one.ids[-1] == 0 for one in samples),
        "constant_groups": fmean(len(set(scores[i : i + 4])) == 1 for i in range(0, 16, 4)),
        "kl": 0,
    }
    assert {name: row[name] for name in expected} == approx(expected, abs=1e-4)
    assert row["sample"].strip() == texts[0]


def test_a_function_can_reward_single_tokens(train, updates):
    def first_token(completion_ids):
        return [{"tokens": [1.0] + [0.0] * (len(ids) - 1)} for ids in completion_ids]

    rewards = [{"use": first_token, "weight": 0.5}, lambda completions: [2] * len(completions)]
    [row] = toy.updates(train(**PLAIN_PPO, reward=rewards, gae_lambda=1))
    answers = [
        answer for answer in updates[0].result.items if len(answer.group.completions[0]) == 4
    ]
    assert answers and row["reward"] == 2.5
    for answer in answers:
        assert answer.token_rewards.tolist() == [0.5, 0, 0, 2]
        assert answer.returns.tolist() == approx([2.5, 2, 2, 2])


def test_a_rollout_whose_only_reward_failed_gives_way_to_the_next(train):
    outcomes = iter([None, 1.0, 0.0])
    single = {**PLAIN_PPO, "rollout_size": 1, "batch_size": 1, "samples": 1, "steps": 2}
    rows = toy.updates(train(**single, reward=lambda completions: [next(outcomes)]))
    assert [(row["rollout"], row["reward"]) for row in rows] == [(2, 1.0), (3, 0.0)]


def test_cut_off_answers_set_the_baseline_and_are_not_trained_on(train, updates):
    settings = {"samples": 32, "batch_size": 1, "temperature": 3}
    train("all", **settings), train("masked", mask_truncated=True, **settings)
    whole, masked = (call.result for call in updates)
    ended = [one for one in whole.items if one.group.completions[0][-1] == 0]
    assert 0 < len(ended) < 32 == masked.examples
    assert [(i.group, i.advantages.tolist()) for i in masked.items] == [
        (i.group, i.advantages.tolist()) for i in ended
    ]
    assert masked.tokens == sum(len(one.advantages) for one in ended)


def test_a_rollout_that_was_all_cut_off_trains_nothing_and_says_so(train, caplog, monkeypatch):
    monkeypatch.setattr(Decoder, "has_ended", lambda *_: False)
    [row] = toy.updates(train(method="dapo", target_kl=1))
    assert (row["loss"], row["grad_norm"]) == (0, 0)
    assert "Raise --max-completion-tokens" in caplog.text


@pytest.mark.parametrize(("buffer", "ended"), [(0, [0, 0, 0, 0]), (2, [0, 0, 1.5, 3])])
def test_a_penalty_falls_on_cut_off_answers_and_grows_within_the_buffer(
    buffer, ended, train, updates
):
    settings = {"truncation_penalty": 3, "truncation_buffer": buffer, "samples": 64}
    [row] = toy.updates(train(reward=lambda prompts: [1] * len(prompts), temperature=3, **settings))
    found = {(len(i.advantages), i.stopped): 1 - i.rewards.item() for i in updates[0].result.items}
    assert found == {(4, False): 3} | {(n + 1, True): less for n, less in enumerate(ended)}
    assert row["reward"] == 1


@pytest.mark.parametrize(("most", "resamples", "varied"), [(1, 1, 2), (5, 3, 4)])
def test_prompts_with_equal_rewards_are_replaced_by_the_next_ones(
    most, resamples, varied, train, updates
):
    asked = []

    def one_in_four(prompts):
        asked.extend(prompts)
        return [0, 1] + [1] * 6

    first, second = toy.updates(train(reward=one_in_four, samples=2, max_resamples=most, steps=2))
    assert (first["resamples"], first["constant_groups"]) == (resamples, 0.75)
    assert len(set(asked)) == 2 * 4 * (resamples + 1)
    items = drawn(updates[0])
    assert (len(items), sum(item.advantages[0] > 0 for item in items)) == (8, varied)
    assert second["rollout"] == 2 * (resamples + 1)
