"""Where ratings have dates, newer ones win a conflict, and nothing else is lost."""

import random
from dataclasses import replace
from functools import partial
from itertools import compress

import pytest
from rated_chats import drawn, rated

from study import generated
from upweight.data.dates import find_date_column, order_of
from upweight.data.outdated import without_outdated
from upweight.data.records import Completion, Example
from upweight.errors import UserError

OLD, NEW = "Sure! A day pass costs $8.", "Sure! A day pass costs $3."


def week(number, seed, task="facts", change=lambda text, liked: (text, liked)):
    rows, _, _ = drawn(task, seed)
    said = ((r["prompt"], *change(r["completion"], r["thumbs"] == "up")) for r in rows)
    return [rated(*one, date=f"2026-03-{7 * number:02}") for one in said]


def left_out(examples):
    kept = without_outdated(examples, "date")
    return [a.completions[0].text for a, b in zip(examples, kept, strict=True) if not b.completions]


CHANGES = {
    "replaced": lambda text, liked: (NEW if text == OLD else text, liked),
    "now disliked": lambda text, liked: (text, liked != (text == OLD)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_old_price_goes_and_the_other_facts_stay(change):
    old_prices = gone = others = 0
    for seed in range(100, 110):
        first = week(1, seed)
        texts = left_out(first + week(2, seed + 50, change=CHANGES[change]))
        old_prices += sum(one.completions[0].text == OLD for one in first)
        gone += texts.count(OLD)
        others += sum("day pass" not in text for text in texts)
    assert gone >= 0.7 * old_prices
    assert others <= 0.01 * 4800


def test_without_a_change_almost_nothing_goes():
    weeks = (
        week(1, s, task) + week(2, s + 50, task) for s in range(5) for task in ("facts", "routing")
    )
    assert sum(len(left_out(both)) for both in weeks) <= 0.01 * 4800


def test_old_good_answers_stay_when_the_answers_only_got_worse():
    def worse(text, liked):
        return (NEW, not liked) if text == OLD else (text, liked)

    assert OLD not in left_out(week(1, 100) + week(2, 150, change=worse))


@pytest.mark.parametrize("chat", [generated.routing, partial(generated.fact, generated.GYM)])
@pytest.mark.parametrize("shares", [(0.9, 0.1), (0.1, 0.9)])
def test_a_good_or_a_bad_week_costs_few_right_answers(chat, shares):
    draws, examples, right = random.Random(0), [], []
    for day, share in enumerate(shares):
        for one in (chat(draws) for _ in range(200)):
            is_right = draws.random() < share
            is_liked = is_right != (draws.random() < 0.1)
            text = one.right if is_right else one.near_miss
            examples.append(rated(one.prompt, text, is_liked, date=day))
            right.append(is_right and is_liked)
    kept = [bool(one.completions) for one in compress(without_outdated(examples, "date"), right)]
    assert sum(kept) >= 0.95 * len(kept)


def test_old_good_answers_stay_when_people_ask_about_something_else():
    def about(examples, *teams):
        return [one for one in examples if any(team in one.completions[0].text for team in teams)]

    first, second = week(1, 100, "routing"), week(2, 150, "routing")
    assert not left_out(about(first, "billing") + about(second, "repairs"))


@pytest.mark.parametrize(
    ("ratings", "kept"),
    [("ud", "d"), ("du", "u"), ("uudd", "dd"), ("uuud", "uuud"), ("udu", "udu")],
)
def test_one_answer_that_is_rated_again(ratings, kept):
    answers = [
        rated("q", "a", mark == "u", date=day).completions[0] for day, mark in enumerate(ratings)
    ]
    random.Random(0).shuffle(answers)
    [found] = without_outdated([Example("q", answers)], "date")
    in_order = sorted(found.completions, key=lambda one: one.columns["date"])
    assert "".join("u" if one.is_good else "d" for one in in_order) == kept
    same_day = [Example("q", [replace(one, columns={"date": 1}) for one in answers])]
    assert without_outdated(same_day, "date") == same_day


def dated(*cells):
    return [Completion("a", place, columns={"Date": cell}) for place, cell in enumerate(cells)]


@pytest.mark.parametrize(
    "cells",
    [
        ("2026-03-31", "2026-01-02", "2026-02-01T10:00:00+02:00"),
        (1767225600000, 1767225400000, 1767225500000.0),
        ("10", "8", "9"),
        ("31/03/2026", "02/01/2026", "01/02/2026"),
        ("3/31/2026 9:05", "1/2/2026 10:00", "2/1/2026 8:00"),
        ("3/31/2026 1:05 PM", "3/14/2026 9:00 AM", "3/14/2026 8:00 PM"),
        ("3/31/26", "3/14/26", "3/15/26"),
        ("31 March 2026", "2 January 2026", "1 February 2026"),
    ],
)
def test_dates_as_people_save_them(cells):
    assert order_of(dated(*cells, "", float("nan")), "Date").tolist() == [3, 1, 2, 0, 0]


@pytest.mark.parametrize("cells", [("01/02/2026", "02/01/2026"), ("soon", "later")])
def test_unclear_dates_are_an_error_if_named_and_else_a_warning(cells, caplog):
    examples = [Example("q", dated(*cells))]
    with pytest.raises(UserError, match="Write them as in"):
        find_date_column(examples, "Date")
    assert find_date_column(examples, None) is None
    assert "dates are not used" in caplog.text
