"""Which good ratings are doubted, on generated chats whose truth is known."""

import random
from dataclasses import replace

import numpy as np
import pytest

from study.rated_tasks import TASKS
from upweight.data import denoising
from upweight.data.denoising import denoised, has_near_misses
from upweight.data.records import Completion, Example


def rated(prompt, text, is_liked):
    return Example(prompt, [Completion(text, float(is_liked), poor=not is_liked)])


def logs(task="facts", seed=100, rater=None):
    """The examples, and the answers that are right."""
    rows, test = TASKS[task].chats(seed)
    right = {chat.right for chat in test}
    rater = rater or (lambda row, right: row["thumbs"] == "up")
    return [rated(r["prompt"], r["completion"], rater(r, right)) for r in rows], right


def imitated(examples, right):
    """How many right answers count as good, and how many wrong ones."""
    texts = [text for example in examples for text in example.gold]
    return sum(text in right for text in texts), sum(text not in right for text in texts)


def test_most_wrong_answers_with_good_ratings_go_and_the_right_ones_stay():
    every = [logs(seed=seed) for seed in range(100, 108)]
    was = np.sum([imitated(examples, right) for examples, right in every], axis=0)
    now = np.sum([imitated(denoised(examples), right) for examples, right in every], axis=0)
    assert now[0] >= 0.95 * was[0]
    assert now[1] <= 0.2 * was[1]


def test_a_badly_rated_answer_never_becomes_good_and_no_rating_changes():
    examples, _ = logs()
    for old, new in zip(examples, denoised(examples), strict=True):
        assert new.completions[0].is_good <= old.completions[0].is_good
        assert new.completions[0].reward == old.completions[0].reward


def test_ratings_without_mistakes_are_all_believed():
    examples, right = logs(rater=lambda row, right: row["completion"] in right)
    assert imitated(denoised(examples), right) == imitated(examples, right)


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_ratings_that_cannot_be_predicted_are_left_alone(share):
    draws = random.Random(0)
    examples, right = logs(rater=lambda row, right: draws.random() < share)
    assert imitated(denoised(examples), right) == imitated(examples, right)


def test_many_ratings_are_all_looked_at_in_parts(monkeypatch):
    monkeypatch.setattr(denoising, "MOST_RATINGS", 300)
    (first, right), (second, _) = logs(), logs(seed=101)
    found = denoised(first + second)
    for before, after in ((first, found[:300]), (second, found[300:])):
        assert imitated(after, right)[1] <= 0.3 * imitated(before, right)[1]


def test_near_misses_are_told_from_answers_in_other_words():
    examples, _ = logs()
    assert has_near_misses(examples)
    assert not has_near_misses(examples[:20])
    draws = random.Random(0)
    words = [f"word{number}" for number in range(300)]
    free = [
        replace(one, completions=[replace(*one.completions, text=" ".join(draws.sample(words, 8)))])
        for one in examples
    ]
    assert not has_near_misses(free)


def test_blank_answers_are_no_error():
    examples = [rated(f"p{number}", "", number % 2) for number in range(60)]
    assert sum(len(one.gold) for one in denoised(examples)) == 30
