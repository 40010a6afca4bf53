import csv
import io
import json
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from upweight.data.reading.dataset import read_dataset, stream
from upweight.data.reading.formats import json_rows
from upweight.errors import UserError
from upweight.settings.data import ReadSettings

seeded = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

texts = st.text(st.sampled_from(list('ab ,;|\t\n"\\[{}]0.é漢👍\u2028')), max_size=12)
rows = st.lists(
    st.tuples(texts, texts, st.floats(allow_nan=False, allow_infinity=False)),
    min_size=1,
    max_size=6,
)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
NAMES = ["prompt", "completion", "reward"]


def streamed(path):
    examples = [record.example for record in stream(path, ReadSettings())]
    return [(e.prompt, c.text, c.reward) for e in examples for c in e.completions]


@seeded
@given(rows, encodings, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]))
def test_any_written_table_reads_back(tmp_path, rows, encoding, separator, line_end):
    with (tmp_path / "a.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator=line_end).writerows([NAMES, *rows])
    assert streamed(tmp_path / "a.csv") == rows


@seeded
@given(rows, encodings, st.booleans(), st.booleans(), st.integers(1, 40))
def test_json_reads_back_wherever_the_chunks_end(tmp_path, rows, encoding, array, escaped, chunk):
    objects = [dict(zip(NAMES, row, strict=True)) for row in rows]
    lines = [json.dumps(item, ensure_ascii=escaped) for item in objects]
    text = json.dumps(objects, indent=1, ensure_ascii=escaped) if array else "\n".join(lines)
    (tmp_path / "a.jsonl").write_bytes(text.encode(encoding))
    with patch.object(json_rows, "CHUNK", chunk):
        assert streamed(tmp_path / "a.jsonl") == rows


@seeded
@given(rows)
def test_every_row_is_used_or_counted(tmp_path, rows):
    text = io.StringIO()
    csv.writer(text).writerows([NAMES, ("q", "a", 1), *rows])
    (tmp_path / "a.csv").write_bytes(text.getvalue().encode())
    dataset = read_dataset(tmp_path / "a.csv", ReadSettings())
    assert sum(len(example.completions) for example in dataset.examples) == dataset.rows
    assert dataset.rows + sum(dataset.dropped.values()) == len(rows) + 1


KEYS = "prompt completion completions reward label chosen rejected messages prefix suffix"
KEYS += " reward_components meta_data instruction input image images image_id sentence_rewards"
FIELDS = "role content text type bytes path image images reward"
values = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | texts
    | st.sampled_from(["user", "assistant", "image"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(FIELDS.split()), inner, max_size=2)
    ),
    max_leaves=4,
)


GOOD = {"prompt": "q", "completion": "a", "reward": 1}


def read_or_refused(path):
    """The data set, or None after a UserError that names the file."""
    try:
        return read_dataset(path, ReadSettings())
    except UserError as error:
        assert str(path) in str(error)
        return None


@settings(seeded, max_examples=200)
@given(st.lists(st.dictionaries(st.sampled_from(KEYS.split()), values, min_size=2), max_size=2))
def test_odd_rows_are_used_counted_or_refused(tmp_path, objects):
    (tmp_path / "a.json").write_text(json.dumps(objects))
    if dataset := read_or_refused(tmp_path / "a.json"):
        assert dataset.rows + sum(dataset.dropped.values()) == len(objects)


@seeded
@given(st.dictionaries(st.sampled_from(["id", "notes", "extra", "meta"]), values, min_size=1))
def test_odd_values_in_other_columns_are_passed_on(tmp_path, columns):
    (tmp_path / "a.json").write_text(json.dumps(GOOD | columns))
    [example] = read_dataset(tmp_path / "a.json", ReadSettings()).examples
    assert (example.prompt, [(c.text, c.reward) for c in example.completions]) == ("q", [("a", 1)])
    assert repr(example.columns) == repr(columns)  # NaN equals nothing


@pytest.mark.parametrize(
    ("head", "row"),
    [
        (b"prompt,completion,reward\nq,a,1\n", b'p,"a\nb",1\n'),
        (json.dumps(GOOD).encode() + b"\n", b'{"prompt": "p", "completion": "a"}\n'),
    ],
)
def test_a_damaged_row_is_refused_or_leaves_the_earlier_rows_whole(tmp_path, head, row):
    path, were_read = tmp_path / "data", set()

    @seeded
    @given(st.integers(0, len(row)), st.integers(0, 5), st.binary(max_size=4))
    def check(start, length, junk):
        path.write_bytes(head + row[:start] + junk + row[start + length :])
        dataset = read_or_refused(path)
        were_read.add(dataset is not None)
        if dataset:
            first = dataset.examples[0]
            assert (first.prompt, first.completions[0].text) == ("q", "a")

    check()
    assert were_read == {True, False}
