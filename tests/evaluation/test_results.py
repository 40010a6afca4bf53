import json
import math
from dataclasses import replace
from datetime import date

import pytest
from pytest import approx

from upweight.errors import UserError
from upweight.evaluation.intervals import Interval
from upweight.evaluation.measures import Measured
from upweight.evaluation.records import Output
from upweight.evaluation.results import Results, conclude
from upweight.evaluation.summary import AdvantageStats


def outputs(shift=0.0, count=10):
    return [Output(f"p{i}", f"answer {i}", i / 10 + shift) for i in range(count)]


@pytest.mark.parametrize(
    ("after", "fields", "outcome", "words"),
    [
        (outputs(0.2), {}, "gain", "got better. Mean reward went from 0.450 to 0.650 on 10"),
        (outputs(0.2), {"warnings": ["Careful."]}, "gain", "with warnings"),
        (outputs(-0.2), {}, "loss", "got worse"),
        (outputs(), {}, "no_measurable_gain", "includes zero"),
        (outputs(0.2, count=3), {}, "no_measurable_gain", "too few prompts"),
        (outputs(0.2), {"best_step": 0}, "no_measurable_gain", "starting model was kept"),
        (outputs(0.2, count=1), {}, "not_measured", "Fewer than two"),
        ([Output("p0", "x")], {}, "not_measured", "Pass --reward"),
    ],
)
def test_verdicts(after, fields, outcome, words):
    summary = conclude(before=outputs(), after=after, **fields).summary
    assert summary.outcome == outcome
    assert words in summary.verdict


def test_a_falling_loss_is_not_presented_as_a_gain():
    summary = conclude(
        measured_before=Measured({"weighted_nll": 9.0}),
        measured_after=Measured({"weighted_nll": 4.0}),
        gain_reason="there is no reward to call",
    ).summary
    assert summary.gain is None
    assert summary.after == {"reward": None, "weighted_nll": 4.0}
    assert summary.verdict.startswith("Reward gain not measured. There is no reward to call.")
    assert "from 9.00 to 4.00" in summary.verdict


@pytest.mark.parametrize(("low", "words"), [(0.6, "is above"), (0.4, "not measurably above")])
def test_accuracy_stands_beside_chance_and_length(low, words):
    intervals = {"accuracy": Interval(0.7, low, 0.8), "other": None}
    verdict = conclude(measured_after=Measured({"longer_wins": 0.55}, intervals)).summary.verdict
    assert words in verdict
    assert "longer answer gets 55.0%" in verdict


def test_one_model_alone_gets_its_mean_reward():
    summary = conclude(after=outputs()).summary
    assert summary.verdict.startswith("Mean reward is 0.450.")
    assert summary.before == {"reward": None}


def test_advantage_statistics():
    stats = AdvantageStats.of([-3, 0, 1, 3])
    assert (stats.kept_share, stats.effective_size) == (0.5, 16 / 10)
    assert (stats.mean, stats.median, stats.deciles[4]) == approx((0.25, 0.5, 0.5))
    bins = zip(stats.edges[:-1], stats.counts, strict=True)
    assert sum(count for left, count in bins if left >= 0) == 2
    assert sum(stats.counts) == 4
    assert AdvantageStats.of([0.0]).effective_size == 0


def test_results_survive_a_round_trip(tmp_path):
    chat = [{"role": "user", "content": "héllo"}]
    odd = Output(chat, "a\u2028b\x85\ud800", 0.5, {"a": None}, 3, True, 0.1, ["gold"], "source")
    rows = [{"step": 1, "loss": 2.0}]
    (tmp_path / "metrics.jsonl").write_text(json.dumps(rows[0]) + "\n")
    results = conclude(
        before=outputs(),
        after=outputs(0.2),
        gold=[odd],
        rows=rows,
        advantages=AdvantageStats.of([-1, 2]),
    )
    results.save(tmp_path)
    loaded = Results.load(tmp_path)
    assert (loaded.summary, loaded.gold, loaded.rows) == (results.summary, [odd], rows)
    stored = json.loads((tmp_path / "summary.json").read_bytes())
    assert stored["gain"] == approx({"mean": 0.2, "low": 0.1445, "high": 0.2}, abs=1e-4)
    assert "torch" in stored["versions"]


