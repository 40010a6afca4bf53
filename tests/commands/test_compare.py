import csv

import pytest
from pytest import approx

from upweight.cli.compare_view import show
from upweight.commands.compare import compare
from upweight.errors import UserError
from upweight.evaluation.records import Output
from upweight.evaluation.results import conclude


def saved(folder, shift=0.0, prompts=range(10), component="sentiment", text=None, **fields):
    after = [
        Output(f"p{i}", text or str(folder), i + shift, {component: i + shift}) for i in prompts
    ]
    conclude(after=after, **fields).save(folder)
    return folder


def test_runs_are_paired_with_the_first_on_shared_prompts(tmp_path):
    first = saved(tmp_path / "a" / "run", decoding="greedy")
    second = saved(tmp_path / "b" / "run", -0.5, range(2, 14), decoding="sampled")
    baseline, other = compare([first, second]).runs
    assert (baseline.name, other.name, baseline.difference) == ("a/run", "b/run", None)
    assert (other.difference.mean, other.difference.low) == approx((-0.5, -0.5))
    assert "8 of 14" in other.note
    assert "sampled against greedy" in other.note


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"component": "length"}, "reward is not"),
        ({"scored_by": "2 x sentiment"}, "reward is not"),
        ({"text": "same", "shift": 1.0}, "reward is not"),  # the same answers, scored otherwise
        ({"prompts": range(20, 30)}, "fewer than two"),
        ({"prompts": ()}, "no scored answers"),
    ],
)
def test_unlike_runs_are_shown_but_not_paired(tmp_path, fields, reason):
    first = saved(tmp_path / "a", text="same", scored_by="sentiment")
    other = compare([first, saved(tmp_path / "b", **fields)], tmp_path / "out").runs[1]
    assert other.difference is None
    assert reason in other.note


def test_text_stays_text_in_every_view(tmp_path, capsys):
    runs = [
        saved(tmp_path / "=1+1", model="<img src=x>"),
        saved(tmp_path / "b", -0.5, model="@[/red]\x1b[2J"),
    ]
    show(compare(runs, tmp_path / "out"))
    with (tmp_path / "out" / "compare.csv").open(encoding="utf-8") as file:
        first, second = csv.DictReader(file)
    assert (first["run"], second["model"]) == ("'=1+1", "'@[/red]\\x1b[2J")
    assert second["difference_mean"] == "-0.5"  # numbers stay numbers
    assert "&lt;img src=x&gt;" in (tmp_path / "out" / "compare.html").read_text(encoding="utf-8")
    assert "@[/red]\\x1b[2J" in capsys.readouterr().out


def test_a_run_equals_itself(tmp_path):
    assert compare([saved(tmp_path)] * 2).runs[1].difference.mean == 0


def test_equal_answers_never_differ_by_a_small_drift_of_the_reward(tmp_path):
    runs = [saved(tmp_path / str(shift), shift, text="same") for shift in (0, 0.01)]
    assert compare(runs).runs[1].difference.mean == 0


def test_mistakes(tmp_path):
    run = saved(tmp_path / "a")
    with pytest.raises(UserError, match="at least two"):
        compare([run])
    with pytest.raises(UserError, match="absent holds no summary"):
        compare([run, tmp_path / "absent"])
    with pytest.raises(UserError, match="already exists"):
        compare([run, run], out=run)
