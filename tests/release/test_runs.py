"""Every method computes what the release did, and takes up the release's half-done runs."""

import pytest
from release import runs
from release.stored import assert_kept, recorded, unpack

import upweight

AS_AUTO_CHOSE = {
    "auto_logs": {"kl_weight": 0.05},
    "auto_prompts": {"rounds": 4},
    "auto_texts": {"epochs": 1},
}
"""The settings that docs/upgrading.md gives for the release's choices."""


@pytest.mark.parametrize("name", recorded("runs") | runs.RUNS)
def test_a_new_run_repeats_the_metrics_summary_and_settings(name):
    unpack()
    # auto now sends plain prompts through the template of an instruction-tuned model, as this is.
    changes = {"data_version": 1} if runs.RUNS[name]["method"] == "auto" else {}
    changes |= AS_AUTO_CHOSE.get(name, {})
    if name == "defaults_lora":  # Rated logs now get a test split, also without a reward.
        changes = {"data_version": 1}
    then = recorded("runs")[name]
    then = then | {"settings": then["settings"] | AS_AUTO_CHOSE.get(name, {})}
    assert_kept(runs.outcome(runs.train(name, "new", **changes)), then)
    if name in runs.STORED:
        unpack(f"finished/{name}")
        assert_kept(runs.weights("new"), runs.weights(f"finished/{name}"))


@pytest.mark.parametrize("name", runs.STORED)
def test_a_half_done_run_ends_as_the_uninterrupted_one(name):
    half, finished = f"half/{name}", f"finished/{name}"
    unpack(half, finished)
    begun = runs.rows(f"{half}/metrics.jsonl")
    assert begun[-1]["step"] == runs.STOPPED_AFTER

    # Both ways to resume: by the folder alone, and by the first command again.
    if runs.STORED.index(name) % 2:
        runs.train(name, half, resume=True)
    else:
        upweight.train(out=half, resume=True)

    now, then = runs.outcome(half), recorded("runs")[name]
    # A run that began again would reach the same losses, but not with the same timings.
    assert [row.get("seconds") for row in now["metrics"][: len(begun)]] == [
        row.get("seconds") for row in begun
    ]
    assert_kept(now, then)
    assert_kept(runs.weights(half), runs.weights(finished))
