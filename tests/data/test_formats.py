import datetime
import gzip
import json
import subprocess
import sys

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from upweight.data.reading.dataset import read_dataset, stream
from upweight.data.rows import MAX_NESTING, MAX_RECORD_CHARS
from upweight.errors import UserError
from upweight.runtime.text import CHUNK, read_text
from upweight.settings.data import ReadSettings

EXPECTED = [("Café?", "007", 0.5), ("Café?", "NA", -2), ("Two\nlines", 'Say "null", or', 1)]
ROWS = [dict(zip(["prompt", "completion", "reward"], row, strict=True)) for row in EXPECTED]
CSV = 'prompt,completion,reward\nCafé?,007,0.5\nCafé?,NA,-2\n"Two\nlines","Say ""null"", or",1\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def separated(separator):
    return CSV.replace(",", separator).replace(f"{separator} or", ", or")


def triples(path, **flags):
    examples = read_dataset(path, ReadSettings(**flags)).examples
    return [(e.prompt, c.text, c.reward) for e in examples for c in e.completions]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


ORDINARY = {
    "clean.csv": CSV,
    "mark.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "unmarked16.csv": CSV.encode("utf-16-le"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + separated(";").replace("0.5", "0,5"),
    "tabs.tsv": separated("\t"),
    "spaced.csv": separated(", "),
    "title.CSV": 'Source,the "help" desk\n\nPrompt\n' + CSV + ",,\n\nTotal,,-0.5\n",
    "header.csv": CSV.replace("prompt,completion,reward", " Prompt,COMPLETION ,Reward,"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "lines.json": JSONL,
    "blanks.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n \r\n\ufeff"),
    "array.jsonl": json.dumps(ROWS, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "misnamed.txt": gzip.compress(JSONL.encode()),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_read_like_clean_ones(save, name):
    assert triples(save(name, ORDINARY[name])) == EXPECTED


def test_lines_that_hold_no_data_are_counted(save):
    dataset = read_dataset(save("a.csv", f"Export\n\n{CSV}{CSV}Total,,-1\n"), ReadSettings())
    assert dataset.rows == 6
    assert dataset.dropped == {"above the header": 1, "empty": 1, "repeated header": 1, "totals": 1}


@pytest.mark.parametrize(
    ("cell", "score"),
    [
        *[("Yes", 1), ("thumbs_down", 0), ("👍", 1), ("FALSE", 0), ("★★★☆☆", 3), ("4 stars", 4)],
        *[(" 1E-2 ", 0.01), ("−3", -3), ("80%", 0.8), ("1,234.5", 1234.5), ("1.234,5", 1234.5)],
        *[("0,125", 0.125), ("1.234", 1.234), ("1\u00a0234,5", 1234.5), ("", None), ("n/a", None)],
    ],
)
def test_scores_as_people_write_them(save, cell, score):
    assert triples(save("a.csv", f"prompt;completion;reward\nq;a;{cell}\n")) == [("q", "a", score)]


def test_an_ambiguous_number_is_settled_by_its_neighbours_or_a_flag(save):
    alone = "prompt;completion;reward\nq;a;1,234\n"
    assert triples(save("a.csv", alone + "q;b;0,5\n"))[0][2] == 1.234
    assert triples(save("a.csv", alone), decimal_mark="point")[0][2] == 1234
    for text in (alone, alone.replace(",", ".") + "q;b;0,5\n"):
        with pytest.raises(UserError, match=r"line 2, column 'reward'.*--decimal-mark"):
            triples(save("a.csv", text))


def test_quotes_in_a_tsv_that_does_not_quote_stay_text(save):
    path = save("a.tsv", 'prompt\tcompletion\n"Hi" she said\t"open\nq\t5" nail\n')
    assert triples(path) == [('"Hi" she said', '"open', None), ("q", '5" nail', None)]


def test_cells_may_hold_messages_and_lists(save):
    row = '''"[{'role': 'user', 'content': 'q'}]","[""a"", ""b""]","[2, 1]"'''
    prompt = [{"role": "user", "content": "q"}]
    path = save("a.csv", f"prompt,completions,rewards\n{row}\n")
    assert triples(path) == [(prompt, "a", 2), (prompt, "b", 1)]


@pytest.mark.parametrize(
    ("encoding", "prompt", "answer"),
    [
        ("cp1250", "Czy mogę oddać tę książkę?", "Oczywiście, proszę przyjść w piątek."),
        ("cp1251", "Привет", "Здравствуйте"),
        ("cp1252", "How much?", "It’s 5 €."),
        ("cp932", "注文はどこですか", "水曜日に届きます"),
    ],
)
def test_other_encodings_are_detected_with_a_warning(save, caplog, encoding, prompt, answer):
    path = save("a.csv", f"prompt;completion\n{prompt};{answer}\n".encode(encoding))
    assert triples(path) == [(prompt, answer, None)]
    assert "--encoding" in caplog.text


def test_a_named_encoding_overrides_the_detected_one(save, caplog):
    path = save("a.csv", "prompt,completion\nПривет,a\n".encode("cp1251"))
    assert triples(path, encoding="cp1252") == [("Ïðèâåò", "a", None)]
    assert not caplog.text


@pytest.mark.parametrize("before", [0, CHUNK - 20, CHUNK - 19, 3 * CHUNK])
@pytest.mark.parametrize("text", ["é", "漢" * 100, "\x1b$B~{ab~}\0é", '<meta charset="latin1">é'])
def test_utf8_is_read_as_utf8_wherever_its_ascii_ends(save, caplog, before, text):
    whole = "prompt,completion\n" + "a" * before + text
    assert read_text(save("a.csv", whole)) == whole
    assert not caplog.text


def test_parquet_rows_can_be_written_as_json(tmp_path):
    extras = {"day": datetime.date(2024, 2, 1), "blob": b"\0", "loss": float("nan")}
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | extras for row in ROWS]), path)
    assert triples(path) == EXPECTED
    record = next(stream(path, ReadSettings()))
    assert record.row == ROWS[0] | {"day": "2024-02-01", "blob": "AA==", "loss": None}


