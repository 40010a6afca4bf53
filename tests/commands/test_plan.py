"""A run is decided once: by the same defaults for every method, and for as long as it lasts."""

import json
from pathlib import Path

import chatting
import playing
import pytest
import tiny
import toy
import yaml
from using import SMALL, weights

import upweight
from upweight.errors import UserError


def planned(shell, flags):
    printed = shell(f"train --out run --dry-run {SMALL} {flags}")
    return yaml.safe_load(printed[printed.index("\nmethod:") :].partition("\n#")[0])


@pytest.mark.parametrize(
    ("method", "data"),
    [
        ("a_topr", "logs.jsonl"),
        ("dpo", "pairs.jsonl"),
        ("sft", "answers.jsonl"),
        ("grpo", "prompts.jsonl --reward r.py:nice"),
    ],
)
def test_naming_the_method_that_auto_chooses_changes_nothing(shell, method, data):
    toy.write(
        "answers.jsonl", [{k: row[k] for k in ("prompt", "completion")} for row in toy.logs(12)]
    )
    chatting.save("chatty", playing.TEMPLATE)
    chosen = planned(shell, f"--model chatty --data {data}")
    epochs = 5 if method == "sft" else 3
    assert (chosen["chat"], chosen["lr"], chosen["epochs"]) == (True, 1e-3, epochs)
    assert planned(shell, f"--model chatty --data {data} --method {method}") == chosen


def test_a_setting_that_would_do_nothing_is_refused_even_at_its_default(shell):
    line = "train --model tiny --data logs.jsonl --out run --method sft --beta 0.1"
    assert "does not take --beta" in shell.refused(line)


class Stopped(UserError):
    pass


def stop(row):
    if row["step"] == 2:
        raise Stopped


def test_a_resumed_run_decides_nothing_again(shell, monkeypatch):
    given = {"model": "tiny", "data": toy.write("many.jsonl", toy.logs(60, 2)), "method": "auto"}
    whole = toy.train("whole", **given)
    with pytest.raises(Stopped):
        toy.train("run", callbacks=[stop], **given)
    for name in ("with_method", "divide", "choose_select"):
        monkeypatch.delattr(f"upweight.planning.resolve.{name}")
    monkeypatch.delattr("upweight.planning.sizing.with_sizes")
    run = toy.train("run", resume=True, **given)
    assert weights(run) == weights(whole) and run.summary["after"] == whole.summary["after"]


def test_the_plan_holds_each_splits_prompts(shell):
    data = "--data logs.jsonl --val prompts.jsonl --reward r.py:nice"
    shell(f"train --model tiny {data} --steps 1 --out run {SMALL}")
    plan = json.loads(Path("run/plan.json").read_text())
    sizes = {name: (one["source"], len(one["ids"]) // 16) for name, one in plan["splits"].items()}
    assert sizes == {"train": ("data", 10), "val": ("val", 6), "test": ("data", 2)}
    assert (plan["format_version"], plan["select"]) == (1, ["reward"])
    assert plan["settings"] == yaml.safe_load(upweight.Run.at("run").config.read_text())


def test_a_setting_that_was_dropped_from_a_stage_is_a_change(shell):
    Path("one.yaml").write_text("{model: tiny, stages: [{name: a, steps: 1, lr: 0.5}]}")
    shell(line := f"train one.yaml --data logs.jsonl --out out {SMALL}")
    assert "already finished" in shell(line)
    Path("one.yaml").write_text("{model: tiny, stages: [{name: a, steps: 1}]}")
    assert "--lr was 0.5" in shell.refused(line)


def test_a_split_that_has_vanished_is_named(shell):
    Path("data").mkdir()
    toy.write("data/train.jsonl", toy.logs(12))
    toy.write("data/val.jsonl", toy.logs(16)[48:])
    shell(f"train --model tiny --data data --steps 1 --out run {SMALL}")
    Path("data/val.jsonl").unlink()
    assert "--val had 4 prompts" in shell.refused("train --resume --out run --steps 2")
    shell(f"evaluate --model run --data prompts.jsonl --out measured {SMALL}")
    assert upweight.Run.at("measured").finished


@pytest.mark.parametrize(
    ("flags", "named"),
    [("--reward length --critic own", "--critic"), ("--reward tfidf,corpus=own.txt", "--reward")],
)
def test_a_replaced_critic_or_corpus_is_named(shell, flags, named):
    tiny.save("own", n_layer=1)
    Path("own.txt").write_text("the film was good\nthe plot was bad\n")
    given = f"--model tiny --method ppo --data prompts.jsonl --val none --test none {SMALL}"
    shell(f"train {given} {flags} --steps 1 --out run")
    tiny.save("own", n_layer=1, seed=1)
    Path("own.txt").write_text("a fun film\na long plot\n")
    assert f"weights of {named}" in shell.refused("train --resume --out run --steps 2")


def test_the_plan_alone_is_enough_to_go_on(shell):
    shell(f"train --model tiny --data logs.jsonl --steps 1 --out run {SMALL}")
    Path("run/config.yaml").unlink()
    assert "Resuming after update 1" in shell("train --resume --out run --steps 2")
