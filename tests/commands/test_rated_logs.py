"""What the commands make of a rated log's good and bad answers."""

import chatting
import pytest
import toy
from using import rows

import upweight
from upweight.errors import UserError

QUICK = {"device": "cpu", "max_completion_tokens": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chatting.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def log(tmp_path):
    about = {"helpfulness": 2, "model": "old", "truth": "t"}
    rated = [("p", "bad", 1), ("q", "fine", 5), ("q", "awful", 1), ("r", "poor", 2)]
    lines = [{"prompt": p, "response": r, "rating": stars} | about for p, r, stars in rated]
    return toy.write(tmp_path / "log.jsonl", lines)


def test_generate_writes_only_good_references_and_nothing_of_the_old_answer(model, log, tmp_path):
    written = rows(upweight.generate(model=model, data=log, out=tmp_path / "new.jsonl", **QUICK))
    assert [row.pop("gold", None) for row in written] == [None, ["fine"], None, None]
    assert all(row.keys() == {"prompt", "completion", "truth"} for row in written)


def test_a_checker_leaves_out_prompts_without_a_good_answer(model, log, tmp_path):
    given = {"model": model, "reward": "exact_match", **QUICK}
    run = upweight.evaluate(data=log, out=tmp_path / "all", **given)
    after = rows(run.path / "outputs/after.jsonl")
    assert [(row["gold"], row["reward"]) for row in after] == [
        ([], None),
        (["fine"], 0),
        ([], None),
    ]
    good = upweight.evaluate(
        data=[{"prompt": "q", "completion": "fine"}], out=tmp_path / "b", **given
    )
    assert run.summary["after"]["perplexity"] == good.summary["after"]["perplexity"]


def test_training_goes_on_where_most_prompts_have_no_good_answer(model, tmp_path, caplog):
    lines = [{"prompt": f"q{n}", "completion": "a", "thumbs": n % 4 == 0} for n in range(60)]
    given = {"method": "grpo", "reward": "exact_match", "samples": 4, "rollout_size": 2, "steps": 8}
    given |= {"batch_size": 2}
    data = toy.write(tmp_path / "log.jsonl", lines)
    assert upweight.train(model=model, data=data, out=tmp_path / "run", **given, **QUICK).finished
    assert "Left out 45 prompts with no good answer" in caplog.text


def test_ten_times_the_answers_to_a_prompt_write_about_ten_times_as_much(model, tmp_path):
    sizes = []
    for count in (10, 100):
        data = [{"prompt": "q", "completion": f"answer {n:03}"} for n in range(count)]
        out = tmp_path / str(count)
        upweight.evaluate(model=model, data=data, out=out, reward="exact_match", **QUICK)
        sizes.append(sum(path.stat().st_size for path in (out / "outputs").iterdir()))
    assert sizes[1] <= 12 * sizes[0]


def test_selecting_by_overlap_is_refused_where_no_validation_answer_is_good(model, tmp_path):
    lines = [{"prompt": f"q{n}", "completion": "a", "thumbs": n < 8} for n in range(12)]
    given = {"val": lines[8:], "metrics": "bleu", "select": "bleu", "steps": 1, **QUICK}
    with pytest.raises(UserError, match="validation data gives no 'bleu'"):
        upweight.train(model=model, data=lines[:8], out=tmp_path / "run", **given)
