"""--rounds: what is sampled, what it costs, and what is kept of it."""

import pytest
import toy
from pytest import approx
from using import rows

import upweight
from upweight.errors import UserError
from upweight.sources.offline import OfflineLoader

USUAL = {"method": "a_reg", "val": "none", "test": "none", "rounds": 3, "rollout_size": 4}


@pytest.fixture
def train(gpt2, toy_prompts, tmp_path):
    def run(out="run", **settings):
        given = {"model": gpt2, "data": toy_prompts, "reward": toy.reward, "steps": 7, "lr": 0.01}
        return toy.train(tmp_path / out, **USUAL | given | settings)

    return run


def test_each_round_scores_new_prompts_once_and_trains_on_all_so_far(train, spy):
    updates = spy(OfflineLoader, "update")
    run = train(batch_size=100)
    assert [row["round"] for row in toy.updates(run)] == [1, 1, 2, 2, 3, 3, 3]
    assert [len(call.result.items) for call in updates] == [8, 8, 16, 16, 24, 24, 24]
    assert run.summary["reward_calls"] == 24

    kept = upweight.read(run.path / "sampled.jsonl")
    assert [len(example.completions) for example in kept] == [2] * 12
    for one in (one for example in kept for one in example.completions):
        assert one.reward == toy.niceness(one.text)


def test_later_rounds_are_sampled_from_the_trained_model(train):
    moved, still = (rows(train(str(lr), lr=lr).path / "sampled.jsonl") for lr in (0.05, 0))
    assert moved[:8] == still[:8]
    assert moved[8:] != still[8:]


def test_sampled_answers_join_the_logs_on_a_scale_that_holds_both(train, spy, tmp_path):
    def letters(completions):
        return [len(text) for text in completions]

    logs = [{"prompt": "the film", "completion": w, "reward": len(w)} for w in ("a", "no", "bad")]
    updates = spy(OfflineLoader, "update")
    data = toy.write(tmp_path / "logs.jsonl", logs)
    run = train(method="wbc", data=data, reward=letters, rounds=1, samples=5, steps=1)
    rewards = [1, 2, 3, *(row["reward"] for row in rows(run.path / "sampled.jsonl"))]
    low, high = min(rewards), max(rewards)
    assert high > 3
    expected = sorted((r - low) / (high - low) for r in rewards if r > low)
    assert sorted(draw.advantages[0].item() for draw in updates[0].result.items) == approx(expected)


def test_sentence_scores_reach_the_file_and_outlive_an_outage(train, spy):
    outage, updates = [], spy(OfflineLoader, "update")

    def by_sentence(completions):
        if outage and len(updates) >= 4:
            return [None] * len(completions)
        split = map(upweight.split_sentences, completions)
        return [{"sentences": [len(one) / 30 for one in answer]} for answer in split]

    settings = {"reward": {"use": by_sentence, "sentences": True}, "max_reward_failures": 1}
    whole = train("whole", **settings)
    assert any(row.get("sentence_rewards") for row in rows(whole.path / "sampled.jsonl"))

    updates.clear()
    outage.append(True)
    with pytest.raises(UserError, match="every answer of round 3"):
        train(**settings)
    outage.clear()
    resumed = train(resume=True, **settings)
    assert rows(resumed.path / "sampled.jsonl") == rows(whole.path / "sampled.jsonl")
    assert toy.updates(resumed)[-1]["loss"] == toy.updates(whole)[-1]["loss"]


def test_a_round_without_a_better_answer_does_not_end_the_run(train, caplog):
    run = train(reward=lambda completions: [0.0] * len(completions))
    assert "No answer is better than another" in caplog.text
    assert [row["grad_norm"] for row in toy.updates(run)] == approx([0] * 7, abs=1e-4)


def test_right_answers_are_neither_scored_nor_trained_on(train, spy, tmp_path):
    updates = spy(OfflineLoader, "update")
    key = toy.write(tmp_path / "key.jsonl", [r | {"completion": "good"} for r in toy.prompts(9)])
    run = train(data=key, reward="token_f1", batch_size=100)
    assert (run.summary["reward_calls"], len(updates[0].result.items)) == (24, 8)


def test_a_judge_that_wavers_still_shares_its_own_scale(train, toy_logs):
    def wavering(completions):
        return [r + 0.2 * (-1) ** n for n, r in enumerate(toy.reward(completions))]

    assert train(data=toy_logs, reward=wavering).summary["reward_calls"] == 32 + 24


def test_logs_of_another_scale_are_refused(train, tmp_path):
    stars = [row | {"reward": 1 + 4 * row["reward"]} for row in toy.logs(4)]
    with pytest.raises(UserError, match="would mix two scales"):
        train(data=toy.write(tmp_path / "stars.jsonl", stars))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": []}, "--rounds needs a --reward"),
        ({"steps": 2}, "Each round needs an update"),
        ({"method": "nll"}, "nll does not take"),
        ({"method": "ppo"}, "ppo does not take --rounds"),
        ({"rounds": None}, "a_reg does not take --rollout-size"),
        ({"method": "a_lol", "refresh_threshold": 0, "val": None}, "keeps its reference"),
    ],
)
def test_mistakes(settings, message, train):
    with pytest.raises(UserError, match=message):
        train(**settings)
