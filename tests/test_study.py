"""The study, in small: a tiny model, and one task."""

import numpy as np
import pytest
from pytest import approx

from study import empty_ratings, tasks, trials
from study.report import lead, report
from study.rows import read
from study.tasks import TASKS
from study.trials import METHODS, Trials


def test_it_scores_the_delivered_model_and_repeats_nothing(llama, tmp_path, spy, monkeypatch):
    monkeypatch.setattr(tasks, "CHATS", 20)
    monkeypatch.setattr(tasks, "TEST_PROMPTS", 4)
    monkeypatch.setattr(trials, "ANSWER_TOKENS", 2)
    runs = spy(Trials, "_run")
    own = Trials(llama, tmp_path, None, "facts", 0)
    for _ in range(2):
        outcomes = {method: [own.outcome(method)] for method in METHODS}
    assert [call.args[1] for call in runs] == ["auto", "sft", "kto"]  # The default was a_topr.
    assert len(read(own.folder / "logs.jsonl")) == 20
    assert "| facts (designed on) | `a_topr` | 4 | 4 | 4 | 4 |" in report({"facts": outcomes})


@pytest.mark.parametrize(
    "task", ["facts", "routing", "few good", "mostly good", "tool call", "plans"]
)
def test_no_test_prompt_is_logged_and_about_15_percent_of_the_ratings_are_wrong(task):
    rows, logged, test = TASKS[task].draw(0, None, None, None)
    assert not {row["prompt"] for row in rows} & {case.prompt for case in test}
    pairs = zip(rows, logged, strict=True)
    wrong = [(row["thumbs"] == "up") != case.is_right(case.logged) for row, case in pairs]
    assert np.mean(wrong) == approx(0.15, abs=0.06)


def test_a_lead_on_one_seed_alone_could_be_chance():
    ours, theirs = np.zeros((3, 64)), np.zeros((3, 64))
    theirs[0, :32] = 1
    assert (lead(ours, theirs).mean, lead(ours, theirs).low) == (approx(1 / 6), 0)
    theirs[:, :32] = 1
    assert lead(ours, theirs).low > 0.3


def test_real_ratings_would_count_as_claims(monkeypatch):
    monkeypatch.setattr(empty_ratings, "REPEATS", 2)
    rows, _, _ = TASKS["facts"].draw(0, None, None, None)
    assert empty_ratings.claims(rows, lambda *_: [row["thumbs"] == "up" for row in rows], []) == 2
    assert empty_ratings.claims(rows, empty_ratings.shuffled, []) == 0
