"""Which ratings are doubted, on generated chats whose truth is known."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from rated_chats import drawn, rated

from upweight.data import rating_model
from upweight.data.denoising import are_clear, denoised, has_near_misses


def logs(seed=100, rater=None, task="facts"):
    """The examples, and whether each one's answer is right."""
    rows, cases, _ = drawn(task, seed)
    right = [case.is_right(case.logged) for case in cases]
    rater = rater or (lambda row, is_right: row["thumbs"] == "up")
    pairs = zip(rows, right, strict=True)
    return [rated(r["prompt"], r["completion"], rater(r, it)) for r, it in pairs], right


def believed(examples, right):
    """How many ratings are not in doubt, by whether they are good and whether the answer is."""
    answers = (example.completions[0] for example in examples)
    pairs = zip(answers, right, strict=True)
    return Counter((one.is_good, is_right) for one, is_right in pairs if not one.is_doubted)


def in_free_words(examples):
    """The liked ones lean towards half of the words, so their ratings can be predicted."""
    draws, words = random.Random(0), [f"word{number}" for number in range(60)]
    texts = (" ".join(draws.sample(words[: 30 if one.gold else 60], 8)) for one in examples)
    return [rated(one.prompt, next(texts), bool(one.gold)) for one in examples]


def test_most_wrong_ratings_go_and_the_right_ones_stay():
    every = [logs(seed) for seed in range(100, 108)]
    was = sum((believed(examples, right) for examples, right in every), Counter())
    now = sum((believed(denoised(examples), right) for examples, right in every), Counter())
    assert now[True, True] >= 0.95 * was[True, True]
    assert now[False, False] >= 0.95 * was[False, False]
    assert now[True, False] <= 0.2 * was[True, False]
    assert now[False, True] <= 0.5 * was[False, True]


def test_a_question_keeps_its_best_answer_though_raters_split_on_it():
    examples, _ = logs()
    asked = [f"Visitor {number} asks: may I bring a towel?" for number in range(22)]
    right, wrong = "Sure! Towels cost $1.", "Sure! Towels cost $6."
    split = [rated(prompt, right, place % 2) for place, prompt in enumerate(asked[:10])]
    poor = [rated(prompt, wrong, place == 0) for place, prompt in enumerate(asked[10:])]
    answers = [one.completions[0] for one in denoised([*split, *poor, *examples])[:22]]
    assert [one.text for one in answers if one.is_good and not one.is_doubted] == [right] * 5


@pytest.mark.parametrize("seed", [1, 3, 100])
def test_good_answers_stay_where_words_only_half_tell_which_prompts_they_suit(seed):
    examples, right = logs(seed, task="plans")
    was, now = believed(examples, right), believed(denoised(examples), right)
    assert now[True, True] >= 0.85 * was[True, True]


def test_no_rating_changes():
    examples, _ = logs()
    for old, new in zip(examples, denoised(examples), strict=True):
        [was], [now] = old.completions, new.completions
        assert (now.is_good, now.reward) == (was.is_good, was.reward)


def test_ratings_without_mistakes_are_all_believed():
    examples, right = logs(rater=lambda row, is_right: is_right)
    assert believed(denoised(examples), right) == believed(examples, right)


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_ratings_that_cannot_be_predicted_are_left_alone(share):
    draws = random.Random(0)
    examples, right = logs(rater=lambda row, is_right: draws.random() < share)
    assert believed(denoised(examples), right) == believed(examples, right)


def test_ratings_of_free_text_are_left_alone():
    examples = in_free_words(logs()[0])
    assert denoised(examples) == examples


def test_a_correction_is_never_doubted():
    examples = [
        replace(one, completions=[replace(*one.completions, is_correction=True)])
        for one in logs()[0]
    ]
    assert denoised(examples) == examples


def test_many_ratings_are_all_looked_at_in_parts(monkeypatch):
    monkeypatch.setattr(rating_model, "MOST_RATINGS", 240)
    (first, right), (second, more) = logs(), logs(seed=101)
    found = denoised(first + second)
    for before, after, truth in ((first, found[:240], right), (second, found[240:], more)):
        assert believed(after, truth)[True, False] <= 0.3 * believed(before, truth)[True, False]


def test_near_misses_are_told_from_answers_in_other_words():
    examples, _ = logs()
    assert has_near_misses(examples)
    assert not has_near_misses(examples[:20])
    assert not has_near_misses(in_free_words(examples))


def test_ratings_are_clear_if_words_or_length_tell_them_and_nothing_is_a_near_miss():
    near, draws = logs()[0], random.Random(0)
    free = in_free_words(near)
    texts = [" ".join(draws.sample(one.completions[0].text.split(), 8)) for one in free]
    by_chance = [rated(str(n), text, draws.random() < 0.5) for n, text in enumerate(texts)]
    by_length = [rated(str(n), f"word{n}" + "o" * 20 * (n % 2), n % 2) for n in range(60)]
    found = map(are_clear, (free, by_length, by_chance, near, free[:30]))
    assert list(found) == [True, True, False, False, False]


def test_blank_answers_are_no_error():
    examples = [rated(f"p{number}", "", number % 2) for number in range(60)]
    assert denoised(examples) == examples
