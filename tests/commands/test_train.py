import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
import toy
import transformers
import yaml
from pytest import approx
from using import SMALL, rows, snapshot, weights

import upweight
from upweight import Run, UserError

NLL = f"train --method nll --model tiny --data logs.jsonl {SMALL} --lr 0.02"
GROUPS = [([3, 4, 5], [[6, 7], [8]])]


def test_the_metrics_have_a_row_for_each_update_and_each_validation(trained):
    updates, validations = toy.updates(trained), toy.validations(trained)
    assert [row["step"] for row in updates] == list(range(1, 13))
    assert all(row["grad_norm"] > 0 and row["seconds"] > 0 for row in updates)
    assert [row["seconds"] for row in updates] == sorted(row["seconds"] for row in updates)
    assert [row["step"] for row in validations] == [0, 6, 12]
    best = max(validations, key=lambda row: row["val/reward"])
    assert trained.summary["best_step"] == best["step"]


def test_the_summary_holds_the_verdict(trained):
    summary = trained.summary
    gain, before, after = summary["gain"], summary["before"], summary["after"]
    assert 0 < gain["low"] <= gain["mean"] <= gain["high"]
    assert gain["mean"] == approx(after["reward"] - before["reward"])
    assert (summary["format_version"], summary["prompts"]) == (1, 12)
    assert summary["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert isinstance(summary["warnings"], list)
    for file in ("train.log", "model/README.md"):
        assert summary["verdict"] in (trained.path / file).read_text()
    assert "<html" in trained.report.read_text()


def test_the_log_holds_all_that_was_printed(shell):
    toy.write("logs.jsonl", [*toy.logs(12), {"prompt": "a", "completion": None, "reward": 1}])
    printed = shell(f"{NLL} --steps 1 --out run")
    assert "Left out 1 row" in printed
    assert Path("run/train.log").read_text() == printed + "\n"


def test_the_model_loads_without_upweight(shell, trained):
    shell(f"{NLL} --steps 2 --lora-rank 0 --out full")
    loaders = {
        trained: peft.AutoPeftModelForCausalLM,
        Run.at("full"): transformers.AutoModelForCausalLM,
    }
    for run, loader in loaders.items():
        ours = upweight.load_policy(run, dtype="float32", engine="auto").logprobs(GROUPS)
        tiny.assert_close(ours, tiny.logprobs(loader.from_pretrained(run.model), GROUPS))
        assert transformers.AutoTokenizer.from_pretrained(run.model).get_vocab() == tiny.VOCABULARY


def test_the_config_repeats_the_run_from_any_folder(shell, monkeypatch):
    Path("data").mkdir()
    shutil.move("logs.jsonl", "data/mine.jsonl")
    Path("corpus.txt").write_text("good film\nbad plot\n")
    Path("chat.jinja").write_text("{{ messages[0].content }} :")
    classifier = transformers.AutoModelForSequenceClassification
    tiny.save("judge", "bert", auto=classifier, num_hidden_layers=1)
    shell(
        f"train --model tiny --data data:mine --val prompts.jsonl --out run {SMALL} --steps 2"
        " --reward r.py:nice hf:judge:LABEL_1 tfidf,corpus=corpus.txt --reference tiny --lr 0.02"
        " --chat --chat-template chat.jinja --clip off --stop 1e5 no --value-epochs 1 --seed 5"
    )
    first = Run.at(Path("run").absolute())
    Path("chat.jinja").unlink()
    monkeypatch.chdir("data")
    shell("train ../run/config.yaml --out again")
    assert weights("again") == weights(first)
    assert [r["loss"] for r in toy.updates("again")] == [r["loss"] for r in toy.updates(first)]
    assert "already finished" in shell("train --resume --out ../run")


def test_resuming_needs_only_the_folder_and_refuses_other_settings(shell):
    Path("flaky.py").write_text(
        "import os\ncalls = []\n"
        "def reward(completions, trainer_state):\n"
        "    calls.append(trainer_state.global_step)\n"
        "    if calls[-1] == 4 and calls.count(4) == 1: raise KeyboardInterrupt\n"
        "    return [len(text) for text in completions]\n"
    )
    command = f"{NLL} --steps 4 --eval-every 2 --reward flaky.py:reward"
    with pytest.raises(SystemExit, match="130"):
        shell(f"{command} --out run")
    before = snapshot("run")
    assert "continue it with --resume" in shell.refused(f"{command} --out run")
    assert "--seed was 0" in shell.refused("train --out run --resume --seed 1")
    assert snapshot("run") == before
    assert "Resuming after update 2" in shell("train --out run --resume")
    shell(f"{command} --out whole")
    assert weights("run") == weights("whole")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("", "No reward scored"),
        ("--val none", "--reward"),
        ("--reward r.py:nice,train=false", "train=false"),
        ("--reward r.py:nice --test none", "Give --test"),
    ],
)
def test_without_a_measured_reward_no_gain_is_claimed(shell, flags, reason):
    shell(f"{NLL} --steps 2 --out run {flags}")
    summary = Run.at("run").summary
    assert (summary["gain"], summary["outcome"]) == (None, "not_measured")
    assert summary["before"]["reward"] is summary["after"]["reward"] is None
    assert reason in summary["gain_reason"]
    assert ("reward/nice" in summary["after"]) == ("train=false" in flags)


