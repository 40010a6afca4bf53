import json
import signal
import subprocess
import sys

import pytest
from filelock import FileLock

from upweight.commands.score import CHUNK_ROWS, score
from upweight.errors import UserError
from upweight.rewards.failures import RewardFailure
from upweight.settings.rewards import ScoreSettings

ROWS = CHUNK_ROWS + 10
REWARD = f"""
import os, pathlib, signal
here = pathlib.Path(__file__).parent

def number(completions, **kwargs):
    if str({CHUNK_ROWS}) in completions:
        if (here / "kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if (here / "interrupt").exists():
            raise KeyboardInterrupt
    with (here / "calls").open("a") as calls:
        print(len(completions), file=calls)
    return [float(text) for text in completions]
"""


def write(folder, rows):
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_numbers(folder, numbers):
    write(folder, [{"prompt": "p", "completion": str(number)} for number in numbers])


def job(folder, reward=None, **more):
    paths = {"data": f"{folder}/in.jsonl", "out": f"{folder}/out.jsonl"}
    return {**paths, "reward": reward or f"{folder}/r.py:number", **more}


def run(folder, reward=None, **more):
    out = score(ScoreSettings.parse(job(folder, reward, **more)))
    return [json.loads(line) for line in out.read_bytes().splitlines()]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "r.py").write_text(REWARD)
    write_numbers(tmp_path, range(ROWS))
    return tmp_path


def test_rows_keep_their_order_and_columns(tmp_path):
    rows = [
        {"prompt": "p", "completion": "é\u2028two", "right": "x"},
        {"prompt": "q", "completion": "", "right": "x"},
        {"prompt": "p", "completion": "yes", "right": "Yes!"},
        {"prompt": "r", "completion": None, "right": "x"},
    ]
    write(tmp_path, rows)
    scored = run(tmp_path, ["length,weight=0.5", "exact_match,column=right"])
    assert [row["reward"] for row in scored] == [1, 0, 1.5, None]
    assert all(row.items() <= out.items() for row, out in zip(rows, scored, strict=True))
    assert scored[2]["reward_components"] == {"length": 1, "exact_match": 1}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_tfidf_is_fitted_on_the_files_answers(tmp_path):
    write_numbers(tmp_path, ["aa", "b"])
    assert [row["reward"] for row in run(tmp_path, "tfidf")] == [0.1, 0]


def test_a_killed_job_continues_where_it_stopped(folder):
    (folder / "kill").touch()
    code = (
        "from upweight.commands.score import score, ScoreSettings;"
        f"score(ScoreSettings.parse({job(folder)!r}))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert not (folder / "out.jsonl").exists()
    (folder / "kill").unlink()
    assert [row["reward"] for row in run(folder)] == list(range(ROWS))
    assert (folder / "calls").read_text().split() == [str(CHUNK_ROWS), "10"]
    assert not list(folder.glob(".out*"))


def test_the_failures_of_an_interrupted_job_are_scored_again(folder):
    write(folder, [{"prompt": str(n // 2), "completion": str(n)} for n in range(ROWS)])
    is_down = '(here / "interrupt").exists() and text == "5"'
    (folder / "r.py").write_text(
        REWARD.replace("[float(text)", f"[None if {is_down} else float(text)")
    )
    (folder / "interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        run(folder)
    (folder / "interrupt").unlink()
    assert [row["reward"] for row in run(folder)] == list(range(ROWS))
    assert (folder / "calls").read_text().split() == [str(CHUNK_ROWS), "2", "10"]


@pytest.mark.parametrize("changed", ["data", "weight", "code"])
def test_a_changed_job_starts_afresh(folder, changed):
    (folder / "interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        run(folder)
    (folder / "interrupt").unlink()
    if changed == "data":
        write_numbers(folder, range(0, 2 * ROWS, 2))
    if changed == "code":
        (folder / "r.py").write_text(REWARD.replace("float(text)", "2 * float(text)"))
    scored = run(folder, f"{folder}/r.py:number,weight=2" if changed == "weight" else None)
    assert [row["reward"] for row in scored] == list(range(0, 2 * ROWS, 2))


def test_failures_are_null_until_there_are_too_many(folder):
    write_numbers(folder, [1, "oops", 3])
    with pytest.raises(RewardFailure, match="oops"):
        run(folder, max_reward_failures=0.1)
    assert not list(folder.glob("out.jsonl*"))
    assert [row["reward"] for row in run(folder)] == [1, None, 3]


def test_nothing_is_overwritten(folder):
    with FileLock(folder / ".out.jsonl.lock"), pytest.raises(UserError, match="Another process"):
        run(folder)
    (folder / "out.jsonl").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        run(folder)
    assert (folder / "out.jsonl").read_text() == "mine"


def test_an_answer_is_not_its_own_gold(folder):
    with pytest.raises(UserError, match="column=NAME"):
        run(folder, "exact_match")


def test_bad_data_shows_before_any_reward_runs(folder):
    with (folder / "in.jsonl").open("a") as data:
        data.write("{broken\n")
    with pytest.raises(UserError, match=f"line {ROWS + 1}"):
        run(folder)
    write(folder, [{"prompt": "p"}])
    with pytest.raises(UserError, match="no answer to score"):
        run(folder)
    assert not (folder / "calls").exists()


def test_a_report_only_reward_that_needs_right_answers_is_left_out(folder, caplog):
    rows = run(folder, ["length", "token_f1,train=false"])
    assert rows[0]["reward_components"] == {"length": 1}
    assert "token_f1 would compare each answer with itself" in caplog.text
