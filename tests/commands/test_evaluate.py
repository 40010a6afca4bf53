import csv
import json
import shutil
from pathlib import Path

import pytest
import toy
from pytest import approx
from using import SMALL, rows

from upweight import Run


def evaluate(shell, flags, out="judged"):
    shell(f"evaluate {SMALL} --out {out} {flags}")
    return Run.at(out).summary


def test_the_verdict_equals_an_evaluation_of_its_prompts(shell, trained):
    flags = f"--model {trained} --data {trained.path.parent}/test.jsonl --recipe {trained.config}"
    summary, verdict = evaluate(shell, f"{flags} --samples 4"), trained.summary
    assert summary["gain"] == approx(verdict["gain"])
    assert summary["after"]["kl"] > 0
    for side in ("before", "after", "gold"):
        expected = {k: v for k, v in verdict[side].items() if k != "weighted_nll"}
        assert summary[side] == approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("decoding", "answers"),
    [("", 1), ("--samples 3 --temperature 0.7", 3), ("--beams 3 --repetition-penalty 2", 1)],
)
def test_a_model_beside_itself_gains_nothing(shell, decoding, answers):
    given = f"--model tiny --data prompts.jsonl {decoding}"
    summary = evaluate(shell, f"{given} --reference tiny --reward length,unit=characters")
    assert summary["gain"]["mean"] == 0 and -summary["gain"]["low"] == summary["gain"]["high"] > 0
    assert summary["after"]["kl"] == approx(0, abs=1e-5)
    shell(f"generate {given} {SMALL} --out answers.jsonl")
    texts = [row["completion"] for row in rows("judged/outputs/after.jsonl")]
    assert texts == [row["completion"] for row in rows("answers.jsonl")]
    assert len(texts) == 6 * answers


def test_an_unchanged_answer_is_not_scored_again(shell):
    Path("drift.py").write_text(
        "import itertools\n"
        "calls = itertools.count()\n"
        "def score(completions, **_): return [next(calls) for _ in completions]\n"
    )
    given = "--model tiny --reference tiny --data prompts.jsonl"
    summary = evaluate(shell, f"{given} --reward drift.py:score,cache=true")
    assert summary["gain"]["mean"] == 0 < summary["after"]["reward"]


def test_without_a_reference_or_a_reward_there_is_no_gain(shell, trained):
    given = f"--model {trained} --data logs.jsonl"
    alone = evaluate(shell, f"{given} --reference none --reward r.py:nice --eval-prompts 5", "a")
    assert (alone["gain"], alone["before"], alone["prompts"]) == (None, {"reward": None}, 5)
    assert alone["after"]["reward"] > 0
    unscored = evaluate(shell, f"{given} --metrics bleu", "b")
    assert unscored["gain"] is unscored["after"]["reward"] is None
    assert {"perplexity", "bleu", "distinct_1"} <= unscored["before"].keys()


def test_a_folder_is_judged_on_its_test_split_by_a_model_with_a_foreign_config(shell, base):
    shutil.copytree(base, "model")
    Path("model/config.yaml").write_text("trainer: another")
    Path("data").mkdir()
    shutil.move("logs.jsonl", "data/train.jsonl")
    shutil.move("prompts.jsonl", "data/test.jsonl")
    assert evaluate(shell, "--model model --data data --reward length")["prompts"] == 6


def test_a_run_is_compared_with_an_evaluation_of_its_start(shell, trained):
    data = trained.path.parent / "test.jsonl"
    evaluate(shell, f"--model tiny --data {data} --reward r.py:nice --samples 4", "start")
    assert "Against the first run" in shell(f"compare start {trained} --out compared")
    _, row = csv.DictReader(Path("compared/compare.csv").read_text().splitlines())
    assert float(row["difference_mean"]) == approx(trained.summary["gain"]["mean"], abs=1e-4)


def inspect(shell, flags):
    printed = shell(f"inspect --json {flags}")
    return json.JSONDecoder().raw_decode(printed)[0]


def test_inspect_counts_words_or_a_tokenizers_tokens(shell):
    toy.write("one.jsonl", [{"prompt": "a film?", "completion": "very good.", "reward": 1}])
    assert {"How it was read", "Rewards", "Notes"} <= {*shell("inspect one.jsonl").splitlines()}
    words = inspect(shell, "one.jsonl")
    assert (words["length_unit"], words["prompt_lengths"]["spread"]["max"]) == ("words", 2)
    tokens = inspect(shell, "one.jsonl --tokenizer tiny --max-completion-tokens 3")
    assert (tokens["length_unit"], tokens["prompt_lengths"]["spread"]["max"]) == ("tokens", 3)
    assert tokens["answer_lengths"]["truncation"]["share_of_tokens"] == 0.25  # the end token


@pytest.mark.parametrize("reward", ["", "--reward r.py:nice"])
def test_inspect_foretells_the_advantages_that_training_finds(shell, reward):
    if reward:
        toy.write("logs.jsonl", [row | {"reward": None} for row in toy.logs(12)])
    found = inspect(shell, f"logs.jsonl --model tiny {SMALL} {reward}")["advantages"]
    whole = "--val none --test none --steps 1"
    shell(f"train --model tiny --data logs.jsonl --out run {whole} {SMALL} {reward}")
    stats = Run.at("run").summary["advantages"]
    assert (found["count"], found["positive_share"]) == (48, stats["kept_share"])
    assert found["effective_sample_size"] == approx(stats["effective_size"], rel=1e-3)


def test_prepared_data_trains_and_its_model_exports(shell):
    toy.write("source.jsonl", [{"question": f"q{n}", "answer": f"#### {n}"} for n in range(30)])
    shell("prepare gsm8k source.jsonl --out data --limit 10 --seed 2")
    printed = shell(f"train gsm8k-small --model tiny --data data --out run --steps 1 {SMALL}")
    assert "10 to train on, 3 to validate, 3 to test" in printed
    shell("export run --out merged --merge")
    assert Path("merged/model.safetensors").exists()


def test_tfidf_is_fitted_on_the_answers_that_the_run_trained_on(shell):
    toy.write("test.jsonl", toy.logs(18, answers=1)[12:])
    given = "--reward tfidf,min_terms=1"
    shell(
        f"train {SMALL} --method nll --model tiny --data logs.jsonl --test test.jsonl "
        f"{given} --steps 1 --out run"
    )
    summary = evaluate(shell, f"--model run --data test.jsonl {given}")
    assert summary["gold"]["reward"] == approx(Run.at("run").summary["gold"]["reward"])


@pytest.mark.parametrize(("data", "warned"), [("logs", True), ("val", True), ("test", False)])
def test_prompts_that_made_the_model_are_not_taken_for_new_ones(shell, trained, data, warned):
    summary = evaluate(shell, f"--model {trained} --data {trained.path.parent}/{data}.jsonl")
    assert any("may overstate" in warning for warning in summary["warnings"]) == warned
