"""No command changes a file that it did not write."""

import json
import random
import shutil
from pathlib import Path

import pytest
import toy
from using import SMALL, snapshot, weights

from upweight.training.checkpoints import Checkpoints

# Above all, the names that upweight uses itself.
NAMES = [
    *(".lock", "run.json", "config.yaml", "summary.json", "metrics.jsonl", "train.log"),
    *("report.html", "model/config.json", "model/upweight.json", "outputs/after.jsonl"),
    *("checkpoints/state-1.safetensors", "cache/cache-v1.sqlite", ".notes.1.partial", "notes.txt"),
    *("sft/run.json", "sft/.lock", "sft/model/config.json", "answers.settings.json"),
    *("answers.jsonl", "train.jsonl", "data/logs.jsonl", "compare.csv", ".answers.jsonl.lock"),
    *("episodes/000001.jsonl", "checkpoints/shards-state-1-0123abcd/x", "checkpoints/served/x"),
    "rollouts/000001.jsonl",
]
CONTENTS = ["", "mine", "{}", '{"format_version": 1, "data": {}}', '{"loss": 1}', "lr: 1"]
STAGES = """
stages:
  - {name: answers, command: generate}
  - {name: sft, method: nll, steps: 1}
"""
TRAINING = f"--model {{here}}/tiny --data {{here}}/logs.jsonl {SMALL}"
FOLDER_WRITERS = {
    "train": f"train {TRAINING} --steps 1",
    "resume": f"train {TRAINING} --steps 1 --resume",
    "stages": f"train {{here}}/stages.yaml {TRAINING}",
    "evaluate": f"evaluate {TRAINING}",
    "export": "export {run}",
    "compare": "compare {run} {run}",
    "prepare": "prepare gsm8k {here}/sums.jsonl",
    "demo": "demo",
}
FILE_WRITERS = {
    "generate": f"generate {TRAINING}",
    "score": "score {here}/logs.jsonl --reward {here}/r.py:nice",
    "correct": "correct {here}/logs.jsonl --teacher folder:{here}/desk",
}


def fill(folder, draws, always=()):
    for name in [*draws.sample(NAMES, draws.randint(1, 4)), *always]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(draws.choice(CONTENTS))
    if [entry.name for entry in folder.iterdir()] == [".lock"]:
        (folder / ".lock").write_text("mine")  # An empty one alone is a killed run's.
    return snapshot(folder)


@pytest.mark.parametrize("command", FOLDER_WRITERS | FILE_WRITERS)
def test_arbitrary_user_files_never_change(command, shell, trained, tmp_path, monkeypatch):
    Path("stages.yaml").write_text(STAGES)
    toy.write("sums.jsonl", [{"question": f"{n}?", "answer": f"#### {n}"} for n in range(30)])
    line = (FOLDER_WRITERS | FILE_WRITERS)[command].format(here=tmp_path, run=trained)
    draws, file = random.Random(command), "answers.jsonl" if command in FILE_WRITERS else ""
    for trial in range(12 if "train" in line.split() else 3):
        folder = tmp_path / f"theirs-{trial}"
        before = fill(folder, draws, always=[file] if file else [])
        monkeypatch.chdir(folder)
        assert shell.refused(f"{line} --out {(Path() if trial % 2 else folder) / file}")
        assert snapshot(folder) == before


@pytest.mark.parametrize("summary", CONTENTS)
def test_a_report_is_not_drawn_over_another_programs(summary, shell, tmp_path):
    fill(tmp_path / "theirs", random.Random(summary), always=["report.html"])
    Path("theirs/summary.json").write_text(summary)
    before = snapshot("theirs")
    assert shell.refused("report theirs") and snapshot("theirs") == before


@pytest.mark.parametrize("command", ["generate", "score"])
def test_a_file_is_written_beside_user_files_without_touching_them(command, shell, tmp_path):
    before = fill(tmp_path / "theirs", random.Random(0), always=NAMES)
    shell(f"{FILE_WRITERS[command].format(here=tmp_path)} --out theirs/new.jsonl")
    assert snapshot(tmp_path / "theirs").items() > before.items()


@pytest.mark.parametrize("mark", [".lock", "run.json", "a failed try"])
def test_the_model_within_out_is_not_replaced(mark, shell, base, trained):
    shutil.copytree(base, "out/model")
    if mark == "a failed try":
        shutil.copy(trained.path / "run.json", "out")
    else:
        Path("out", mark).write_text("" if mark == ".lock" else json.dumps({"id": 7}))
    before = snapshot("out")
    assert "--out" in shell.refused(f"train --model out/model --data logs.jsonl {SMALL} --out out")
    assert snapshot("out") == before


def test_resuming_does_not_replace_a_model_that_was_put_there(shell, base):
    shell(f"train --model tiny --data logs.jsonl --method nll --steps 1 {SMALL} --out out")
    Path("out/summary.json").unlink()
    assert "Model:" in shell("train --resume --out out")  # Its own model is replaced.
    Path("out/summary.json").unlink()
    shutil.rmtree("out/model")
    shutil.copytree(base, "out/model")
    assert "not written by this run" in shell.refused("train --resume --out out")


@pytest.mark.parametrize("name", ["episodes/000001.jsonl", "sampled.jsonl"])
def test_what_a_failed_try_left_is_not_replaced_by_a_run_that_reads_it(name, shell, trained):
    Path("out/episodes").mkdir(parents=True)
    shutil.copy(trained.path / "run.json", "out")
    shutil.copy("logs.jsonl", f"out/{name}")
    assert "lies where this run writes" in shell.refused(
        f"train --model tiny --data out/{name} {SMALL} --out out"
    )


def test_copies_among_the_checkpoints_outlast_the_pruning(tmp_path):
    for name in ("weights-best.safetensors", "state-01.safetensors", "shards-mine/x"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    before, checkpoints = snapshot(tmp_path), Checkpoints(tmp_path)
    for step in range(4):
        checkpoints.save_state(step, {}, pinned=(), best=0)
    checkpoints.clear()
    assert snapshot(tmp_path) == before


def test_files_put_into_a_finished_run_outlast_its_continuation(shell):
    shell(f"train --model tiny --data logs.jsonl --method nll --steps 1 {SMALL} --out out")
    ours, first = snapshot("out"), weights("out")
    for folder in ("", "model", "model/gguf", "outputs", "checkpoints", "cache"):
        Path("out", folder).mkdir(exist_ok=True)
        Path("out", folder, "mine.json").write_text(folder)
    Path("out/model/link").symlink_to("gguf")
    theirs = snapshot("out").items() - ours.items()
    shell("train --resume --out out --steps 2")
    assert snapshot("out").items() > theirs and weights("out") != first
    assert Path("out/model/link").readlink() == Path("gguf")
