"""--method auto: what it chooses, what it says, and that a choice holds for the whole run."""

from pathlib import Path

import pytest
import tiny
import toy
import yaml
from transformers import AutoModelForSequenceClassification
from using import SMALL, rows, weights

from upweight.engine.hardware import Hardware
from upweight.training.loop import Loop


@pytest.fixture
def chosen(shell):
    """The sentence, and the settings, of a dry run."""
    answers = [{k: row[k] for k in ("prompt", "completion")} for row in toy.logs(12)]
    toy.write("answers.jsonl", answers)
    toy.write("liked.jsonl", [row | {"reward": 1} for row in answers])

    def choose(flags):
        printed = shell(f"train --model tiny --out run --dry-run {SMALL} {flags}")
        sentence = printed[printed.index("Chose ") :].partition("\n")[0]
        return sentence, yaml.safe_load(printed[printed.index("\nmethod:") :].partition("\n#")[0])

    return choose


@pytest.mark.parametrize(
    ("flags", "method", "rounds", "reason"),
    [
        ("--data logs.jsonl", "a_topr", None, "holds scored answers"),
        ("--data logs.jsonl --reward r.py:nice", "a_topr", None, "holds scored answers"),
        ("--data logs.jsonl --reward r.py:nice --rounds 2", "a_reg", 2, "--rounds"),
        ("--data pairs.jsonl", "dpo", None, "compares answers"),
        (
            "--data pairs.jsonl --task imdb --reward r.py:nice --select reward",
            "dpo",
            None,
            "compares",
        ),
        ("--data answers.jsonl", "nll", None, "imitated"),
        ("--data liked.jsonl", "nll", None, "imitated"),
        ("--data answers.jsonl --reward r.py:nice", "a_topr", None, "can score"),
        ("--data answers.jsonl --reward token_f1", "grpo", None, "a reward to call"),
        ("--data prompts.jsonl --reward r.py:nice --samples 3", "grpo", None, "a reward to call"),
        ("--data prompts.jsonl --reward judge:hf:tiny,rubric=quality", "a_reg", 4, "costly"),
        # What only an earlier choice of auto's can go with still gets that one.
        ("--data prompts.jsonl --reward r.py:nice --samples 1", "a_reg", 4, "--samples is given"),
        ("--data prompts.jsonl --reward r.py:nice --rollout-size 5", "a_reg", 4, "size is given"),
        ("--data prompts.jsonl --reward r.py:nice --max-value 2", "a_reg", 4, "value is given"),
        ("--data logs.jsonl --kl-weight 0.1", "a_reg", None, "--kl-weight is given"),
        ("--data logs.jsonl --select regression_loss", "a_reg", None, "--select is given"),
        ("--data logs.jsonl --sampling good_random", "a_lol", None, "--sampling is given"),
        ("--data prompts.jsonl --reward r.py:nice --gamma 0.9", "ppo", None, "--gamma is given"),
    ],
)
def test_the_method_suits_the_data_and_the_rewards(flags, method, rounds, reason, chosen):
    sentence, settings = chosen(flags)
    assert (settings["method"], settings.get("rounds")) == (method, rounds)
    assert sentence.startswith(f"Chose {method}, since ")
    assert reason in sentence


@pytest.mark.parametrize(
    ("flags", "lr"),
    [
        ("--steps 8", 1e-3),
        ("--steps 128", 5e-4),
        ("--steps 100000", 2e-4),
        ("--lora-rank 0", 2e-5),
        ("--lr 0.5", 0.5),
    ],
)
def test_a_longer_run_takes_smaller_steps(flags, lr, chosen):
    assert chosen(f"--data logs.jsonl {flags}")[1]["lr"] == lr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--data logs.jsonl", {"epochs": 3}),
        ("--data logs.jsonl --steps 2", {"epochs": None}),
        ("--data prompts.jsonl --reward r.py:nice", {"batch_size": 2, "kl_weight": 0.04}),
        (
            "--data prompts.jsonl --reward r.py:nice --batch-size 4 --kl-weight 0",
            {"rollout_size": 4, "kl_weight": 0},
        ),
    ],
)
def test_little_data_still_gets_enough_updates_unless_the_user_decides(flags, expected, chosen):
    assert expected.items() <= chosen(flags)[1].items()


