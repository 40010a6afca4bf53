"""The study, in small: a tiny model, and a few entries."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import toy
from pytest import approx

from study import design, inputs, stages
from study.estimates import interval
from study.report import write_report
from study.trials import Trial

BUDGET = design.Budget(updates=5, train_prompts=8, val_prompts=3, test_prompts=4)


def test_it_tests_only_what_validation_chose_and_repeats_nothing(gpt2, tmp_path, monkeypatch, spy):
    (source := tmp_path / "sst2").mkdir()
    lines = (f"1 {row['prompt']} was fun . the plot was good\n" for row in toy.prompts(30))
    (source / "stsa.binary.train").write_text("".join(lines))
    model = {"model": gpt2, "max_completion_tokens": 3, "device": "cpu", "dtype": "float32"}
    task = design.Task(
        "sentiment", model, {"use": "length", "unit": "characters"}, {"use": "length"}
    )
    variants = [design.Variant("sentiment", task), design.Variant("noisy", task, noisy=True)]
    wanted = {"auto": {}, "a_lol": {"value_epochs": 1}, "best quarter": {}}
    entries = [
        replace(entry, settings=entry.settings | wanted[entry.name])
        for entry in design.entries(BUDGET)
        if entry.name in wanted
    ]
    monkeypatch.setattr(design, "FINALISTS", 0)
    study = stages.Study(tmp_path, {"sentiment": source}, BUDGET, variants, entries, seeds=[0])

    with ThreadPoolExecutor(1) as workers:
        outcome = study.run(workers)
        trained = spy(Trial, "_train")
        (outcome.final["noisy"]["auto"][0].folder / "cost.json").unlink()
        assert study.run(workers) == outcome
    assert len(trained) == 1

    chosen, other = outcome.screened["sentiment"]["a_lol"]
    assert chosen.merit() >= other.merit()
    tested = {folder.parent for folder in tmp_path.glob("trials/*/*/test")}
    assert len(tested) == 4 and chosen.folder in tested
    assert outcome.final["noisy"]["auto"][0].measurement("test").reward_calls == 32
    write_report(outcome, tmp_path)
    assert (tmp_path / "study.md").read_text().count("| best quarter |") == 2
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


def test_every_entry_trains_on_as_many_answers_and_few_calls_are_a_third_of_ppos():
    budget = design.Budget()
    settings = {entry.name: entry.settings for entry in design.entries(budget)}
    answers = {"dpo": 2, "grpo": 8}
    assert {each["batch_size"] * answers.get(name, 1) for name, each in settings.items()} == {16}
    few = settings[design.FEW_CALLS]
    assert 3 * few["rounds"] * few["rollout_size"] * 2 <= budget.updates * 16 / 2


def test_noise_moves_scores_between_answers_and_makes_none_up():
    rows = [{"completion": n, "reward": n} for n in range(300)]
    noisy = inputs.with_noise(rows, seed=0)
    assert sorted(row["reward"] for row in noisy) == list(range(300))
    assert 95 <= sum(row["completion"] != row["reward"] for row in noisy) <= 100


@pytest.mark.parametrize("axis", [0, 1], ids=["seeds", "prompts"])
def test_an_interval_covers_the_luck_of_either(axis):
    luck = np.random.default_rng(0).normal(size=100)
    found = interval(np.expand_dims(luck, 1 - axis) * np.ones((100, 100)))
    assert found.high - found.low == approx(2 * 1.96 * luck.std() / 10, rel=0.1)
