"""Stages that do not train, and stages that repeat."""

import shutil
from pathlib import Path

import pytest
from using import rows, snapshot

from upweight import Run
from upweight.commands import generate
from upweight.commands.stages.plan import plan_stages
from upweight.errors import UserError
from upweight.planning.recipes import load_recipe

RECIPE = """
model: tiny
dtype: float32
device: cpu
max_completion_tokens: 3
stages:
  - {name: first, method: nll, steps: 1, val: none}
  - name: drafts
    command: generate
    repeat: true
    model: ${tuned|first}
    max_prompts: 5
  - {name: tuned, repeat: true, method: nll, model: "${tuned|first}", steps: 1, val: none}
  - {name: end, command: evaluate, model: "${tuned}", data: "${drafts}", reward: r.py:nice}
"""
TRAIN = "train recipe.yaml --data logs.jsonl --out out"


@pytest.fixture(autouse=True)
def recipe(shell):
    Path("recipe.yaml").write_text(RECIPE)


def planned(flags=None, **changes):
    flags = {"data": "d", "out": "/o", **(flags or {})}
    return {stage.name: stage for stage in plan_stages(load_recipe("recipe.yaml"), flags, changes)}


def test_a_name_stands_for_its_latest_round():
    stages = planned(rounds="2")
    assert {name: stage.values["model"] for name, stage in stages.items()} == {
        "first": "tiny",
        "drafts-1": "/o/first",
        "tuned-1": "/o/first",
        "drafts-2": "/o/tuned-1",
        "tuned-2": "/o/tuned-1",
        "end": "/o/tuned-2",
    }
    assert stages["end"].values["data"] == "/o/drafts-2.jsonl"


def test_round_one_is_not_mistaken_for_round_ten():
    stages = planned(rounds=10)
    assert stages["end"].uses(stages["tuned-10"])
    assert not stages["end"].uses(stages["tuned-1"])


def test_a_flag_reaches_only_the_commands_that_mean_the_same_by_it():
    stages = planned({"lr": 1, "seed": 7, "top_k": 5})
    assert {"lr", "seed", "top_k"} & stages["drafts-1"].values.keys() == {"seed"}
    assert {"lr", "seed", "top_k"} <= stages["tuned-1"].values.keys()


def test_a_stopped_command_is_redone_and_a_finished_one_is_not(shell, monkeypatch):
    def interrupt(answer, stale):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(generate, "answer_row", interrupt)
        shell(TRAIN)
    assert not Path("out/drafts-1.jsonl").exists()
    Path("out/.drafts-1.jsonl.1.partial").write_text("left by a killed process")
    printed = shell(TRAIN)
    assert printed.count("already finished") == 1
    assert not list(Path("out").glob(".*.partial"))
    assert len({row["prompt"] for row in rows("out/drafts-1.jsonl")}) == 5
    assert printed.splitlines()[-1].split()[:4] == ["end", "Reward", "·", "nice"]

    earlier = snapshot("out/end")
    assert shell(TRAIN).count("already finished") == 4
    assert snapshot("out/end") == earlier
    assert "--max-prompts was 5" in shell.refused(f"{TRAIN} --set drafts.max_prompts=6")
    assert "out/end was made from an earlier drafts-2" in shell.refused(f"{TRAIN} --set rounds=2")
    shutil.rmtree("out/end")
    assert shell(f"{TRAIN} --set rounds=2").count("already finished") == 3
    assert Run.at("out/end").summary["model"].endswith("tuned-2")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--set rounds=0", "whole number"),
        ("--set drafts.lr=1", "Stage drafts-1: Unknown setting 'lr'"),
        ("--set end.reward=absent.py:f", "absent.py"),
        ("--set drafts.model=${tuned}", "names no earlier stage"),
        ("--set roundz=2", "Unknown setting 'roundz'"),
    ],
)
def test_mistakes_show_before_the_first_stage_runs(shell, flags, named):
    assert named in shell.refused(f"{TRAIN} {flags}")
    assert not Path("out").exists()


def test_an_unknown_command_is_refused():
    Path("recipe.yaml").write_text(RECIPE.replace("command: generate", "command: write"))
    with pytest.raises(UserError, match="Use: train, prepare, generate"):
        planned()


def test_a_stage_scores_generated_answers_for_the_next(shell):
    stages = """
  - {name: drafts, command: generate, model: "${first}", samples: 2, max_prompts: 5}
  - {name: scored, command: score, data: "${drafts}", reward: length}
  - {name: rm, method: reward_model, data: "${scored}", steps: 1, val: none}
"""
    Path("recipe.yaml").write_text(RECIPE.partition("  - name: drafts")[0] + stages)
    shell(TRAIN)
    lengths = [len(row["completion"].split()) for row in rows("out/drafts.jsonl")]
    assert [row["reward"] for row in rows("out/scored.jsonl")] == lengths
    assert shell(TRAIN).count("already finished") == 4
    assert "--reward" in shell.refused(f"{TRAIN} --set scored.reward=tfidf")