@pytest.mark.parametrize(
    ("memory", "flags", "expected"),
    [
        (10**9, "", (False, "none")),
        (1, "", (True, "nf4")),
        (1, "--quantize none", (True, "none")),
        (1, "--lora-rank 0 --no-activation-checkpointing", (False, "none")),
    ],
)
def test_memory_is_saved_only_if_it_must_be_and_may_be(
    memory, flags, expected, chosen, monkeypatch
):
    monkeypatch.setattr(Hardware, "memory", memory)
    sentence, settings = chosen(f"--data logs.jsonl {flags}")
    assert (settings["activation_checkpointing"], settings["quantize"]) == expected
    assert ("--quantize nf4" in sentence) == (expected[1] == "nf4")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data prompts.jsonl", "has only prompts. Give a --reward"),
        ("--data logs.jsonl --gamma 0.9", "would choose a_topr"),
        ("--data disliked.jsonl", "Every score in disliked.jsonl is 0"),
        ("--data partly.jsonl", "Every score in partly.jsonl is 1"),
    ],
)
def test_what_suits_no_method_is_explained(flags, message, shell):
    logs = toy.logs(6)
    toy.write("disliked.jsonl", [row | {"reward": False} for row in logs])
    toy.write("partly.jsonl", [row | {"reward": n % 2 or None} for n, row in enumerate(logs)])
    assert message in shell.refused(f"train --model tiny --out run {flags}")


def test_null_still_hides_a_tasks_setting(chosen):
    Path("bare.yaml").write_text("task: gsm8k\nprompt_template: null\nchat: null\nreward: null")
    _, settings = chosen("--recipe bare.yaml --data logs.jsonl")
    assert [settings[key] for key in ("prompt_template", "chat", "reward")] == [None, False, []]


def test_a_stage_gets_the_shared_settings_of_its_method(chosen):
    Path("stages.yaml").write_text("kl_weight: 0.03\nstages: [{name: only}]")
    assert chosen("--recipe stages.yaml --data logs.jsonl")[1]["kl_weight"] == 0.03


@pytest.mark.parametrize("recipe", ["", "stages.yaml"])
def test_a_stopped_run_keeps_its_choice_on_another_machine(recipe, shell, monkeypatch):
    Path("stages.yaml").write_text("stages: [{name: only}]")
    command = f"train {recipe} --method auto --model tiny --data logs.jsonl --steps 4 {SMALL}"
    shell(f"{command} --out whole")
    with monkeypatch.context() as patch:
        apply = Loop._apply
        patch.setattr(
            Loop, "_apply", lambda *a: 1 / 0 if a[0].state.global_step == 2 else apply(*a)
        )
        with pytest.raises(ZeroDivisionError):
            shell(f"{command} --out run")
    monkeypatch.setattr(Hardware, "memory", 1)
    assert "Resuming after update 2" in shell(f"{command} --out run --resume")
    run, whole = (Path(name, "only" * bool(recipe)) for name in ("run", "whole"))
    assert weights(run) == weights(whole)
    assert rows(run / "metrics.jsonl")[-1] == rows(whole / "metrics.jsonl")[-1]
    assert "Chose a_topr" in (run / "train.log").read_text()


@pytest.fixture
def reward_model(shell):
    return tiny.save(Path("rm"), "bert", auto=AutoModelForSequenceClassification, num_labels=1)


@pytest.mark.parametrize(
    ("flags", "takes_logit"),
    [
        ("--data prompts.jsonl --reward hf:rm", True),
        ("--data prompts.jsonl --reward hf:rm,output=probability", False),
        ("--data prompts.jsonl --reward hf:rm --method grpo", True),
        ("--data logs.jsonl --reward hf:rm --method grpo", True),
        ("--data logs.jsonl --reward hf:rm", False),  # Their scores are from 0 to 1.
    ],
)
def test_a_run_takes_a_reward_models_logit(shell, reward_model, flags, takes_logit):
    printed = shell(f"train --model tiny --out run --dry-run {SMALL} {flags}")
    assert ("taken as its logit" in printed, "output: logit" in printed) == (takes_logit,) * 2


def test_the_same_command_resumes_with_the_logit_and_names_the_token_limit(shell, reward_model):
    command = f"train --model tiny --out run {SMALL} --data prompts.jsonl --reward hf:rm --val none"
    command += " --rounds 1 --steps 1 --batch-size 2"
    printed = shell(command)
    assert "cut-off answers were still rewarded" in printed
    assert "--max-completion-tokens" in printed
    assert "already finished" in shell(f"{command} --resume")


def test_a_run_names_its_method_as_typed_and_the_update_that_it_keeps(shell):
    Path("peak.py").write_text(
        "def first(completions, trainer_state, **columns):\n"
        "    return [float(trainer_state.global_step == 1)] * len(completions)\n"
    )
    printed = shell(
        f"train --model tiny --out run {SMALL} --data logs.jsonl --method sft --steps 2"
        " --eval-every 1 --reward peak.py:first"
    )
    assert "nll (sft): 2 updates" in printed
    assert "Keeping the model of update 1," in printed
