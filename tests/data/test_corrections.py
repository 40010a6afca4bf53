"""An edited answer counts as better than the one that it replaced."""

import pytest
import toy

from upweight.data.reading.dataset import read_dataset, read_each
from upweight.errors import UserError
from upweight.settings.data import ReadSettings


@pytest.fixture
def read(tmp_path):
    def reading(rows, **settings):
        return read_dataset(toy.write(tmp_path / "logs.jsonl", rows), ReadSettings(**settings))

    return reading


def answers(example):
    return [(one.text, one.reward, one.is_good) for one in example.completions]


@pytest.mark.parametrize(
    ("rating", "replaced", "top"),
    [
        ({"thumbs": "down"}, 0, 1),
        ({"thumbs": "up"}, 0.5, 1),
        ({"stars": 2}, 2, 5),
        ({"stars": 5}, 3, 5),
        ({"label": False}, 0, 1),
        ({}, 0, 1),
    ],
)
def test_a_correction_is_good_and_what_it_replaced_is_not(read, rating, replaced, top):
    rows = [{"prompt": "q", "completion": "old", "Edited answer": "new", **rating}]
    dataset = read(rows)
    assert answers(*dataset.examples) == [("old", replaced, False), ("new", top, True)]
    assert dataset.reward_kind == "scores"


def test_without_ratings_an_answer_that_nobody_changed_is_good(read):
    cells = {"a": "new", "b": "", "c": " old ", "d": None}
    rows = [{"prompt": q, "completion": "old", "corrected_answer": it} for q, it in cells.items()]
    assert [answers(one) for one in read(rows).examples[1:]] == [[("old", 1, True)]] * 3
    assert read(rows[1:]).reward_kind == "implied"
    assert answers(read(rows, corrected_column="none").examples[0]) == [("old", None, True)]


def test_a_conversation_keeps_its_turns_before_the_corrected_one(read):
    chat = [{"role": role, "content": role} for role in ("user", "assistant") * 2]
    [example] = read([{"messages": chat, "rating": "down", "edited_response": "new"}]).examples
    assert [one.messages[-1]["content"] for one in example.completions] == ["assistant", "new"]
    assert example.completions[1].messages[:-1] == example.completions[0].messages[:-1]
    assert example.gold == ["new"]


def test_a_column_that_may_be_a_remark_is_read_only_if_named(read, caplog):
    rows = [{"prompt": "q", "completion": "old", "correction": "a new one"}]
    assert read(rows).examples[0].gold == ["old"]
    assert "--corrected-column" in caplog.text
    assert read(rows, corrected_column="correction").examples[0].gold == ["a new one"]


def test_a_correction_that_is_no_text_is_refused(read):
    with pytest.raises(UserError, match="should hold a corrected answer's text"):
        read([{"prompt": "q", "completion": "old", "edited_answer": {"a": 1}}])


@pytest.mark.parametrize("cell", [True, "FALSE", "-", "NaN", float("nan")])
def test_a_placeholder_or_a_flag_is_no_correction(read, cell):
    [example] = read([{"prompt": "q", "completion": "old", "edited_answer": cell}]).examples
    assert answers(example) == [("old", None, True)]


def test_a_row_of_several_answers_or_scored_turns_takes_none(read, caplog):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "reward": 1}]
    for row in ({"prompt": "q", "answers": ["a", "b"]}, {"messages": turns * 2}):
        found = read([row | {"edited_answer": "new"}]).examples
        assert not any("new" in example.gold for example in found)
    assert caplog.text.count("needs a row with one plain answer") == 2


def test_any_of_several_files_may_have_them_and_generate_sees_them(tmp_path):
    row = {"prompt": "q", "completion": "old", "stars": 5}
    first = toy.write(tmp_path / "a.jsonl", [row | {"edited_answer": "new"}])
    files = [first, toy.write(tmp_path / "b.jsonl", [row | {"prompt": "r"}])]
    for examples in (
        read_dataset(files, ReadSettings()).examples,
        read_each(files, ReadSettings()),
    ):
        assert [example.gold for example in examples] == [["new"], ["old"]]
        assert [one.logged_reward for one in examples[0].completions] == [5, None]
