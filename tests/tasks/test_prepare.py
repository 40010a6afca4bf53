import gzip
import json

import pytest

from upweight.commands.prepare import prepare
from upweight.errors import UserError

SPLITS = ("train", "val", "test")


def problems(numbers):
    return [{"question": f"q{n}", "answer": f"#### {n}"} for n in numbers]


def prompts(out):
    return [set(out.column(split, "prompt")) for split in SPLITS]


def test_a_file_without_splits_is_cut_80_10_10_by_the_seed(prepared):
    files = {"all.jsonl": problems(range(50))}
    cut = prompts(prepared("gsm8k", files))
    assert [len(split) for split in cut] == [40, 5, 5]
    assert len(set.union(*cut)) == 50
    assert prompts(prepared("gsm8k", files)) == cut
    assert prompts(prepared("gsm8k", files, seed=1)) != cut


@pytest.mark.parametrize(("larger", "smaller"), [("train", "dev"), ("dev", "test")])
def test_the_later_of_two_splits_is_the_test(prepared, larger, smaller):
    files = {f"{larger}.jsonl": problems(range(10)), f"{smaller}.jsonl": problems([77])}
    train, val, test = prompts(prepared("gsm8k", files))
    assert (len(train), len(val), test) == (9, 1, {"q77"})


def test_leaks_repeats_and_faulty_rows_are_dropped_and_counted(prepared):
    unfinished = {"question": "q", "answer": "no number"}
    train = [*problems([1, 1, 2, 3, 4]), unfinished]
    files = {"train.jsonl": train, "val.jsonl": problems([3]), "test.jsonl": problems([4])}
    out = prepared("gsm8k", files)
    assert out.column("train", "prompt") == ["q1", "q2"]
    assert out.dropped == {
        "the solution lacks its closing '#### NUMBER'": 1,
        "an exact repeat of another row": 1,
        "the prompt is also in a held-out split": 2,
    }


def test_limit_caps_each_file(prepared):
    out = prepared("gsm8k", {"all.jsonl": problems(range(50))}, limit=7)
    assert [len(out[split]) for split in SPLITS] == [7, 5, 5]
    assert out.dropped == {"beyond --limit": 33}


def test_tables_are_read_in_any_format_and_case(prepared):
    files = {
        "train.csv": "Question;Answer\r\ncafé;1 <<1=1>>#### 1\r\n".encode("utf-16"),
        "val.jsonl.gz": gzip.compress(json.dumps(problems([2])[0]).encode()),
        "test/part.json": json.dumps(problems([3])),
    }
    out = prepared("gsm8k", files)
    assert out["train"] == [{"prompt": "café", "completion": "1 #### 1"}]
    assert prompts(out)[1:] == [{"q2"}, {"q3"}]


def test_rows_may_be_wrapped_in_one_object(prepared):
    out = prepared("gsm8k", {"all.json": {"data": problems(range(10))}})
    assert set.union(*prompts(out)) == {f"q{n}" for n in range(10)}


def test_a_hub_data_set_keeps_its_splits(tmp_path, monkeypatch):
    import datasets

    splits = {"train": problems([1]), "validation": problems([2]), "test": problems([3])}
    monkeypatch.setattr(datasets, "get_dataset_split_names", lambda *_: [*splits, "extra"])
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, split: datasets.Dataset.from_list(splits[split])
    )
    out = prepare("gsm8k", "owner/name/main", tmp_path / "out")
    assert json.loads((out / "val.jsonl").read_text())["prompt"] == "q2"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": [*problems([1]), {"question": "q"}]}, r"a.jsonl, line 2: no column 'answer'"),
        ({"a.jsonl": [{"question": ["q"], "answer": ""}]}, "'question' must be text"),
        ({"a.jsonl": problems([1, 2])}, "too few rows to fill test"),
        ({"a.jsonl": ""}, "no usable rows"),
        ({"a.zip": "PK"}, "Unpack any archives"),
    ],
)
def test_faults_name_their_cause(prepared, files, message):
    with pytest.raises(UserError, match=message):
        prepared("gsm8k", files)


def test_nothing_is_overwritten_or_left_behind(tmp_path):
    source = tmp_path / "a.jsonl"
    source.write_text("{broken")
    with pytest.raises(UserError, match="already exists"):
        prepare("gsm8k", source, tmp_path)
    with pytest.raises(UserError, match="line 1"):
        prepare("gsm8k", source, tmp_path / "out")
    with pytest.raises(UserError, match="does not exist"):
        prepare("gsm8k", tmp_path / "missing", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]
