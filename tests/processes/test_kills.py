"""kill -9 in the middle of a write. benchmarks/kills.py is the long form, at random times."""

import random

import pytest
import scenes
import toy
from alike import assert_same
from launching import launch

from upweight.run import Run

KILLS = 4
SAMPLED = {"reward": toy.reward, "eval_temperature": 1, "batch_size": 4, "rollout_size": 8}


@pytest.mark.parametrize(
    "settings",
    [{"method": "a_lol", "value_epochs": 1}, {"method": "dpo"}, {"method": "ppo"} | SAMPLED],
    ids=lambda settings: settings["method"],
)
def test_a_killed_run_resumes_to_the_same_bits(settings, gpt2, toy_logs, tmp_path):
    settings = {"model": gpt2, "data": toy_logs, "steps": 8, "save_every": 1, "lr": 0.01} | settings
    whole, killed = Run(tmp_path / "whole"), Run(tmp_path / "killed")
    (moments,) = launch(scenes.killed_at, None, whole, settings, count=1)
    draws, again = random.Random(settings["method"]), settings | {"resume": True}
    for life in range(KILLS):
        # Each life is longer, so that the last one surely gets past its start.
        moment = draws.randrange(moments * (life + 3) // 16, moments * (life + 4) // 16)
        assert launch(scenes.killed_at, moment, killed, again, count=1) == [None]
    assert toy.updates(killed)
    toy.train(killed, **again)
    assert_same(killed, whole)
    assert not list(killed.path.rglob("*.partial"))
