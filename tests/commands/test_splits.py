from pathlib import Path

import pytest
import toy

from upweight.data.records import Example
from upweight.data.splits import prompt_id
from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.planning.splits import overlap_warnings


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def logs(name, numbers):
    Path(name).parent.mkdir(exist_ok=True)
    rows = [{"prompt": f"p{n}", "completion": c, "reward": n} for n in numbers for c in "ab"]
    return toy.write(name, rows)


def splits(data, **settings):
    given = {"model": "m", "out": "o", "data": data, "reward": "length"} | settings
    settings = TrainConfig.of({"method": "a_reg"} | given)
    return toy.splits(settings)


def sizes(data, **settings):
    """Of train, val and test, which must share no prompt."""
    found = splits(data, **settings)
    parts = [{example.prompt for example in part} for part in (found.train, found.val, found.test)]
    assert sum(map(len, parts)) == len(set.union(*parts))
    return [len(part) for part in parts]


@pytest.mark.parametrize(
    ("prompts", "settings", "expected"),
    [
        (100, {}, [80, 10, 10]),
        (100, {"reward": []}, [90, 10, 0]),
        (100, {"reward": [], "select": "agreement"}, [60, 20, 20]),
        (100, {"reward": [], "method": "sft"}, [90, 10, 0]),
        (100, {"reward": [], "method": "kto"}, [80, 10, 10]),
        (20, {"reward": []}, [18, 2, 0]),
        (1000, {"reward": []}, [800, 100, 100]),
        (100, {"val": "none"}, [90, 0, 10]),
        (100, {"val": "none", "reward": []}, [90, 0, 10]),
        (100, {"val": "none", "test": "none"}, [100, 0, 0]),
        (100, {"eval_prompts": 3, "train_prompts": 50}, [50, 3, 3]),
        (5, {}, [2, 1, 2]),
        (3, {}, [1, 1, 1]),
        (2, {}, [1, 1, 0]),
        (1, {}, [1, 0, 0]),
    ],
)
def test_shares_are_split_off_by_prompt(prompts, settings, expected):
    assert sizes(logs("logs.jsonl", range(prompts)), **settings) == expected


@pytest.mark.parametrize("rows", [toy.pairs(100), toy.logs(100)])
def test_answers_that_can_be_compared_get_larger_shares(rows):
    assert sizes(toy.write("logs.jsonl", rows), reward=[], method="dpo") == [60, 20, 20]


@pytest.mark.parametrize(
    ("val", "test", "expected"),
    [
        (range(100, 110), range(110, 120), [10, 10]),
        (range(100, 110), range(106, 116), [6, 10]),
        (range(100, 110), range(100, 110), [5, 5]),
        (range(100, 101), range(100, 101), [0, 1]),
    ],
)
def test_no_prompt_both_chooses_and_judges_the_model(val, test, expected):
    held = {"val": logs("val.jsonl", val), "test": logs("test.jsonl", test)}
    assert sizes(logs("logs.jsonl", range(20)), **held) == [20, *expected]


def test_a_folder_brings_the_splits_that_it_has():
    logs("data/train.jsonl", range(30))
    logs("data/dev.jsonl", range(100, 107))
    assert sizes("data") == [27, 7, 3]
    logs("data/test.jsonl", range(200, 205))
    assert sizes("data") == [30, 7, 5]
    assert sizes("data", val="none") == [30, 0, 5]


def test_held_out_prompts_need_no_columns_for_answers():
    named = {"prompt_column": "q", "completion_column": "a", "reward_column": "r", "test": "none"}
    data = toy.write("logs.jsonl", [{"q": "one", "a": "x", "r": 1}])
    assert sizes(data, val=toy.write("val.jsonl", [{"q": "two"}]), **named) == [1, 1, 0]
    with pytest.raises(UserError, match="no column 'r'"):
        splits(data, val=toy.write("val.jsonl", [{"q": "two", "a": "y"}]), **named)


def test_test_prompts_that_were_trained_on_are_warned_of():
    data = logs("logs.jsonl", range(20))
    assert not overlap_warnings(splits(data))
    [warning] = overlap_warnings(splits(data, val="none", test=logs("test.jsonl", range(17, 25))))
    assert warning.startswith("3 of the 8")


SPELLINGS = [
    "What's p{}?",
    " what\u2019s  P{} ? ",
    "What's\u00a0p{}\u200b",
    "\uff37hat's\np{}.",
]


def test_spellings_of_one_prompt_stay_in_one_split():
    rows = [{"prompt": one.format(n), "n": n} for n in range(50) for one in SPELLINGS]
    found = splits(toy.write("prompts.jsonl", rows))
    parts = [{one.columns["n"] for one in part} for part in found.by_name.values()]
    assert [len(part) for part in parts] == [40, 5, 5]


def test_prompts_are_the_same_by_what_they_say():
    chat = [{"role": "user", "content": "2 + 3", "id": 7}]
    assert prompt_id(Example(chat)) == prompt_id(Example("2+3")) != prompt_id(Example("2-3"))