def test_a_message_may_hold_a_date_as_it_does_in_parquet(tmp_path):
    dated = Output([{"role": "user", "content": "q", "sent": date(2024, 5, 1)}], "a", 1.0)
    conclude(after=[dated]).save(tmp_path)
    [loaded] = Results.load(tmp_path).after
    assert loaded.prompt == [{"role": "user", "content": "q", "sent": "2024-05-01"}]
    assert loaded.key == dated.key


def test_stored_files_are_strict_json(tmp_path):
    after = [*outputs(), Output("q", "x", math.nan)]
    results = conclude(after=after, measured_after=Measured({"perplexity": math.inf}))
    results.save(tmp_path)
    texts = (tmp_path / "outputs" / "after.jsonl").read_text().splitlines()
    for text in [*texts, (tmp_path / "summary.json").read_text()]:
        json.loads(text, parse_constant=pytest.fail)
    assert "failed on 9.1%" in results.summary.notes[0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("summary.json", '{"format_version": 99}', "Upgrade"),
        ("summary.json", "[]", "Cannot read"),
        ("outputs/after.jsonl", '{"prompt": "p", "completion": ""}\n{"pro', "after.jsonl, line 2"),
    ],
)
def test_unreadable_folders(tmp_path, name, text, message):
    conclude(after=outputs()).save(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        Results.load(tmp_path)


def test_cut_off_answers_are_named_with_their_remedy():
    after = [replace(output, stopped=i >= 4) for i, output in enumerate(outputs(0.2))]
    summary = conclude(before=outputs(), after=after, truncated=(50, 9)).summary
    [warning] = summary.warnings
    for part in ("40% reach", "9 of 50", "--max-completion-tokens"):
        assert part in warning
    assert summary.verdict.startswith("The model got better")
    assert conclude(after=after[4:]).summary.warnings == []
    assert "75% reach" in conclude(rows=[{"step": 1, "stop_rate": 0.25}]).summary.warnings[0]


def test_a_gain_over_a_starting_model_that_was_cut_off_is_in_doubt():
    def summary(finished):
        before = [replace(o, stopped=i < finished) for i, o in enumerate(outputs())]
        return conclude(
            before=before, after=[replace(o, stopped=True) for o in outputs(0.2)]
        ).summary

    assert summary(0).verdict.startswith("The reward rose, with warnings")
    assert summary(0).warnings[0].startswith("The starting model was cut off: 100%")
    # The gain shows on the answers that it finished, too.
    assert summary(7).verdict.startswith("The model got better")
    assert "30% of the starting model's" in summary(7).notes[0]
    assert not summary(7).warnings


@pytest.mark.parametrize(
    ("score", "fields", "words"),
    [
        (0.0, {}, "tags gave 0 to all"),
        (None, {}, "tags scored none"),
        (1.0, {}, None),
        (0.0, {"rows": [{"step": 1, "reward/tags": 0.1}]}, None),
        (0.0, {"report_only": ["tags"]}, None),
    ],
)
def test_a_reward_that_never_fired_is_named(score, fields, words):
    before, after = (
        [replace(o, components={"main": o.reward, "tags": score}) for o in outputs(shift)]
        for shift in (0, 0.2)
    )
    warnings = conclude(before=before, after=after, **fields).summary.warnings
    assert [words in warning for warning in warnings] == [True] * bool(words)


@pytest.mark.parametrize(("seen", "outcome"), [(3, "gain"), (7, "no_measurable_gain")])
def test_a_gain_must_hold_on_prompts_that_are_new(seen, outcome):
    after = [replace(output, seen=i < seen) for i, output in enumerate(outputs(0.2))]
    assert conclude(before=outputs(), after=after).summary.outcome == outcome