def test_workbooks(tmp_path):
    path, book = tmp_path / "a.xlsx", openpyxl.Workbook()
    book.active.append(["Notes on the export"])
    sheet = book.create_sheet("May")
    for row in [["Ratings"], [], list(ROWS[0]), *EXPECTED]:
        sheet.append([None, *row])
    sheet["C4"], sheet["C4"].number_format = 7, "000"
    book.save(path)
    assert triples(path) == EXPECTED

    book.copy_worksheet(sheet)["D4"] = "=1+1"
    book.save(path)
    assert triples(f"{path}:May") == EXPECTED
    with pytest.raises(UserError, match=r"Name one, as in .*a.xlsx:May"):
        triples(path)
    with pytest.raises(UserError, match=r"row 4, column 'reward': '=1\+1' is not a score"):
        triples(f"{path}:May Copy")


def nested(levels):
    return '{"prompt": "q", "x": ' + "[" * levels + "]" * levels + "}"


BROKEN = {
    "empty.jsonl": ("", "is empty"),
    "header.csv": ("prompt,completion\n", "is empty"),
    "cut.jsonl": (JSONL + '{"prompt": "q"\n' + JSONL, "line 4: this record is not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "no closing ]"),
    "strings.json": ('[\n"q"]', "line 2: found .* where a JSON object should begin"),
    "wide.csv": (CSV + "q,a,b,1\n", "line 6: the header has 3 columns, but .* has 4"),
    "narrow.csv": (CSV + "q,a\n", "line 6: the header has 3 columns, but .* has 2"),
    "quote.csv": (CSV + 'q,"a,1\nq,a,1\n', "line 6: the double quotes"),
    "twice.csv": ("prompt,reward,reward\nq,1,2\n", "2 columns are named 'reward'"),
    "unknown.csv": ("q,a\nquestion,b\n", "line 2: no column has a usual name for the prompt"),
    "damaged.jsonl": (JSONL.encode() + b'{"prompt": "\xe9"}', "line 4: this is not UTF-8"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-12], "Check that it is whole"),
    "cut.parquet": (b"PAR1 and no more", "is damaged"),
    "cut.xlsx": (b"PK\x03\x04 and no more", "not a readable Excel workbook"),
    "old.xls": (b"\xd0\xcf\x11\xe0", "Save it as .xlsx"),
    "deep.jsonl": (nested(MAX_NESTING + 1), "line 1: the record is nested deeper"),
    "deeper.jsonl": (nested(100_000), "line 1: the record is nested deeper"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_name_the_cause(save, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        triples(save(name, content))


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", '\n{"prompt": "%s"}'), ("a.csv", "prompt\n%s")]
)
def test_long_records_are_read_up_to_the_limit(save, name, form):
    [example] = read_dataset(save(name, form % ("x" * 3_000_000)), ReadSettings()).examples
    assert len(example.prompt) == 1_000_000  # The record is read, and its text is cut.
    with pytest.raises(UserError, match="line 2: the record is longer than the limit"):
        triples(save(name, form % ("x" * (MAX_RECORD_CHARS + 1))))


def test_reading_imports_no_torch(save):
    code = (
        "import sys; from upweight.data.reading.dataset import *;"
        "read_dataset(sys.argv[1], ReadSettings()); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, save("a.csv", CSV)], check=True)
