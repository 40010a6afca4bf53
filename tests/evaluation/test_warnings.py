from dataclasses import replace

import pytest

from upweight.evaluation.lengths import length_findings
from upweight.evaluation.records import Output
from upweight.evaluation.warnings import hacking_warnings, training_warnings


def varied(prompt, count=20):
    return " ".join(f"w{prompt}x{place}" for place in range(count))


BEFORE = [Output(f"p{i}", varied(i), 0.5, {"fluency": 0.9}, 24, True, 0.0) for i in range(20)]


def topics(warnings):
    return [warning.partition(":")[0] for warning in warnings]


def signs(text=varied, **changes):
    changes = {"reward": 0.8, "kl": 8.0} | changes
    after = [replace(output, completion=text(i), **changes) for i, output in enumerate(BEFORE)]
    return topics(length_findings(BEFORE, after)[0] + hacking_warnings(BEFORE, after, ["fluency"]))


def test_a_moderate_change_is_quiet():
    assert signs(lambda i: f"a great and {varied(i, 18)} and lovely film") == []


@pytest.mark.parametrize(
    ("changes", "topic"),
    [
        ({"text": lambda i: varied(i, 40)}, "Answers got longer"),
        ({"text": lambda i: ""}, "Answers are empty"),
        ({"tokens": 60}, "Answers got longer"),
        ({"text": lambda i: varied(0)}, "Answers are more alike"),
        ({"text": lambda i: f"{varied(i, 15)} {varied(i, 5)}"}, "Repetition"),
        ({"text": lambda i: varied(i, 12).replace(" ", " good ", 6)}, "Repetition"),
        ({"stopped": False}, "Answers no longer stop"),
        ({"kl": 30.0}, "The model changed a lot"),
        ({"components": {"fluency": 0.6}}, "A reward that was not trained on fell"),
    ],
)
def test_each_sign_fires_alone(changes, topic):
    assert signs(**changes) == [topic]


@pytest.mark.parametrize(
    ("reward", "is_blamed"),
    [(lambda i, size: -size, True), (lambda i, size: i % 2, False), (lambda i, size: None, False)],
)
def test_a_reward_is_blamed_for_shorter_answers_only_if_it_favours_them(reward, is_blamed):
    before, after = (
        [Output(f"p{i}", varied(i, size + i // 4), reward(i, size + i // 4)) for i in range(20)]
        for size in (30, 5)
    )
    warnings, notes = length_findings(before, after)
    assert topics(warnings + notes) == ["Answers got shorter"]
    assert bool(warnings) == is_blamed == ("reward" in "".join(warnings + notes))


def test_counting_one_word_fires():
    assert signs(lambda i: "good " * 24) == ["Answers are more alike", "Repetition"]


def test_signs_are_relative_to_the_start():
    looping = [replace(o, completion="no " * 30, stopped=False, kl=40.0) for o in BEFORE]
    assert hacking_warnings(looping, looping) == []
    assert hacking_warnings([], looping) == []


def test_long_answers_may_move_further():
    before = [replace(output, tokens=400) for output in BEFORE]
    assert hacking_warnings(before, [replace(output, kl=30.0) for output in before]) == []


def test_one_runaway_answer_is_not_drift():
    assert signs(lambda i: varied(i, 20 if i else 400)) == []


def test_a_fall_of_both_rewards_is_not_gaming():
    assert signs(reward=0.2, components={"fluency": 0.6}) == []


def updates(count=20, **metrics):
    healthy = {"kl": lambda s: s / 10, "length": lambda s: 20, "constant_groups": lambda s: 0.2}
    metrics = healthy | {"reward": lambda s: s / 20} | metrics
    return [{"step": s} | {name: at(s) for name, at in metrics.items()} for s in range(count)]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([], []),
        ([*updates(), {"step": 20, "val/kl": -5}], []),
        (updates(kl=lambda s: (-1) ** s), []),
        (updates(kl=lambda s: -1e-7), []),
        (updates(5, kl=lambda s: (0.08, -0.2, -0.28, -0.16, -0.09)[s % 5]), []),
        (updates(3, kl=lambda s: -1), []),
        (updates(kl=lambda s: -s / 10), ["Negative KL"]),
        (updates(constant_groups=lambda s: 1.0), ["Constant rewards"]),
        (updates(constant_groups=lambda s: None, reward=lambda s: 0.2), ["Constant rewards"]),
        (updates(length=lambda s: 20 + 2 * s), ["Answers grew during training"]),
        (updates(length=lambda s: 60 - 2 * s), []),
    ],
)
def test_training_warnings(rows, expected):
    assert topics(training_warnings(rows)) == expected
