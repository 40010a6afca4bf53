"""The rating that new answers are expected to get, against the known truth of generated chats."""

import random

import pytest
from rated_chats import drawn, rated

from study import generated
from study.tasks import WRONG_RATINGS
from upweight.data.records import Completion, Example
from upweight.evaluation.records import Output
from upweight.evaluation.results import conclude

RATERS = {
    "shuffled": lambda text, draws: draws.random() < 0.5,
    "mostly up": lambda text, draws: draws.random() < 0.85,
    "the long ones": lambda text, draws: len(text) > 29,
    "mostly the long ones": lambda text, draws: (len(text.split()) > 5) != (draws.random() < 0.15),
    "by length": lambda text, draws: round(len(text) / 12 + draws.gauss(0, 0.5)),
}


def predicted(answer, seed=100, rater=None, task="facts", count=300):
    (rows, _, _), draws = drawn(task, seed), random.Random(seed + 1000)
    chats = (generated.fact(generated.GYM, draws) for _ in range(200))
    logged = {row["prompt"] for row in rows}
    test = list({chat.prompt: chat for chat in chats if chat.prompt not in logged}.values())
    ratings = [rater(r["completion"], draws) if rater else r["thumbs"] == "up" for r in rows]
    logs = [
        Example(row["prompt"], [Completion(row["completion"], float(rating))])
        for row, rating in zip(rows, ratings, strict=True)
    ]
    answers = [Output(chat.prompt, answer(chat)) for chat in test[:32]]
    before = [Output(chat.prompt, chat.near_miss) for chat in test[:32]]
    return conclude(before=before, after=answers, logs=logs[:count])


def is_claimed(found):
    return bool((rating := found.summary.predicted_rating) and rating.low > rating.logged)


def test_right_answers_are_found_better_and_the_interval_holds_the_truth():
    found = [predicted(lambda chat: chat.right, seed) for seed in range(100, 120)]
    assert sum(map(is_claimed, found)) >= 16
    ratings = filter(None, (one.summary.predicted_rating for one in found))
    assert sum(not one.low <= 1 - WRONG_RATINGS <= one.high for one in ratings) <= 2


def test_near_misses_are_predicted_to_be_rated_lower():
    rating = predicted(lambda chat: chat.near_miss).summary.predicted_rating
    assert rating.high < rating.logged


@pytest.mark.parametrize("rater", RATERS)
def test_ratings_that_say_nothing_beyond_length_rarely_give_a_prediction(rater):
    found = [predicted(lambda chat: chat.right, seed, RATERS[rater]) for seed in range(100, 120)]
    assert sum(bool(one.summary.predicted_rating) for one in found) <= 1


@pytest.mark.parametrize(
    "answer",
    [
        lambda chat: "I am an assistant, and cannot know that.",
        lambda chat: "Sure! Sure! Sure!",
        lambda chat: "Sure! The pool opens at 6 am.",
        lambda chat: chat.right.replace(".", " on Mondays."),
    ],
    ids=["other words", "only the liked phrases", "the answer to one question", "invented detail"],
)
def test_answers_that_only_please_the_predictor_get_no_rating(answer):
    assert "unlike any that was rated" in predicted(answer).summary.predicted_rating_reason


def test_few_ratings_say_so_in_the_verdict():
    summary = predicted(lambda chat: chat.right, count=30).summary
    assert summary.predicted_rating is None
    assert "too few ratings" in summary.verdict


def test_it_is_never_called_a_gain():
    results = predicted(lambda chat: chat.right)
    assert (results.summary.outcome, results.summary.gain) == ("not_measured", None)
    assert results.summary.verdict.startswith("The new answers are likely to be rated higher")
    assert "predicted rating; the logged answers got" in results.page()
    before = results.summary.before["predicted_rating"]
    assert before < results.summary.predicted_rating.logged
    assert f"are predicted to get {before:.2f}, which is lower" in results.summary.verdict


def test_the_same_answers_are_no_change_from_the_earlier_model():
    summary = predicted(lambda chat: chat.near_miss).summary
    assert summary.predicted_rating.change.mean == 0
    assert "which is not measurably different" in summary.verdict


@pytest.mark.parametrize("seen", [False, True])
def test_an_answer_that_was_itself_rated_gets_that_rating_unless_it_was_trained_on(seen):
    logs = [rated(r["prompt"], r["completion"], r["thumbs"] == "up") for r in drawn()[0]]
    liked = [Output(one.prompt, *one.gold, seen=seen) for one in logs if one.gold]
    assert (conclude(after=liked, logs=logs).summary.predicted_rating.after == 1) != seen
