"""Gradients summed during the backward pass, and models and checkpoints in shards."""

import cluster_scenes
import pytest
import tiny
import torch
import toy
from alike import assert_close
from launching import launch

from upweight.errors import OutOfStep


@pytest.fixture
def settings(llama, toy_logs):
    descent = {"optimizer": "sgd", "momentum": 0.5, "lr": 0.05, "steps": 4, "save_every": 1}
    return {"method": "nll", "model": llama, "data": toy_logs, "val": "none"} | descent


def test_faults_in_the_middle_of_a_sum_hang_nobody_and_change_nothing(settings, tmp_path, caplog):
    wide = tiny.save(tmp_path / "wide", "llama", intermediate_size=4096)  # for several buckets
    settings |= {"model": wide, "lora_rank": 0, "batch_size": 6, "micro_batch_tokens": 16}
    ends = launch(cluster_scenes.faults_while_summing, tmp_path / "run", settings)
    assert ends == [("A bad row.", [])] * 2
    resumed = toy.train(tmp_path / "run", **settings, resume=True)
    # One update ends with a trunk, which never reaches the head, so no bucket is sent early.
    assert "Resuming after update 3." in caplog.text
    assert_close(resumed, toy.train(tmp_path / "alone", **settings))


def test_shards_load_in_turn_and_are_gathered_in_bfloat16_once_for_decoding(gpt2):
    (first, decoded, scores), (second, same, _) = launch(cluster_scenes.sharded_policy, gpt2)
    assert first[1] < second[0]
    assert decoded == same
    (drawn, gathers), (drawn_without_memory, many_gathers) = decoded
    assert gathers == [torch.bfloat16] * 2
    assert len(many_gathers) > 6
    alone = cluster_scenes.trained_in_bfloat16(gpt2)
    assert drawn == drawn_without_memory == cluster_scenes.drawn(alone)
    assert scores == cluster_scenes.scored(alone)


def test_sharded_checkpoints_outlive_a_kill_a_full_disk_and_damage(settings, tmp_path, caplog):
    # Of rank 1, so that some processes' shards are empty.
    settings |= {"lora_rank": 1, "optimizer": "adamw", "momentum": 0, "adam_epsilon": 0.01}
    out, again = tmp_path / "run", settings | {"parallel": "fsdp", "resume": True}
    *survivors, victim = launch(
        cluster_scenes.failing_to_write, "state-2", "killed", out, again, count=3
    )
    assert ([type(end) for end in survivors], victim) == ([OutOfStep] * 2, None)
    ends = launch(cluster_scenes.failing_to_write, "weights-4", "full", out, again)
    assert ["The disk is full" in str(end) for end in ends] == [True] * 2
    assert "Resuming after update 1." in (out / "train.log").read_text()

    _, second = sorted(out.glob("checkpoints/shards-state-3-*/*"))
    second.write_bytes(second.read_bytes()[:-100] + bytes(100))
    resumed = toy.train(out, **settings, resume=True)
    assert "checkpoint of step 3 is damaged" in caplog.text
    assert "Resuming after update 2." in caplog.text
    assert_close(resumed, toy.train(tmp_path / "alone", **settings))
    assert [path.name[:-9] for path in out.glob("checkpoints/shards-*")] == ["shards-weights-0"]
