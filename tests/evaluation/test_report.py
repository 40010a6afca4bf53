import math
import re

import pytest

from upweight.evaluation import charts
from upweight.evaluation.records import Output
from upweight.evaluation.report import pick_samples
from upweight.evaluation.results import conclude
from upweight.evaluation.summary import AdvantageStats

MARKUP = '"><script>{{ 6 * 7 }}</script>\x1b'


def page(folder, **fields):
    conclude(**fields).save(folder)
    return (folder / "report.html").read_text(encoding="utf-8")


def test_a_full_report_has_every_part_and_keeps_text_as_text(tmp_path):
    outputs = [
        Output([{"role": MARKUP, "content": f"{MARKUP}{i}"}], MARKUP, i, {MARKUP: i, "b": 1})
        for i in range(8)
    ]
    rows = [
        {"step": s, "loss": 1 / s, f"loss/{MARKUP}": s, "sample": MARKUP} for s in range(1, 999)
    ]
    html = page(
        tmp_path,
        before=outputs,
        after=outputs,
        gold=outputs,
        rows=[*rows, {"step": 0, "val/reward": 1}, {"step": 998, "val/reward": 2}],
        model=MARKUP,
        notes=[MARKUP],
        select="reward",
        best_step=998,
        advantages=AdvantageStats.of([-1, 1, 2, 3]),
    )
    assert html.count('class="violin') == 9
    for part in (
        "No measurable gain",
        "Validation · Reward",
        "75% of 4 above zero",
        "Loss · ",
        "ring ",
    ):
        assert part in html
    assert "&lt;script&gt;{{ 6 * 7 }}&lt;/script&gt;\\x1b" in html
    assert not re.search(r"<script|\x1b|src=|href=|url\(|@import", html)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"after": [Output("p", "")]},
        {"after": [Output("p", "x", 0.0)], "advantages": AdvantageStats.of([0.0])},
        {"rows": [{"step": 1, "loss": 0.0, "grad_norm": math.nan, "val/loss": 1e30}]},
    ],
)
def test_sparse_results_draw_without_gaps(tmp_path, fields):
    html = page(tmp_path, **fields)
    assert "Reward gain not measured" in html
    assert not re.search(r"\b(nan|inf|None)\b", html)


def test_the_only_trained_reward_is_not_drawn_twice(tmp_path):
    after = [Output(f"p{i}", "x", i, {"main": i, "side": 1}, stopped=i > 0) for i in range(4)]
    html = page(tmp_path, after=after, report_only=["side"])
    assert (html.count('class="violin'), html.count("· cut off")) == (2, 1)


def test_samples_run_from_best_to_worst():
    before = [Output(str(i), "", 0.0) for i in range(15)]
    after = [Output(str(i), "", i - 4.0) for i in range(15)]
    assert [s.change for s in pick_samples(before, after)] == [10, 8, 6, 4, 2, 0, -2, -4]


def test_an_axis_places_round_ticks():
    ticks = charts.Axis([-0.1, 0.9], vertical=True).ticks()
    assert ticks == [(90, "0"), (70, "0.2"), (50, "0.4"), (30, "0.6"), (10, "0.8")]
