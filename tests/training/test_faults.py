"""Memory and disk that run out, and caches that rot."""

import errno
import logging
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
import toy
from alike import assert_close
from safetensors import SafetensorError

from upweight.engine.causal import CausalEngine
from upweight.errors import UserError
from upweight.models.policy import Policy
from upweight.run import Run
from upweight.runtime.cache import Cache
from upweight.training import checkpoints
from upweight.training.run_folder import claimed

PPO = {"method": "ppo", "reward": toy.reward, "batch_size": 8, "rollout_size": 16, "samples": 2}


@pytest.fixture
def train(gpt2, toy_logs, tmp_path):
    usual = {"model": gpt2, "data": toy_logs, "steps": 4, "optimizer": "sgd", "lr": 0.05}
    return lambda out="run", **settings: toy.train(tmp_path / out, **usual | settings)


def limit_memory(monkeypatch, name, is_too_much):
    """Make the allocator itself refuse."""
    original = getattr(CausalEngine, name)

    def greedy(engine, *work):
        if is_too_much(engine, *work):
            torch.empty(2**60, dtype=torch.uint8)
        return original(engine, *work)

    monkeypatch.setattr(CausalEngine, name, greedy)


@pytest.mark.parametrize("settings", [{"method": "nll", "val": "none"}, {"method": "dpo"}, PPO])
def test_running_out_of_memory_halves_the_pass_and_changes_nothing(settings, train, monkeypatch):
    whole = train("whole", **settings)
    limit_memory(monkeypatch, "completion_states", lambda engine, groups: engine.cost(groups) > 30)
    limit_memory(monkeypatch, "prefill", lambda _, row, copies: sum(copies) > 20)
    run = train(**settings)
    assert "Out of memory. Going on" in (run.path / "train.log").read_text()
    assert_close(run, whole)


def test_gradients_from_before_the_failure_are_not_counted_twice(train, monkeypatch):
    settings = {"method": "nll", "val": "none", "micro_batch_tokens": 40}
    whole, passes = train("whole", **settings), iter(range(1000))
    limit_memory(monkeypatch, "completion_states", lambda *_: next(passes) == 1)
    assert_close(train(**settings), whole)


def test_an_example_that_cannot_fit_gets_advice(train, monkeypatch):
    limit_memory(monkeypatch, "completion_states", lambda *_: True)
    with pytest.raises(UserError, match=r"even with one example.*--activation-checkpointing"):
        train(method="nll")


@pytest.mark.parametrize("file", ["weights-3", "state-3"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(file, train, monkeypatch, caplog):
    save = checkpoints.save_file

    def filling(tensors, path, notes):
        save(tensors, path, notes)
        if file in Path(path).name:
            os.truncate(path, 100)
            raise SafetensorError(f"I/O error: {os.strerror(errno.ENOSPC)} (os error 28)")

    with monkeypatch.context() as disk, pytest.raises(UserError, match="The disk is full"):
        disk.setattr(checkpoints, "save_file", filling)
        train(method="nll", save_every=1)
    assert_close(train(resume=True), train("whole", method="nll"))
    assert "Resuming after update 2." in caplog.text


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a device that is always full.")
def test_a_log_on_a_full_disk_is_one_error_without_tracebacks(tmp_path, capsys):
    (tmp_path / "train.log").symlink_to("/dev/full")
    with pytest.raises(UserError, match="The disk is full"), claimed(Run(tmp_path), False, []):
        logging.getLogger("upweight").warning("A message.")
    assert "Traceback" not in capsys.readouterr().err


def test_answers_that_a_reward_could_not_score_are_kept(train, spy):
    calls = []

    def service(completions):
        calls.append(completions)
        if len(calls) == 2:
            raise UserError("The service is down.")
        return toy.reward(completions)

    settings = {"method": "grpo", "reward": service, "steps": 2, "val": "none", "test": "none"}
    with pytest.raises(UserError, match="is down"):
        train(**settings)
    sampled = spy(Policy, "sample")
    train(resume=True, **settings)
    assert calls[2] == calls[1]
    assert not [call for call in sampled if call.args[1]]


def change_entry(file):
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("UPDATE entries SET value = ? WHERE key = '2'", (b"5",))


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (change_entry, [2]),
        (lambda file: file.write_bytes(b"?" * 5000), [1, 2, 3]),
        (lambda file: os.truncate(file, 5000), [1, 2, 3]),
    ],
)
def test_what_a_damaged_cache_lost_is_recomputed(damage, lost, tmp_path):
    asked = []

    def squares(numbers):
        asked.append(numbers)
        return [number**2 for number in numbers]

    cache = Cache(tmp_path)
    cache.fetch([1, 2, 3], str, squares)
    damage(next(tmp_path.iterdir()))
    assert [cache.fetch([1, 2, 3], str, squares) for _ in range(2)] == [[1, 4, 9]] * 2
    assert asked[1:] == [lost]