def test_without_validation_the_last_model_is_kept_and_still_judged(shell):
    shell(f"{NLL} --steps 3 --out run --val none --reward r.py:nice")
    summary = Run.at("run").summary
    assert (summary["best_step"], toy.validations("run")) == (3, [])
    assert summary["gain"] is not None


@pytest.mark.parametrize(("weight", "pick"), [(1, max), (-1, min)])
def test_a_penalty_chooses_the_model_on_which_it_is_lowest(shell, weight, pick):
    reward = f"--reward length,weight={weight} --select reward/length"
    shell(f"{NLL} --steps 8 --out run --val prompts.jsonl {reward}")
    lengths = {row["step"]: row["val/reward/length"] for row in toy.validations("run")}
    assert len(set(lengths.values())) > 1
    assert Run.at("run").summary["best_step"] == pick(lengths, key=lengths.get)


@pytest.mark.parametrize("prompts", [1, 2, 3, 5])
@pytest.mark.parametrize("flags", ["--method a_lol", "--method dpo --reward r.py:nice"])
def test_the_smallest_data_sets_train(shell, prompts, flags):
    answers = {"good": 1, "bad": 0}.items()
    logs = [p | {"completion": t, "reward": r} for p in toy.prompts(prompts) for t, r in answers]
    toy.write("few.jsonl", logs)
    shell(f"train --model tiny --data few.jsonl --out run {SMALL} {flags}")
    assert toy.updates("run")
    assert (Run.at("run").summary["gain"] is not None) == (prompts == 5 and "--reward" in flags)


@pytest.mark.parametrize(
    ("layout", "wrapped"),
    [
        ("--prompt-template 'yes {prompt} ?'", "yes {} ?"),
        ("--prompt-template '${prompt} ?'", "${} ?"),
        ("--chat", "Human: {}\n\nAssistant:"),
        ("--chat --chat-template chat.jinja", "no {} :"),
    ],
)
def test_a_model_generates_with_the_layout_that_it_was_trained_with(shell, layout, wrapped):
    Path("chat.jinja").write_text("no {{ messages[0].content }} :")
    shell(f"{NLL} --steps 1 --lr 0 --val none --out run {layout}".replace("--lr 0.02", ""))
    Path("chat.jinja").unlink()
    by_hand = [{"prompt": wrapped.format(row["prompt"])} for row in rows("prompts.jsonl")]
    toy.write("by_hand.jsonl", by_hand)

    def answers(flags, name):
        shell(f"generate {flags} --dtype float32 --out {name}.jsonl")
        return [row["completion"] for row in rows(f"{name}.jsonl")]

    plain = "--model tiny --max-completion-tokens 4"
    stored = answers("--model run --data prompts.jsonl", "stored")
    assert stored == answers(f"{plain} --data by_hand.jsonl", "wrapped")
    assert stored != answers(f"{plain} --data prompts.jsonl", "bare")


def test_the_python_api_takes_paths_runs_and_callables(shell, trained):
    small = {"dtype": "float32", "device": "cpu"}
    rewards = [toy.reward, lambda completions: [len(text) for text in completions]]
    logs, prompts = Path("logs.jsonl"), Path("prompts.jsonl")
    run = upweight.train(
        method="nll", model=trained, data=logs, out=Path("run"), reward=rewards, steps=1, **small
    )
    config = yaml.safe_load(run.config.read_text())
    assert (config["model"], config["max_completion_tokens"]) == (str(trained.path), 4)
    with pytest.raises(UserError, match="Pass it again from Python"):
        upweight.train(run.config, out="again")

    answers = upweight.generate(model=run, data=prompts, out=Path("answers.jsonl"), **small)
    scored = upweight.score(answers, reward=toy.reward, out=Path("scored.jsonl"))
    judged = upweight.evaluate(
        model=run, reference=trained, data=prompts, reward=toy.reward, out=Path("judged"), **small
    )
    read = [example.completions[0].reward for example in upweight.read(scored)]
    assert judged.summary["after"]["reward"] == approx(sum(read) / len(read))
    assert upweight.compare([judged, judged], Path("compared")).runs[1].difference.mean == 0
    with pytest.raises(UserError, match="Did you mean 'steps'"):
        upweight.train(model=run, data=logs, out="typo", stesp=1)


def test_the_model_of_every_checkpoint_can_be_kept(shell):
    given = "--model tiny --data logs.jsonl --method nll --val none --steps 4 --save-every 2"
    shell(f"train {SMALL} {given} --keep-models --out run")
    early, last = sorted(Path("run/checkpoints").glob("model-*/adapter_model.safetensors"))
    assert early.read_bytes() != last.read_bytes() == weights("run")
    shell(f"generate {SMALL} --model run/checkpoints/model-2 --data prompts.jsonl --out a.jsonl")


def test_rows_that_only_a_templates_column_tells_apart_are_separate_prompts(shell):
    logs = [row | {"prompt": "?", "doc": row["prompt"]} for row in toy.logs(20, 2)]
    toy.write("docs.jsonl", logs)
    given = "--data docs.jsonl --prompt-template '{doc} {prompt}' --reward r.py:nice --steps 1"
    printed = shell(f"train --model tiny {given} --out run {SMALL}")
    assert "16 to train on, 2 to validate, 2 to test" in printed
    assert "on 2 held-out prompts" in printed
    assert "were in the training or validation data" not in printed
