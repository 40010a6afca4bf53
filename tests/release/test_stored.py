"""What a release stored beside its runs: exports, evaluations, data and judges' replies."""

import csv
from pathlib import Path

import pytest
from pytest import approx
from release.stored import RELEASES, outputs_of, recorded, unpack
from using import rows

import upweight
from upweight.cli.app import main

ANSWERS = "inputs/val.jsonl"
JUDGED = ["finished/a_reg", "finished/ppo"]


@pytest.mark.parametrize("folder", ["exported/adapter", "exported/merged"])
def test_an_export_gives_the_same_model(folder):
    unpack("8fc4428", folder)
    assert outputs_of(folder) == approx(recorded("8fc4428", "outputs")[folder], abs=1e-4)


@pytest.mark.parametrize("flags", [[], ["--merge"]])
@pytest.mark.parametrize("name", ["ppo", "reward_model"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_run_is_exported_as_the_same_model(release, name, flags):
    unpack(release, folder := f"finished/{name}")
    main(["export", folder, "--out", f"exported-{name}", *flags])
    expected = recorded(release, "outputs")[folder]
    assert outputs_of(f"exported-{name}") == approx(expected, abs=1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_an_evaluation_is_compared_with_a_run(release):
    unpack(release, "evaluated", "finished/ppo")
    first, second = upweight.compare(["finished/ppo", "evaluated"], "out").runs
    stored = upweight.Run.at("evaluated").summary["after"]["reward"]
    assert second.shared_prompts == 5 and second.results.summary.after["reward"] == stored
    assert second.difference.mean == approx(stored - first.results.summary.after["reward"])


def test_a_comparison_is_made_again_with_the_same_figures():
    def rewards(folder):
        with Path(folder, "compare.csv").open(encoding="utf-8-sig") as file:
            return [(row["run"], row["reward"]) for row in csv.DictReader(file)]

    unpack("8fc4428", "compared", *(runs := ["finished/ppo", "finished/gspo"]))
    upweight.compare(runs, "again")
    assert rewards("again") == rewards("compared") and len(rewards("again")) == 2


@pytest.mark.parametrize("file", ["scored.jsonl", "stages/finished/drafts-1.jsonl"])
@pytest.mark.parametrize("release", RELEASES)
def test_written_answers_are_read_back_whole(release, file):
    unpack(release, file)
    read = [
        (example.prompt, one.text, one.reward, len(one.sentences))
        for example in upweight.read(file)
        for one in example.completions
    ]
    written = [
        (row["prompt"], row["completion"], row.get("reward"), len(row.get("sentence_rewards", ())))
        for row in rows(file)
    ]
    assert sorted(read) == sorted(written)


@pytest.mark.parametrize("release", RELEASES)
def test_prepared_data_is_read_back_whole(release):
    unpack(release, folder := "stages/finished/problems")
    for split in ("train", "val", "test"):
        read = [(one.prompt, one.gold) for one in upweight.read(folder, split=split)]
        assert read == [(r["prompt"], [r["completion"]]) for r in rows(f"{folder}/{split}.jsonl")]


def judged(judge, **settings):
    """The results of the four tasks that a judge is given."""
    found = {}
    for task, options in (("answer", ""), ("sentences", ",sentences=true,rubric=ares")):
        given = {"reward": f"judge:{judge}{options}", "out": f"{task}.jsonl", **settings}
        found[task] = [row["reward"] for row in rows(upweight.score(ANSWERS, **given))]
    corrected = upweight.correct(ANSWERS, teacher=judge, out="corrected.jsonl", **settings)
    rate = upweight.compare(JUDGED, judge=judge, **settings).runs[1].win_rate
    found["correction"] = [row["completion"] for row in rows(corrected)]
    return found | {"pair": [rate.wins, rate.ties, rate.losses]}


def test_replies_that_were_paid_for_are_not_asked_for_again():
    unpack("3a809ac", "home", "server.txt", *JUDGED)
    found = judged(Path("server.txt").read_text(), judge_model="mock", judge_max_calls=0)
    assert found == recorded("3a809ac", "judged")["server"]


@pytest.mark.parametrize("stored", [["handoff"], ["handoff/judge.json", "caches/handoff"]])
def test_a_judge_folders_replies_are_used(stored):
    unpack("3a809ac", *stored, *JUDGED)
    rounds = sorted(Path("handoff").glob("round-*"))
    found = judged("folder:handoff", judge_timeout=0.01, cache_dir="caches/handoff")
    assert found == recorded("3a809ac", "judged")["folder"]
    assert sorted(Path("handoff").glob("round-*")) == rounds


def test_waiting_requests_are_answered():
    unpack("3a809ac", "waiting")
    main(["judge", "waiting", "--judge", "hf:inputs/llama", "--device", "cpu"])
    reward = {"use": "judge:folder:waiting", "rubric": "0 bad: it is dull.\n1 good: it is fun."}
    scored = upweight.score(ANSWERS, reward=reward, out="new.jsonl", judge_timeout=0.01)
    expected = recorded("3a809ac", "judged")["waiting"]
    assert [row["reward"] for row in rows(scored)] == approx(expected, abs=1e-4)
    assert len(list(Path("waiting").glob("round-*"))) == 1
