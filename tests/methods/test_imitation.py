"""sft: which answers of rated data it imitates, validates on and reports."""

import pytest
import tiny
import toy
from pytest import approx
from using import base, shell  # noqa: F401

import upweight
from upweight.errors import UserError
from upweight.sources.offline import OfflineLoader

WORD = {index: word for word, index in tiny.VOCABULARY.items()}
STARS = {"great": 5, "good": 4, "dull": 3, "bad": 1}
ONCE = {"method": "sft", "steps": 1, "batch_size": 8, "lr": 0, "val": "none", "test": "none"}


def rated(path, stars, prompt="the film"):
    return toy.write(path, [{"prompt": prompt, "completion": w, "rating": r} for w, r in stars])


@pytest.mark.parametrize(
    ("settings", "words", "said"),
    [
        ({}, ["good", "great"], "imitates 2 of 4 answers, and leaves out 2 not rated above"),
        ({"imitate": "all"}, sorted(STARS), "imitates 2 of 4 answers that are rated badly"),
    ],
)
def test_training_validation_and_tokenize_take_the_same_answers(
    settings, words, said, gpt2, tmp_path, spy, caplog
):
    updates = spy(OfflineLoader, "update")
    data = rated(tmp_path / "data.jsonl", STARS.items())
    val = rated(tmp_path / "val.jsonl", STARS.items(), prompt="the")
    run = toy.train(tmp_path / "run", model=gpt2, data=data, **ONCE | settings | {"val": val})
    assert sorted(WORD[one.group.completions[0][0]] for one in updates[0].result.items) == words
    assert said in caplog.text

    answers = [[tiny.VOCABULARY[word], 0] for word in words]
    rows = upweight.load_policy(gpt2, dtype="float32").logprobs(
        [([tiny.VOCABULARY["the"]], answers)]
    )
    expected = -sum(row.sum().item() for row in rows) / len(words)
    assert toy.validations(run)[0]["val/weighted_nll"] == approx(expected, abs=1e-4)

    sequences = upweight.tokenize(data=data, model=gpt2, method="sft", **settings)
    assert sorted(WORD[one.ids[-2]] for one in sequences) == words


def test_rejected_answers_are_left_out_and_counted(gpt2, tmp_path, caplog):
    data = toy.write(
        tmp_path / "data.jsonl", [{"prompt": "a", "chosen": "good", "rejected": "bad"}]
    )
    toy.train(tmp_path / "run", model=gpt2, data=data, imitate="all", **ONCE)
    assert "imitates 1 of 2 answers, and leaves out 1 rejected." in caplog.text


def test_data_without_a_good_answer_is_refused(gpt2, tmp_path):
    data = rated(tmp_path / "poor.jsonl", [("dull", 2), ("bad", 1)])
    with pytest.raises(UserError, match="--imitate all"):
        toy.train(tmp_path / "run", model=gpt2, data=data, **ONCE)


def test_without_a_good_answer_to_validate_on_the_last_model_is_kept(gpt2, tmp_path, caplog):
    files = {"data": rated(tmp_path / "data.jsonl", STARS.items())}
    files["val"] = rated(tmp_path / "poor.jsonl", [("dull", 2), ("bad", 1)], prompt="the")
    summary = toy.train(tmp_path / "run", model=gpt2, **ONCE | files).summary
    assert summary["best_step"] == summary["steps"] > 0 and summary["select"] is None
    assert "the last model is kept" in caplog.text


@pytest.mark.parametrize(("imitate", "updates"), [("good", 2), ("all", 4)])
def test_a_dry_run_counts_the_same_answers(imitate, updates, shell):  # noqa: F811
    rated("rated.jsonl", STARS.items())
    flags = f"--method sft --imitate {imitate} --batch-size 1 --epochs 1 --val none --test none"
    printed = shell(f"train --model tiny --data rated.jsonl --out run {flags} --dry-run")
    assert f"# Updates: {updates}\n" in printed
