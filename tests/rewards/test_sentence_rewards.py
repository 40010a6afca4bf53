"""Rewards that score sentences: their totals, their failures and their caches."""

import io

import pytest
from PIL import Image
from pytest import approx
from rewarding import answers, load, totals

from upweight.data.records import Answer, Picture, Sentence
from upweight.rewards.texts import render

GOOD = "regex,pattern=good,sentences=true"


def test_any_reward_scores_each_sentence_by_itself_and_reports_the_mean():
    once, twice = load(GOOD).score(answers("So good. Bad. Bad! good", "good. good!"))
    assert [(s.start, s.end, s.credit) for s in once.sentences] == [
        (0, 8, 0.5),
        (9, 13, -0.5),
        (14, 18, -0.5),
        (19, 23, 0.5),
    ]
    assert (once.total, once.components, twice.total) == (0.5, {"regex": 0.5}, 1)


@pytest.mark.parametrize(
    ("weight", "credits"), [(1, [0.5, -0.5, 0, -0.5]), (-1, [-0.5, 0.5, -0.5, 0])]
)
def test_a_repeated_sentence_earns_nothing_but_costs_again(weight, credits):
    [score] = load(f"{GOOD},weight={weight}").score(answers("good. Bad. good. Bad."))
    assert [one.credit for one in score.sentences] == credits


def test_weights_neutrals_and_whole_answers_add_up():
    rewards = load(
        f"{GOOD},weight=2,neutral=0.25", "length,weight=0.1", "length,sentences=true,train=false"
    )
    [score] = rewards.score(answers("Very good. No."))
    assert (score.total, score.sentence_part) == approx((2 * 0.5 + 0.3, 1))
    assert [one.credit for one in score.sentences] == [1.5, -0.5]
    assert score.sentences[0].components == {"regex": 1, "length_2": 2}
    assert score.sentence_rewards == [Sentence(0, 10, approx(2.3)), Sentence(11, 14, approx(0.3))]


@pytest.mark.parametrize(
    ("reward", "total", "credit"),
    [
        (GOOD, 0, -0.5),
        (f"{GOOD},weight=-1", -1, -0.5),
        ("length,sentences=true,neutral=3", 2.5, -0.5),
    ],
)
def test_silence_is_the_worst_sentence(reward, total, credit):
    for score in load(reward).score(answers("", "Solution: ")):
        assert (score.total, [one.credit for one in score.sentences]) == (total, [credit])
        assert score.sentence_rewards == []


def test_a_function_is_offered_the_sentences_and_returns_a_score_for_each():
    def lengths(sentences):
        return [{"sentences": [len(one) for one in row]} for row in sentences]

    for reward in (lengths, {"use": lengths, "sentences": True}):
        assert totals(reward, "One. Three", "") == [4.5, 0]


@pytest.mark.parametrize(
    ("returned", "reason"),
    [
        ([1], "returned 1 sentence score for 2 sentences"),
        ([], "returned 0 sentence scores for 2 sentences"),
        ([1, None], "[1, None]"),
        ([1, float("nan")], "nan"),
        (1, "{'sentences': 1}"),
        ("11", "'11'"),
    ],
)
def test_a_wrong_count_or_a_missing_score_is_a_recorded_failure(returned, reason, caplog):
    rewards = load(lambda completions: [{"sentences": returned}])
    [score] = rewards.score(answers("One. Two."))
    assert (score.total, score.sentences, rewards.failures) == (None, (), 1)
    assert reason in caplog.text


def test_a_failed_sentence_fails_only_its_own_answer():
    def inverse(completions):
        return [1 / text.count("a") for text in completions]

    assert totals({"use": inverse, "sentences": True}, "aa! b", "aa! a") == [None, 0.75]


def test_a_template_can_read_the_right_answer():
    answer = Answer("Why?", " So. ", gold=["Because.", "Thus."])
    assert render("{gold} {completion}", answer, "") == "Because. So."
    assert render("{gold}", Answer("", "", {"gold": "Own."}, ["Other."]), "") == "Own."
    with pytest.raises(LookupError, match="Name its column"):
        render("{gold}", Answer("", ""), "")


def picture(colour):
    file = io.BytesIO()
    Image.new("RGB", (2, 2), colour).save(file, "PNG")
    return Picture(colour, content=file.getvalue())


def test_a_cached_function_sees_images_and_is_keyed_on_them(tmp_path):
    (tmp_path / "red.py").write_text(
        "def red(image, images):\n"
        f"    open({str(tmp_path / 'calls')!r}, 'a').write('x' * len(images))\n"
        "    return [{'sentences': [one.getpixel((0, 0))[0]]} for one in image]"
    )
    reward = f"{tmp_path}/red.py:red,cache=true"
    red, blue = (Answer("", "Same.", images=[picture(colour)]) for colour in ("red", "blue"))
    assert totals(reward, red, cache=tmp_path) == [255]
    assert totals(reward, red, blue, cache=tmp_path) == [255, 0]
    assert (tmp_path / "calls").read_text() == "xx"
