"""Whatever a reward or a tool does, the run goes on, or stops with a checkpoint."""

import asyncio
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import toy
from alike import assert_same
from rewarding import answers, load, totals

from upweight.errors import UserError
from upweight.runtime.interrupts import deferred_interrupts
from upweight.runtime.user_calls import CallThread, call_all
from upweight.settings.rewards import RewardSettings

MEDDLING = """
import os, torch, toy
os.chdir("elsewhere")
torch.set_grad_enabled(False)

def reward(completions):
    assert os.path.basename(os.getcwd()) == "elsewhere" and not torch.is_grad_enabled()
    os.chdir("deeper")
    torch.set_default_dtype(torch.float64)
    return toy.reward(completions)
"""
LIMITED = {"reward_timeout": 0.05}


def hang():
    while True:
        time.sleep(0.01)


def terminate_and_hang():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
    hang()


@pytest.fixture
def train(gpt2, toy_prompts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = {"model": gpt2, "data": toy_prompts, "method": "grpo", "steps": 3, "batch_size": 2}
    usual |= {"val": "none", "test": "none", "lr": 0.01}
    return lambda out="run", **settings: toy.train(out, **usual | settings)


def test_a_reward_keeps_its_folder_and_its_torch_settings_to_itself(train, tmp_path):
    Path("elsewhere/deeper").mkdir(parents=True)
    Path("r.py").write_text(MEDDLING)
    assert_same(train(reward="r.py:reward,name=reward"), train("plain", reward=toy.reward))
    assert Path.cwd() == tmp_path and not Path("elsewhere/run").exists()
    assert torch.is_grad_enabled() and torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("fault", "ending", "staleness"),
    [
        (sys.exit, pytest.raises(UserError, match="reward raised SystemExit"), 0),
        (terminate_and_hang, pytest.raises(KeyboardInterrupt), 0),
        (terminate_and_hang, pytest.raises(KeyboardInterrupt), 1),
    ],
)
def test_an_exit_or_a_signal_in_a_reward_leaves_a_checkpoint(
    fault, ending, staleness, train, caplog
):
    calls, faults = [], [fault]

    def reward(completions):
        calls.append(completions)
        if len(calls) > 2 and faults:
            faults[0]()
        return toy.reward(completions)

    settings = {"reward": reward, "max_staleness": staleness, "max_reward_failures": 0.1}
    with ending:
        train(**settings)
    assert "Saved after update" in caplog.text
    faults.clear()
    assert_same(train(resume=True, **settings), train("whole", **settings))


def test_a_signal_breaks_off_a_tool_even_if_that_catches_it():
    def stubborn():
        with suppress(KeyboardInterrupt):
            terminate_and_hang()

    for job in ((CallThread(), terminate_and_hang), (None, stubborn)):
        with pytest.raises(KeyboardInterrupt), deferred_interrupts():
            call_all([job], timeout=None)


def test_an_answer_on_which_a_reward_hangs_or_exits_fails_alone():
    def reward(completions):
        return ({"hang": hang, "exit": sys.exit}.get(text, lambda: 1)() for text in completions)

    async def awaiting(completions):
        await asyncio.sleep(1000 * ("hang" in completions))
        return [1] * len(completions)

    patient = {"reward_timeout": 0.5}
    assert totals(reward, "exit", "hang", "a", **patient) == [None, None, 1]
    assert totals(awaiting, "a", "hang", **patient) == [1, None]
    with pytest.raises(UserError, match=r"0.05 s, 10 times in a row.*--reward-timeout"):
        totals(reward, *["hang"] * 1000, **LIMITED)


def test_with_the_default_limit_a_reward_may_use_signals():
    def reward(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return [1]

    assert totals(reward, "a") == [1]


@pytest.mark.parametrize(
    "stall", [lambda: time.sleep(1000), lambda: re.fullmatch("(a+)+b", "a" * 99)]
)
def test_the_default_limit_ends_a_hang_in_the_main_thread(stall, monkeypatch):
    def reward(completions):
        assert threading.current_thread() is threading.main_thread()
        with suppress(Exception):
            "hang" in completions and stall()
        return [1] * len(completions)

    assert RewardSettings().reward_timeout == 600
    monkeypatch.setattr("upweight.settings.rewards.REWARD_SECONDS", 0.3)
    scores = load(reward, reward_timeout=0.3).score(answers("a", "hang"))
    assert [(score.total, score.cause) for score in scores] == [(1, None), (None, "answer")]
