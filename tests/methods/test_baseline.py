"""The value V(x): what it is fitted on, what it may not see, and when it is computed again."""

import pytest
import toy
from pytest import approx

from upweight.errors import UserError
from upweight.models.policy import Policy
from upweight.sources.logs import baseline

SHORT = {"steps": 1, "test": "none"}


@pytest.fixture
def values(gpt2, spy, tmp_path_factory):
    """Train on some rows, and return each training answer's scaled reward and its value."""
    fits = spy(baseline.Baseline, "advantages")

    def train(rows, **settings):
        folder = tmp_path_factory.mktemp("values")
        data = toy.write(folder / "data.jsonl", rows)
        toy.train(folder / "run", **SHORT | {"model": gpt2, "data": data} | settings)
        answers, advantages = fits[-1].args[2], fits[-1].result
        return [(a.reward, a.reward - gain) for a, gain in zip(answers, advantages, strict=False)]

    return train


def by_last_word(count):
    """One answer for each prompt, whose reward the prompt gives away."""
    liked = ("film", "plot", "very")
    return [r | {"reward": 0.9 if r["prompt"].endswith(liked) else 0.1} for r in toy.logs(count, 1)]


def test_the_baseline_learns_what_a_prompt_is_worth(values):
    fitted = values(by_last_word(120), val="none", value_lr=0.01)
    # A constant would be 0.39 off.
    assert sum(abs(reward - value) for reward, value in fitted) / 120 < 0.2


@pytest.mark.parametrize("count", [4, 30])
def test_an_answers_own_reward_never_reaches_its_value(count, values):
    rows, settings = by_last_word(count), {"val": "none", "value_lr": 0.01}
    before = values(rows, **settings)
    for changed in range(3):
        flipped = rows[changed] | {"reward": 0.95 - rows[changed]["reward"]}
        after = values([*rows[:changed], flipped, *rows[changed + 1 :]], **settings)
        same = [old == approx(new) for (_, old), (_, new) in zip(before, after, strict=True)]
        assert same[changed]
        assert sum(same) < count / 2


def test_with_few_prompts_the_baseline_is_the_mean_of_the_other_answers(values):
    rows = [row | {"reward": r} for row, r in zip(toy.logs(3, 1), [0.1, 0.3, 0.8], strict=True)]
    assert [value for _, value in values(rows, val="none")] == approx([0.55, 0.45, 0.2])


def stars(rows):
    return [row | {"reward": 1 + 4 * row["reward"]} for row in rows]


def unscored(rows):
    return [{"prompt": row["prompt"], "completion": row["completion"]} for row in rows]


def drifting_judge():
    calls = []

    def judge(completions):
        calls.append(completions)
        return [score / len(calls) for score in toy.reward(completions)]

    return judge


@pytest.mark.parametrize(
    ("rows", "settings", "source"),
    [
        (toy.logs(), {"reward": toy.reward}, "the reference model's answers"),
        (unscored(toy.logs()), {"reward": drifting_judge()}, "the reference model's answers"),
        (stars(toy.logs()), {"reward": toy.reward}, "the rest of the logs"),
        (toy.logs(), {"reward": toy.reward, "value_source": "logs"}, "the rest of the logs"),
        (toy.logs(), {}, "the rest of the logs"),
    ],
)
def test_generations_are_used_only_if_the_reward_scored_the_logs(
    rows, settings, source, values, caplog
):
    fitted = values(rows, **settings)
    assert f"predicted from {source}" in caplog.text
    # The logs average 3/8. The untrained model is far less nice.
    assert (sum(v for _, v in fitted) / len(fitted) > 0.3) == (source == "the rest of the logs")


def test_insisting_on_generations_of_another_scale_is_warned_of(values, caplog):
    values(stars(toy.logs()), reward=toy.reward, value_source="generations")
    [warning] = [r.message for r in caplog.records if "other scores" in r.message]
    assert "--value-source logs" in warning


def test_held_out_answers_never_get_rewards_of_another_scale(values, spy, tmp_path):
    fits = spy(baseline.Baseline, "advantages")
    held_out = toy.logs(50)[160:]
    val = toy.write(tmp_path / "val.jsonl", unscored(held_out))
    values(stars(toy.logs()), reward=toy.reward, val=val)
    assert not fits[-1].args[3]

    toy.write(val, stars(held_out))
    values(unscored(toy.logs()), reward=toy.reward, val=val)
    assert [answer.reward for answer in fits[-1].args[3]] == [row["reward"] for row in held_out]


def test_a_reward_that_fails_on_every_generation_is_an_error(values):
    def only_logs(completions, completion_ids):
        scores = zip(toy.reward(completions), completion_ids, strict=True)
        return [None if ids else score for score, ids in scores]

    with pytest.raises(UserError, match="failed on every answer"):
        values(toy.logs(), reward=only_logs)


@pytest.mark.parametrize("reward", [[], toy.reward])
def test_a_second_run_takes_reference_and_values_from_the_cache(reward, values, spy, tmp_path):
    work = [spy(Policy, name) for name in ("host_logprobs", "prompt_states", "sample")]
    settings = {"reward": reward, "cache_dir": tmp_path, "val": "none", "eval_temperature": 1}
    first = values(toy.logs(), **settings)
    assert all(any(call.result for call in calls) for calls in work[: 3 if reward else 2])
    for calls in work:
        calls.clear()
    assert values(toy.logs(), lr=0.1, **settings) == first
    assert not any(call.result for calls in work for call in calls)


def test_the_cache_serves_nothing_that_a_change_made_stale(values, llama, spy, tmp_path):
    logprobs, fits = spy(Policy, "host_logprobs"), spy(baseline, "fit_value")
    rows = toy.logs(10)
    settings = {"cache_dir": tmp_path, "val": "none", "batch_size": 400, "value_epochs": 1}
    values(rows, **settings)
    reworded = [row | {"completion": row["completion"] + " ."} for row in rows]
    rescored = [row | {"reward": row["reward"] / 2} for row in rows]
    for data, change, recomputed in [
        (reworded, {}, (True, False)),
        (rescored, {}, (False, True)),
        (rows, {"prompt_template": "{prompt} ?"}, (True, True)),
        (rows, {"max_prompt_tokens": 2}, (True, True)),
        (rows, {"max_completion_tokens": 1}, (True, False)),
        (rows, {"model": llama}, (True, True)),
    ]:
        logprobs.clear(), fits.clear()
        values(data, **settings | change)
        assert (any(call.result for call in logprobs), bool(fits)) == recomputed, change
