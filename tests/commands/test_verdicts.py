"""Rewards that fail on some answers, or compare them, in training and in its verdict."""

import pytest
import toy
from pytest import approx

import upweight
from upweight.evaluation.comparison import side_by_side
from upweight.evaluation.records import Output
from upweight.evaluation.results import Results, conclude

ONLINE = {"steps": 12, "batch_size": 8, "lr": 0.02, "eval_temperature": 1.0}


def evaluated(trained, base, out, reward):
    return upweight.evaluate(
        model=trained.path,
        reference=base,
        data=[{**row, "n": n} for n, row in enumerate(toy.prompts(90)[50:])],
        reward=reward,
        max_completion_tokens=4,
        temperature=1.0,
        out=out,
    )


@pytest.mark.parametrize(("old", "new", "every"), [(0.6, 1, 2), (-0.4, -0.1, 2), (0.6, 1, 1)])
def test_a_model_that_breaks_the_checker_did_not_get_better(
    old, new, every, trained, base, tmp_path
):
    first = Results.load(evaluated(trained, base, tmp_path / "first", "length").path)
    before = [output.completion for output in first.before]

    def checker(completions, n):
        return [
            old if text == before[row] else new if row % every else float("unreadable")
            for text, row in zip(completions, n, strict=True)
        ]

    run = evaluated(trained, base, tmp_path / "second", checker)
    assert run.summary["outcome"] == ("loss" if every == 1 else "no_measurable_gain")
    assert run.summary["prompts"] == 40
    assert "More answers could not be scored" in run.summary["warnings"][0]
    assert {o.reward for o in Results.load(run.path).after if o.failed} == {min(old, 0)}


def test_compare_gives_both_runs_failures_the_same_score():
    def run(score):
        outputs = [Output(f"p{n}", str(score), score, failed=n < 5) for n in range(10)]
        return conclude(after=outputs)

    difference = side_by_side({"a": run(-3.0), "b": run(-1.0)}).runs[1].difference
    assert difference.mean == approx(1)  # 2 on the five that were scored, and 0 on the others


@pytest.mark.parametrize(
    "method",
    [{"method": "grpo"}, {"method": "ppo"}, {"method": "a_topr", "rounds": 3, "samples": 8}],
)
def test_training_discourages_answers_that_break_the_reward(method, base, tmp_path):
    def checker(completions):
        return [1 / (not set(text.split()) & set(toy.OTHER)) for text in completions]

    settings = ONLINE | method | {"val": "none", "test": toy.prompts(120)[40:], "steps": 24}
    run = toy.train(
        tmp_path, model=base, data=toy.prompts(), reward=checker, max_reward_failures=1, **settings
    )
    before, after = (1 - run.summary[side]["reward"] for side in ("before", "after"))
    assert after < before / 2


def test_a_reward_that_ranks_answers_chooses_the_trained_model(base, tmp_path):
    def ranks(prompts, completions):
        rows = list(zip(prompts, map(toy.niceness, completions), strict=True))
        groups = [[other for p, other in rows if p == prompt] for prompt, _ in rows]
        return [
            sum(own >= other for other in group) / len(group)
            for (_, own), group in zip(rows, groups, strict=True)
        ]

    held_out = {"val": toy.prompts(56)[40:], "test": toy.prompts(80)[56:]}
    run = toy.train(
        tmp_path, method="grpo", model=base, data=toy.prompts(), reward=ranks, **ONLINE, **held_out
    )
    assert run.summary["best_step"] > 0 and run.summary["outcome"] == "gain"


def test_prompts_without_a_right_answer_stop_nothing(base, tmp_path):
    rows = [{**p, "completion": "fun", "thumbs": n % 4 == 0} for n, p in enumerate(toy.prompts(60))]
    settings = {"method": "grpo", "reward": "exact_match", "samples": 4, "batch_size": 2}
    assert toy.train(tmp_path, model=base, data=rows, steps=8, **settings).summary["steps"] == 8
