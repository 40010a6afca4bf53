"""Several processes compute what one does, and none is left waiting."""

import signal

import pytest
import scenes
import toy
from alike import assert_close
from launching import launch

import upweight
from upweight.errors import OutOfStep, UserError
from upweight.run import Run

SAMPLED = {"reward": toy.reward, "eval_temperature": 1, "eval_samples": 2}
PPO = {"method": "ppo", "batch_size": 3, "rollout_size": 6, "samples": 2} | SAMPLED
CASES = {
    "a_lol": {"method": "a_lol", "value_epochs": 1, "value_source": "generations"} | SAMPLED,
    "a_lol_kl-full": {"method": "a_lol_kl", "lora_rank": 0, "value_epochs": 1},
    "auto-rounds": {"method": "auto", "rounds": 2, "rollout_size": 3} | SAMPLED,
    "nll-one-answer": {"method": "nll", "batch_size": 1, "activation_checkpointing": True},
    "dpo": {"method": "dpo", "model": "llama", "batch_size": 5},
    "pro": {"method": "pro", "model": "t5", "lora_rank": 0},
    "kto": {"method": "kto", "batch_size": 5},
    "robust_sft-keep": {"method": "robust_sft", "keep": toy.prompts(6), "batch_size": 5},
    "reward_model": {"method": "reward_model"},
    "ppo": PPO,
    "ppo-t5-critic": PPO | {"model": "t5", "critic": "separate"},
    "grpo-one-prompt": {"method": "grpo", "model": "llama", "batch_size": 1} | SAMPLED,
    "rloo-plain": {"method": "rloo", "batch_size": 3, "samples": 3, "engine": "plain"} | SAMPLED,
}


@pytest.fixture
def usual(request, toy_logs):
    def complete(settings):
        model = request.getfixturevalue(settings.get("model", "gpt2"))
        # Descent with momentum, since Adam magnifies the rounding of gradients near zero.
        descent = {"optimizer": "sgd", "momentum": 0.5, "lr": 0.05, "micro_batch_tokens": 24}
        return (
            {"data": toy_logs, "steps": 4, "eval_every": 2} | descent | settings | {"model": model}
        )

    return complete


@pytest.mark.parametrize("case", CASES)
def test_two_processes_train_as_one_does(case, usual, tmp_path):
    settings = usual(CASES[case])
    alone = toy.train(tmp_path / "alone", **settings)
    assert any(row["grad_norm"] > 0 for row in toy.updates(alone))
    for parallel, told in {"ddp": "copied in 2", "fsdp": "sharded over 2"}.items():
        out = tmp_path / parallel
        assert launch(scenes.train, out, settings | {"parallel": parallel}) == [str(out)] * 2
        assert_close(Run(out), alone)
        assert (out / "train.log").read_text().count(told) == 1


@pytest.mark.parametrize(
    ("name", "written"), [("score", ""), ("generate", ""), ("evaluate", "outputs/after.jsonl")]
)
def test_other_commands_write_once_what_one_process_would(name, written, gpt2, toy_logs, tmp_path):
    settings = {"data": toy_logs} | ({} if name == "generate" else {"reward": toy.reward})
    if name != "score":
        settings |= {"model": gpt2, "dtype": "float32", "max_completion_tokens": 4}
    alone, shared = tmp_path / "alone.jsonl", tmp_path / "shared.jsonl"
    scenes.command(name, settings | {"out": alone})
    assert launch(scenes.command, name, settings | {"out": shared}) == [str(shared)] * 2
    assert (shared / written).read_text() == (alone / written).read_text()


def test_a_sharded_process_holds_half_of_the_blocks_matrices(llama):
    (first, total), (second, _) = launch(scenes.held_weights, {"model": llama, "parallel": "fsdp"})
    model = upweight.load_policy(llama).model
    in_blocks = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim > 1)
    assert first == second == total - in_blocks // 2


def test_the_number_of_processes_may_change_at_each_resume(usual, tmp_path):
    settings = usual(PPO | {"steps": 6, "optimizer": "adamw", "momentum": 0, "adam_epsilon": 0.01})
    out, again = tmp_path / "run", settings | {"resume": True}
    stops = [(1, settings | {"parallel": "fsdp"}, 2), (2, again, 1)]
    stops += [(3, again | {"parallel": "fsdp"}, 3), (5, again | {"parallel": "ddp"}, 2)]
    for step, given, count in stops:
        ends = launch(scenes.stop_after, step, signal.SIGTERM, out, given, count=count)
        assert [type(end) for end in ends] == [KeyboardInterrupt] * count
        assert len(toy.updates(out)) == step
    assert_close(toy.train(out, **again), toy.train(tmp_path / "alone", **settings))


def test_a_reward_that_fails_in_one_process_stops_all_with_a_checkpoint(usual, tmp_path):
    settings = usual(PPO | {"reward": scenes.down_on_the_second, "steps": 6, "eval_every": 6})
    ends = launch(scenes.outage_after, 4, tmp_path / "run", settings | {"parallel": "fsdp"})
    assert [(type(end), str(end)) for end in ends] == [(UserError, "The service is down.")] * 2
    assert "Saved after update 4" in (tmp_path / "run" / "train.log").read_text()
    resumed = toy.train(tmp_path / "run", **settings, resume=True)
    assert_close(resumed, toy.train(tmp_path / "alone", **settings))


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_killing_one_process_ends_the_other(parallel, usual, tmp_path):
    settings = usual({"method": "nll", "parallel": parallel})
    survivor, victim = launch(scenes.stop_after, 2, signal.SIGKILL, tmp_path / "run", settings)
    assert victim is None
    assert isinstance(survivor, OutOfStep)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"optimizer": "adafactor"}, "cannot be sharded"), ({"quantize": "nf4"}, "4-bit weights")],
)
def test_what_cannot_be_sharded_is_refused(settings, message, gpt2, toy_logs, tmp_path):
    given = {"model": gpt2, "data": toy_logs, "parallel": "fsdp"} | settings
    assert [message in str(end) for end in launch(scenes.train, tmp_path / "run", given)] == [
        True
    ] * 2
