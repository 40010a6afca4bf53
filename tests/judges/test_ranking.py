"""A judge that scores a prompt's answers against each other."""

import pytest
import toy
from judging import answers, reward

from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.rewards.base import Failure
from upweight.settings.rewards import RewardSettings


def by(measure):
    return lambda call: {"scores": [measure(text) for text in call.record["answers"]]}


def test_one_call_a_prompt_gives_each_answer_the_share_that_it_beats(mock):
    mock.script = by(lambda text: len(text) / 10)
    given = [*answers("aaa", "a", "aa", "aa"), Answer("other", "x"), Answer("other", "x")]
    assert reward(mock, ",rank=true,rubric=Rate from 0 to 1.").score(given) == [
        1,
        0,
        0.5,
        0.5,
        0.5,
        0.5,
    ]
    [call] = mock.calls
    assert sorted(call.record["answers"]) == ["a", "aa", "aaa"]


def test_a_judge_that_favours_the_first_place_favours_no_answer(mock):
    mock.script = lambda call: {"scores": [1, 0]}
    pairs = [Answer(str(n), text) for n in range(100) for text in ("new", "old")]
    assert 35 < sum(reward(mock, ",rank=true,rubric=Rate from 0 to 1.").score(pairs)[::2]) < 65


def test_a_bad_reply_blames_no_answer(mock):
    mock.script = lambda call: {"scores": [1]}
    scores = reward(mock, ",rank=true,rubric=Rate from 0 to 1.").score(answers("a", "b"))
    assert scores == [Failure("gave 1 score, not 2", "outage")] * 2


def test_it_needs_a_judge_that_writes():
    with pytest.raises(UserError, match="rank is for whole answers"):
        RewardSettings.parse({"reward": "judge:hf:some/model,rank=true"})


def test_grpo_gains_and_the_verdict_is_a_win_rate(mock, gpt2, tmp_path):
    mock.script = by(lambda text: min(1, text.split().count("good") / 4))
    settings = {
        "method": "grpo",
        "model": gpt2,
        "data": toy.prompts(),
        "test": toy.prompts(70)[40:],
    }
    settings |= {
        "reward": f"judge:{mock.url},rank=true,rubric=Rate from 0 to 1.",
        "judge_model": "m",
    }
    run = toy.train(tmp_path / "run", **settings, steps=12, lr=0.02, lora_rank=0, kl_weight=0)
    assert run.summary["before"]["reward"] == 0.5
    assert run.summary["outcome"] == "gain"
    assert (
        f"win rate against the starting model is {run.summary['after']['reward']:.0%}"
        in run.summary["verdict"]
    )
