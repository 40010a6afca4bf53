import math

import pytest

from upweight.evaluation.breakdown import categories_of
from upweight.evaluation.measures import answer_metrics
from upweight.evaluation.records import Output
from upweight.evaluation.results import Results, conclude

ROWS = [
    {"subject": "<b>art", "given": ["hint", "image"]},
    {"subject": "<b>art", "given": ["image"]},
    {"subject": "maths", "given": []},
    {"subject": None, "given": "hint"},
]


def outputs(*rewards):
    return [
        Output(f"q{n}", "a", reward, categories=categories_of(row, ["subject", "given"]))
        for n, (row, reward) in enumerate(zip(ROWS, rewards, strict=True))
    ]


def test_each_category_gets_its_own_metrics(tmp_path):
    conclude(before=outputs(0, 0, 1, 0), after=outputs(1, 0, 0, 1)).save(tmp_path)
    breakdown = Results.load(tmp_path).summary.breakdown
    assert [(c.value, c.prompts, c.before["reward"], c.after["reward"]) for c in breakdown] == [
        ("<b>art", 2, 0, 0.5),
        ("maths", 1, 1, 0),
        ("hint", 2, 0, 1),
        ("image", 2, 0, 0.5),
    ]
    assert [c.gain and c.gain.mean for c in breakdown] == [0.5, None, 1, 0.5]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "By category" in page
    assert "&lt;b&gt;art" in page


def test_a_choice_must_be_stated_exactly_once():
    texts = ["The answer is (B).", "(B)", "", "The answer is (A). The answer is (A)."]
    assert answer_metrics([Output("q", text) for text in texts], ["num_fail"])["num_fail"] == 3


def test_sentence_bleu_splits_on_full_stops_and_averages_over_answers():
    close = Output("q", "a b.c d x", gold=["a b c. d e f."])
    metrics = answer_metrics([close, Output("r", "", gold=["a"])], ["sentence_bleu"])
    brevity = math.exp(1 - 6 / 5)
    assert metrics["bleu_1"] == pytest.approx(brevity * 4 / 5 / 2)
    assert metrics["bleu_4"] == pytest.approx(brevity * (4 / 5 * 3 / 4 * 2 / 3 / 2) ** 0.25 / 2)
    assert answer_metrics([Output("q", "a", gold=["a"])], ["sentence_bleu"])["bleu_4"] == 0
