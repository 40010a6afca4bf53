"""The runs of each release open whole, give the same model, and go on."""

from pathlib import Path

import pytest
import toy
from pytest import approx
from release.stored import CPU, RELEASES, outputs_of, recorded, runs_in, unpack
from using import rows, snapshot

import upweight
from upweight.cli.app import main

CLOSE = {"rel": 1e-4, "abs": 1e-4}
"""Other processors round float32 differently."""
LAID_OUT_OTHERWISE = [("3a809ac", f"half/{name}_chat_full") for name in ("a_reg", "grpo")]
"""The first release wrote the turns of a chat by a rule of its own, and not by the template."""
NEEDS = {"half/distill": ["finished/sft_chat_full"]}


def losses(run):
    return [row["loss"] for row in toy.updates(run)]


@pytest.mark.parametrize(("release", "folder"), runs_in("finished"))
def test_a_finished_run_opens_whole(release, folder):
    unpack(release, folder)
    run, stored = upweight.Run.at(folder), snapshot(folder)
    assert outputs_of(folder) == approx(recorded(release, "outputs")[folder], **CLOSE)

    results = upweight.compare([folder, folder + "/"]).runs[0].results
    assert results.summary.verdict == run.summary["verdict"] and results.rows == run.metrics
    for side in ("before", "after"):
        file = Path(folder, "outputs", f"{side}.jsonl")
        kept = [(row["completion"], row["reward"]) for row in rows(file)] if file.exists() else []
        assert [(one.completion, one.reward) for one in getattr(results, side)] == kept
    if results.after:  # A reward model writes nothing.
        data = "inputs/tasks.jsonl" if "episodes" in folder else "inputs/test.jsonl"
        measured = upweight.evaluate(model=folder, data=data, out="measured", **CPU).summary
        assert measured["before"]["tokens"] > 0 and measured["after"]["tokens"] > 0
    assert snapshot(folder) == stored


@pytest.mark.parametrize(("release", "folder"), runs_in("half"))
def test_a_half_done_run_ends_as_the_uninterrupted_one(release, folder):
    whole = folder.replace("half", "finished")
    unpack(release, folder, whole, *NEEDS.get(folder, ()))
    begun, config = toy.metrics(folder), Path(folder, "config.yaml").read_bytes()
    run = upweight.train(out=folder, resume=True)
    # A run that began again would reach the same losses, but not with the same timings.
    assert run.finished and run.metrics[: len(begun)] == begun
    assert len(losses(run)) == len(losses(whole)) > begun[-1]["step"]
    if (release, folder) not in LAID_OUT_OTHERWISE:
        assert losses(run) == approx(losses(whole), **CLOSE)
        assert not any("no longer reads" in warning for warning in run.summary["warnings"])
        assert run.summary["select"] == upweight.Run.at(whole).summary["select"]
    assert (run.path / "config.original.yaml").read_bytes() == config


@pytest.mark.parametrize("name", ["a_lol", "rounds", "ppo", "dpo_t5"])
def test_a_run_whose_data_now_reads_otherwise_keeps_its_training_and_says_so(name):
    unpack("8fc4428", folder := f"half/{name}")
    for data in Path("inputs").glob("*.jsonl"):
        toy.write(data, rows(data)[:0:-1])
    begun = toy.metrics(folder)
    run = upweight.train(out=folder, resume=True)
    assert run.metrics[: len(begun)] == begun and len(losses(run)) == 6
    assert run.summary["best_step"] > begun[-1]["step"]
    assert any("no longer reads" in warning for warning in run.summary["warnings"])


@pytest.mark.parametrize(
    ("release", "name"), [("3a809ac", "ppo"), ("3a809ac", "a_lol"), ("8fc4428", "auto_rated")]
)
def test_a_finished_run_stays_finished_or_goes_further(release, name):
    unpack(release, folder := f"finished/{name}")
    run = upweight.Run.at(folder)
    summary, first = run.summary, losses(run)
    main(["report", folder])
    assert upweight.train(out=folder, resume=True).summary == summary
    upweight.train(out=folder, resume=True, steps=8)
    assert losses(run)[: len(first)] == first and run.summary["steps"] == 8
    [earlier] = run.earlier_results
    assert earlier.summary == summary
    assert outputs_of(earlier) == approx(recorded(release, "outputs")[folder], **CLOSE)


@pytest.mark.parametrize(
    ("release", "name"), [("3a809ac", "dpo"), ("3a809ac", "a_lol"), ("8fc4428", "sft_rated")]
)
def test_a_runs_settings_serve_as_a_recipe(release, name):
    unpack(release, folder := f"finished/{name}")
    again = upweight.train(f"{folder}/config.yaml", out="again")
    assert losses(again) == approx(losses(folder), **CLOSE)


@pytest.mark.parametrize(("release", "trained_on"), [("3a809ac", 10), ("8fc4428", 7)])
def test_a_stored_model_knows_the_prompts_that_it_was_trained_on(release, trained_on):
    unpack(release, folder := "finished/a_lol")
    given = {"data": "inputs/val.jsonl", "test": "inputs/logs.jsonl", "steps": 1, **CPU}
    given |= {
        "method": "sft",
        "reward": "inputs/rewards.py:nice",
        "val": "none",
    }
    assert upweight.train(model=folder, out="next", **given).summary["seen_prompts"] == trained_on


@pytest.mark.parametrize("kind", ["finished", "half"])
@pytest.mark.parametrize("release", RELEASES)
def test_stages_go_on_where_they_stopped(release, kind):
    unpack(release, "stages")
    out = Path("stages", kind)
    done = {path: path.read_bytes() for path in out.glob("*/summary.json")}
    last = upweight.train("inputs/stages.yaml", data="inputs/gsm8k", out=out)
    # A summary holds timings, so a stage that ran again would differ.
    assert done and {path: path.read_bytes() for path in done} == done
    assert last.path.name == "exam" and last.summary["after"]
    assert losses(out / "tuned-1") == approx(losses("stages/finished/tuned-1"), **CLOSE)
