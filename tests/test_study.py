"""The study, in small: a tiny model, and two entries."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import toy
from pytest import approx

from study import design, inputs, stages
from study.curves import Curve, final_gain, lead_at_equal_kl
from study.report import write_report
from study.trials import Trial


def test_it_tests_on_unseen_prompts_and_repeats_nothing(gpt2, tmp_path, spy):
    (source := tmp_path / "sst2").mkdir()
    lines = (f"1 {row['prompt']} was fun . the plot was good\n" for row in toy.prompts(30))
    (source / "stsa.binary.train").write_text("".join(lines))
    model = {"model": gpt2, "max_completion_tokens": 3, "device": "cpu", "dtype": "float32"}
    task = design.Task("sentiment", model, {"use": "length", "unit": "characters"})
    budget = design.Budget(updates=2, points=2, test_prompts=4)
    study = stages.Study(tmp_path, {"sentiment": source}, budget, [task], [0], ["a_topr", "sft"])

    with ThreadPoolExecutor(1) as workers:
        study.run(workers)
        trained = spy(Trial, "_train")
        curves = study.run(workers)
    assert not trained

    test, logs = (inputs.read(tmp_path / f"sentiment/0/{name}.jsonl") for name in ("test", "logs"))
    assert len(logs) == 32
    assert not {row["prompt"] for row in test} & {row["prompt"] for row in logs}
    assert curves["sentiment"]["sft"].kls.shape == (1, 4, 2)
    assert curves["sentiment"]["sft"].kls.all()
    write_report(curves, tmp_path)
    assert "| `sft` |" in (tmp_path / "study.md").read_text()
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("task", design.TASKS, ids=lambda task: task.name)
def test_every_entry_trains_on_as_many_answers(task):
    sizes = {
        entry.settings["batch_size"] * (8 if entry.name == "grpo" else 1)
        for entry in design.entries(task, design.Budget())
    }
    assert sizes == {task.answers_per_update}


def test_going_further_along_the_same_curve_is_no_lead():
    def curve(kls, slope):
        return Curve(slope * np.sqrt([[kls]]), np.array([[kls]], dtype=float))

    assert lead_at_equal_kl(curve([4, 16], 0.1), curve([1, 4], 0.1)).mean == approx(0)
    # Up to a KL of 4, the mean of its root is about 1.
    assert lead_at_equal_kl(curve([1, 4], 0.2), curve([4, 16], 0.1)).mean == approx(0.1, rel=0.04)


@pytest.mark.parametrize("shape", [(100, 1, 1), (1, 100, 1)], ids=["seeds", "prompts"])
def test_an_interval_covers_the_luck_of_either(shape):
    luck = np.random.default_rng(0).normal(size=shape)
    found = final_gain(Curve(luck, luck))
    assert found.high - found.low == approx(2 * 1.96 * luck.std() / 10, rel=0.1)
