import shutil
from pathlib import Path

import pytest
import toy
import transformers
from using import SMALL, base, rows, shell  # noqa: F401

from upweight.methods.config import TrainConfig
from upweight.models.storage.source import ModelSource
from upweight.planning.estimate import describe_estimate, estimate

WIDTH, INNER, LAYERS, WORDS = 128, 256, 2, 1000
MATRICES = LAYERS * (4 * WIDTH * WIDTH + 3 * WIDTH * INNER)
BLOCKS = MATRICES + LAYERS * 2 * WIDTH
OUTSIDE = 2 * WORDS * WIDTH + WIDTH
LORA = 16 * LAYERS * (4 * 2 * WIDTH + 3 * (WIDTH + INNER))
TRAINING = "gradients and activations"


@pytest.fixture
def estimated(shell):  # noqa: F811
    """Estimates for a model of a known shape, whose folder holds no weights."""
    shutil.copytree("tiny", "shape", ignore=shutil.ignore_patterns("*.safetensors"))
    transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
    ).save_pretrained("shape")

    def run(**flags):
        values = {"model": "shape", "data": "logs.jsonl", "out": "run", "method": "nll"}
        values |= {"device": "cpu", "dtype": "float32", "dry_run": True}
        settings = TrainConfig.of(values | flags)
        splits = toy.splits(settings)
        return estimate(
            settings,
            splits,
            settings.definition.source.workload(settings, splits),
            ModelSource.find(settings),
        )

    return run


def test_weights_are_counted_by_how_they_are_held(estimated):
    whole = BLOCKS + OUTSIDE
    assert estimated().held == {
        "frozen weights": 4 * whole,
        "trained weights": 4 * LORA,
        "optimizer": 8 * LORA,
        "reference": 0,
    }
    full = estimated(lora_rank=0, dtype="bfloat16", optimizer="sgd", momentum=0.9).held
    assert list(full.values()) == [0, 4 * whole, 4 * whole, 0]
    quantized = estimated(quantize="nf4", dtype="bfloat16").held["frozen weights"]
    assert quantized == MATRICES * (0.5 + 1 / 64) + 2 * (whole - MATRICES)


def test_only_fsdp_divides_the_matrices_and_both_divide_the_batch(estimated, monkeypatch):
    alone, copied = estimated(lora_rank=0), estimated(lora_rank=0, processes=4)
    assert (copied.held, copied.tokens) == (alone.held, alone.tokens)
    assert copied.passing[TRAINING] < alone.passing[TRAINING]
    monkeypatch.setenv("WORLD_SIZE", "4")
    sharded = estimated(lora_rank=0, parallel="fsdp")
    assert sharded.held["trained weights"] == 4 * (MATRICES / 4 + BLOCKS - MATRICES + OUTSIDE)


def test_ppo_holds_a_reference_a_critic_and_a_cache(estimated):
    ppo = {"method": "ppo", "reward": "r.py:nice", "max_completion_tokens": 8, "test": "none"}
    found = estimated(**ppo, critic="separate", reference="shape")
    assert found.held["reference"] == 4 * (BLOCKS + OUTSIDE)
    assert found.held["critic"] == 4 * (BLOCKS + OUTSIDE) + 12 * LORA
    shared, longer = estimated(**ppo), estimated(**ppo | {"max_completion_tokens": 9})
    assert shared.held["reference"] == 4 * LORA
    prompts = longer.tokens - shared.tokens
    one_more_token = prompts * 2 * LAYERS * WIDTH * 4
    assert longer.passing["decoding"] - shared.passing["decoding"] == pytest.approx(one_more_token)


def test_smaller_passes_and_checkpointing_need_less(estimated):
    usual = estimated().passing[TRAINING]
    assert estimated(micro_batch_tokens=16).passing[TRAINING] < usual
    assert estimated(activation_checkpointing=True).passing[TRAINING] < usual


@pytest.mark.parametrize(
    "flags",
    [
        "--method wbc --data logs.jsonl --epochs 0.5",
        "--method nll --data pairs.jsonl",
        "--method a_reg --data pairs.jsonl",
        "--data prompts.jsonl --reward r.py:nice --rounds 2 --rollout-size 3",
        "--method dpo --data logs.jsonl --epochs 0.3",
        "--method reward_model --data pairs.jsonl",
        "--method ppo --data prompts.jsonl --reward r.py:nice",
    ],
)
def test_a_run_makes_the_updates_that_were_estimated(shell, flags):  # noqa: F811
    command = f"train --model tiny --out run --batch-size 4 --val none --test none {SMALL} {flags}"
    printed = shell(f"{command} --dry-run")
    assert "# Memory: about" in printed
    assert not Path("run").exists()
    shell(command)
    assert f"# Updates: {sum('loss' in row for row in rows('run/metrics.jsonl'))}\n" in printed
    if "wbc" in flags:
        continued = command.replace("tiny --out run", "run --out next")
        assert "# Memory: about" in shell(f"{continued} --dry-run")


def test_tokens_are_counted_after_the_cut(estimated):
    toy.write("long.jsonl", [{"prompt": "good " * n, "completion": "fun " * 9} for n in (8, 9)])
    limits = {"max_prompt_tokens": 5, "max_completion_tokens": 3}
    assert estimated(data="long.jsonl", val="none", **limits).tokens == 2 * (5 + 3)


def test_a_model_that_is_yet_to_come_has_a_stand_in_or_only_steps(shell, t5):  # noqa: F811
    values = {"model": "./later", "data": "logs.jsonl", "out": "run", "steps": 7, "method": "wbc"}
    settings = TrainConfig.of(values)
    without = describe_estimate(settings, toy.splits(settings), None)
    assert "# Updates: 7\n# Tokens and memory are not estimated. There is no model" in without
    assert "# Memory: about" in describe_estimate(settings, toy.splits(settings), str(t5))


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--out run --processes 2", "is for --dry-run"), ("--out ~no-such-user/x", "unknown user")],
)
def test_mistakes(shell, flags, message):  # noqa: F811
    assert message in shell.refused(f"train --model tiny --data logs.jsonl {flags}")


def test_fused_experts_count_with_their_adapters_and_the_copies_that_those_make(estimated):
    experts = 64
    transformers.MixtralConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=experts,
    ).save_pretrained("shape")
    adapted, attention_only = estimated(), estimated(lora_targets=[f"{x}_proj" for x in "qkvo"])
    each_expert = 32 * (WIDTH + 2 * INNER) + 16 * (INNER + WIDTH)
    added = LAYERS * (experts * each_expert + 16 * (WIDTH + experts))
    assert adapted.held["trained weights"] - attention_only.held["trained weights"] == 4 * added
    copies = 4 * LAYERS * experts * 3 * WIDTH * INNER
    more = adapted.passing[TRAINING] - attention_only.passing[TRAINING] - 4 * added
    assert copies <= more <= 1.5 * copies
