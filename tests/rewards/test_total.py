import pytest
from rewarding import answers, load

from upweight.data.records import Answer
from upweight.rewards.base import Score
from upweight.rewards.failures import RewardFailure


def as_number(completions):
    return [None if text == "none" else float(text) for text in completions]


def test_the_total_weights_trained_components_only():
    rewards = load("length,weight=0.5", "regex,pattern=b,weight=-2", "length,train=false")
    assert rewards.score(answers("a b c", "")) == [
        Score(-0.5, {"length": 3, "regex": 1, "length_2": 3}),
        Score(0, {"length": 0, "regex": 0, "length_2": 0}),
    ]
    assert rewards.names == ["length", "regex", "length_2"]
    assert rewards.trained == ["length", "regex"]


def test_bounds_follow_the_weights():
    bounded = ["regex,pattern=a,weight=-2", "length,target=3,weight=0.5"]
    assert load(*bounded, "length,train=false").bounds == (-2, 0.5)
    assert load(*bounded, "length").bounds is None


def test_failures_are_counted_and_cost_no_other_row(caplog):
    rewards = load(as_number, "length")
    scores = rewards.score(answers("0.5", "none", "nan", "inf", "oops", "0"))
    assert [score.total for score in scores] == [1.5, None, None, None, None, 1]
    assert scores[4].components == {"as_number": None, "length": 1}
    assert (rewards.calls, rewards.failures) == (6, 4)
    assert "could not convert string to float: 'oops'" in caplog.text


def test_a_reported_reward_never_spoils_the_total():
    rewards = load({"use": as_number, "train": False}, "length", max_failures=0)
    assert rewards.score(answers("oops"))[0].total == 1
    rewards.require_healthy()
    assert load("length,train=false").score(answers("a")) == [Score(None, {"length": 1})]


def test_health_looks_at_recent_answers():
    rewards = load(as_number, max_failures=0.5)
    rewards.score(answers(*["1"] * 1000))
    rewards.score(answers(*["none"] * 100))
    rewards.require_healthy()
    rewards.score(answers("oops"))
    with pytest.raises(RewardFailure, match=r"101 of the last 200.*as_number raised.*oops"):
        rewards.require_healthy()


@pytest.mark.parametrize("cache", [False, True])
def test_an_optional_reward_may_not_apply_but_may_still_fail(cache, tmp_path):
    optional = {"use": as_number, "optional": True, "weight": 2, "cache": cache}
    rewards = load(optional, "length", cache=tmp_path)
    scores = rewards.score(answers("0.5", "none", "nan", "oops"))
    assert [score.total for score in scores] == [2, 1, None, None]
    assert scores[1].components == {"as_number": None, "length": 1}
    assert rewards.failures == 2


def test_an_answer_to_which_no_reward_applies_has_no_score(caplog):
    rewards = load({"use": as_number, "optional": True}, "length,train=false")
    assert [score.total for score in rewards.score(answers("none", "0"))] == [None, 0]
    assert rewards.failures == 1
    assert "no other reward does" in caplog.text


def test_cut_off_answers_are_counted_through_a_resume():
    rewards, resumed = load(as_number), load(as_number)
    rewards.score(answers("1", *(Answer("", text, truncated=True) for text in ("1", "0", "none"))))
    resumed.load_state(rewards.state())
    assert (resumed.truncated, resumed.truncated_rewarded) == (3, 1)
