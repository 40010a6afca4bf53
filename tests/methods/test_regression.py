"""a_reg: which answers it learns from, and where it converges."""

import pytest
import tiny
import toy
from pytest import approx

import upweight
from upweight.errors import UserError
from upweight.sources.offline import OfflineLoader

BARE = {"val": "none", "test": "none"}


@pytest.fixture
def train(gpt2, tmp_path):
    def run(rows, out="run", **settings):
        data = toy.write(tmp_path / f"{out}.jsonl", rows)
        return toy.train(tmp_path / out, method="a_reg", model=gpt2, data=data, **settings)

    return run


def scored(**rewards):
    return [{"prompt": "the film", "completion": w, "reward": r} for w, r in rewards.items()]


def test_an_answers_log_ratio_settles_at_its_advantage_over_the_kl_weight(train, gpt2):
    run = train(scored(good=5, bad=1), kl_weight=2, steps=60, lr=0.003, **BARE)
    ids = tiny.VOCABULARY
    groups = [([ids["the"], ids["film"]], [[ids["good"], 0], [ids["bad"], 0]])]
    new, old = (upweight.load_policy(m, dtype="float32").logprobs(groups) for m in (run, gpt2))
    assert [(a - b).sum().item() for a, b in zip(new, old, strict=True)] == approx(
        [0.5, -0.5], abs=0.03
    )


@pytest.mark.parametrize("method", ["a_reg", "kto"])
def test_a_wild_reward_trains_as_the_lowest_ordinary_one(method, gpt2, tmp_path, caplog):
    def norm(name, first):
        rows = [row | {"reward": 1 + 4 * row["reward"]} for row in toy.logs(16)]
        data = toy.write(tmp_path / f"{name}.jsonl", [rows[0] | {"reward": first}, *rows[1:]])
        settings = {"method": method, "model": gpt2, "data": data, "steps": 1, "batch_size": 64}
        return toy.updates(toy.train(tmp_path / name, **BARE | settings))[0]["grad_norm"]

    lowest = norm("lowest", 1)
    assert "far from" not in caplog.text
    assert norm("wild", -999) == approx(lowest)
    assert (
        "1 of 64 rewards, such as -999, lies far from the others, which run from 1 to 5"
        in caplog.text
    )


def test_the_scale_of_the_rewards_changes_nothing(train):
    def norms(name, factor):
        rows = [row | {"reward": 0.4 + factor * row["reward"]} for row in toy.logs(6)]
        return [row["grad_norm"] for row in toy.updates(train(rows, name, steps=3, **BARE))]

    assert norms("narrow", 0.01) == approx(norms("wide", 100), rel=1e-3)


def test_rejected_answers_are_pushed_down(train, spy):
    updates = spy(OfflineLoader, "update")
    train([{"prompt": "the film", "chosen": "good", "rejected": "bad"}], steps=1, **BARE)
    found = {d.group.completions[0][0]: d.advantages.tolist() for d in updates[0].result.items}
    assert found == {tiny.VOCABULARY["good"]: [1, 1], tiny.VOCABULARY["bad"]: [-1, -1]}


@pytest.mark.parametrize(("answers", "told"), [(4, "other answers"), (1, "rest of the logs")])
def test_the_baseline_suits_the_logs_and_calls_no_reward(answers, told, train, caplog):
    run = train(toy.logs(8, answers), reward=toy.reward, steps=1, value_epochs=1, **BARE)
    assert told in caplog.text
    assert run.summary["reward_calls"] == 0


@pytest.mark.parametrize(("held_out", "is_kept"), [(1, True), (-1, False)])
def test_without_a_reward_held_out_logs_say_whether_it_learnt(held_out, is_kept, train, tmp_path):
    rows = [row | {"reward": 0.5 + held_out * (row["reward"] - 0.5)} for row in toy.logs(50)[160:]]
    run = train(toy.logs(), val=toy.write(tmp_path / "val.jsonl", rows), steps=6, lr=0.003)
    start, *_, end = (row["val/regression_loss"] for row in toy.validations(run))
    assert start == approx(0, abs=1e-4)
    assert (end < 0, run.summary["best_step"] > 0) == (is_kept, is_kept)


def test_several_ratings_of_one_answer_are_not_compared_with_each_other(train, caplog):
    run = train(toy.logs(8, 1) * 3, steps=1, value_epochs=1, **BARE)
    assert "rest of the logs" in caplog.text
    assert run.summary["advantages"]["std"] > 0.2


def test_rewards_that_only_the_prompt_decides_are_nothing_to_learn(train):
    rows = [row | {"reward": len(row["prompt"]) % 2} for row in toy.logs(6)]
    with pytest.raises(UserError, match="nothing to learn"):
        train(rows, **BARE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"kl_weight": 0}, "above 0"), ({"sampling": "good_random"}, "does not take --sampling")],
)
def test_settings_that_cannot_work_are_refused(settings, message, train):
    with pytest.raises(UserError, match=message):
        train(toy.logs(2), **settings)
