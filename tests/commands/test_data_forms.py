"""Data that is not one file: rows in Python, `datasets` objects and folders, and several files."""

import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import toy
from launching import launch
from PIL import Image
from using import SMALL, rows, snapshot, weights

import upweight
from upweight import UserError
from upweight.planning.recipes import load_recipe

LOGS = toy.logs(12)
BRIEF = {"model": "tiny", "method": "nll", "steps": 2, "batch_size": 2, "validations": 2}

pytestmark = pytest.mark.usefixtures("shell")


def saved(data):
    data.save_to_disk("saved")
    return "saved"


def as_splits():
    return datasets.DatasetDict(
        train=datasets.Dataset.from_list(LOGS), test=datasets.Dataset.from_list(LOGS[:1])
    )


FORMS = {
    "dicts": lambda: LOGS,
    "generator": lambda: iter(LOGS),
    "frame": lambda: pd.DataFrame(LOGS),
    "indexed frame": lambda: pd.DataFrame(LOGS).set_index("prompt"),
    "dataset": lambda: datasets.Dataset.from_list(LOGS),
    "splits": as_splits,
    "saved dataset": lambda: saved(datasets.Dataset.from_list(LOGS)),
    "saved splits": lambda: saved(as_splits()),
    "files": lambda: [toy.write("a.jsonl", LOGS[:5]), Path(toy.write("b.jsonl", LOGS[5:]))],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_file(form):
    assert upweight.read(FORMS[form]()) == upweight.read("logs.jsonl")


@pytest.mark.parametrize("form", ["splits", "saved splits"])
def test_splits_are_found(form):
    assert len(upweight.read(FORMS[form](), split="test")) == 1


def test_missing_values_arrays_and_images():
    Image.new("RGB", (4, 4), "red").save("red.png")
    frame = pd.DataFrame(
        {
            "prompt": ["a", "b"],
            "completion": ["x", "y"],
            "reward": [np.float32(0.5), np.nan],
            "ids": [np.arange(2), pd.NA],
            "image": ["red.png", Image.new("RGB", (4, 4), "blue")],
        }
    )
    first, second = upweight.read(frame)
    assert [one.completions[0].reward for one in (first, second)] == [0.5, None]
    assert [one.columns["ids"] for one in (first, second)] == [[0, 1], None]
    assert first.images[0].path == str(Path("red.png").absolute())
    assert second.images[0].content.startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "is empty"),
        ([LOGS[0], "text"], "Row 2 of data is 'text', not a dict"),
        ({"prompt": ["a"]}, "Row 1 of prompt is 'a', not a dict"),
        ({"../up": LOGS}, "Name splits"),
        (["logs.jsonl", "pairs.jsonl"], "pairs.jsonl is unlike the files before it"),
    ],
)
def test_what_is_no_data_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        upweight.read(data)


def test_rankings_of_several_files_stay_apart():
    [example] = upweight.read([toy.write(f"{name}.jsonl", toy.pairs(1)) for name in "ab"])
    assert [one.ranking for one in example.completions] == [0, 0, 1, 1]


def test_a_run_on_rows_resumes_alone_and_knows_its_prompts(shell):
    whole = toy.train(
        "whole", data="logs.jsonl", val=toy.write("val.jsonl", toy.logs(14)[48:]), **BRIEF
    )
    run = toy.train("run", data=LOGS, val=pd.DataFrame(rows("val.jsonl")), **BRIEF)
    for name in ("summary.json", "checkpoints/state-2.safetensors"):
        (run.path / name).unlink()
    shutil.rmtree(run.model)

    before = snapshot("run")
    with pytest.raises(UserError, match="--data was"):
        toy.train("run", data=LOGS[1:], resume=True)
    assert snapshot("run") == before
    shell("train --resume --out run")
    assert weights(run) == weights(whole)
    assert toy.train("run", data=LOGS, resume=True).finished

    result = upweight.evaluate(model=run, data=LOGS[:8], out="again", max_completion_tokens=2)
    assert any("2 of the 2 held-out prompts were in" in line for line in result.summary["warnings"])


def _train_on_rows(folder):
    return toy.train(f"{folder}/run", data=LOGS, **BRIEF | {"model": f"{folder}/tiny"}).finished


def test_processes_share_one_copy():
    assert launch(_train_on_rows, str(Path.cwd())) == [True, True]
    assert [rows(file) for file in Path("run.inputs").glob("*/data.jsonl")] == [LOGS]


def test_several_files_on_the_command_line_and_in_stages(shell):
    files = [str(Path(name).absolute()) for name in FORMS["files"]()]
    Path("r.yaml").write_text("stages: [{name: sft, method: nll, steps: 1, data: '${data}'}]")
    shell(f"train --model tiny --out out {SMALL} --data a.jsonl b.jsonl r.yaml")
    assert load_recipe("out/sft/config.yaml")["data"] == files
    shell("score a.jsonl b.jsonl --reward r.py:nice --out files.jsonl")
    assert rows(upweight.score(LOGS, reward="r.py:nice", out="rows.jsonl")) == rows("files.jsonl")
