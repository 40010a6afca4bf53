"""What holds for several families: where training starts, and what must not change a result."""

import math

import pytest
import tiny
import torch
import toy
from pytest import approx

from upweight.errors import UserError

BARE = {"val": "none", "test": "none"}
ONLINE = {"reward": "length,unit=characters", "samples": 3, "batch_size": 4}


@pytest.fixture(scope="module")
def trained(gpt2, toy_pairs, tmp_path_factory):
    """An adapter far from its base model. Both are configured with dropout."""
    out = tmp_path_factory.mktemp("adapter") / "run"
    settings = {"steps": 3, "lr": 0.02, "lora_dropout": 0.5}
    return toy.train(out, method="nll", model=gpt2, data=toy_pairs, **settings | BARE).path


@pytest.mark.parametrize(
    ("method", "settings", "expected"),
    [
        ("a_lol", {}, {"importance_weight": 1, "clipped_share": 0}),
        ("a_lol_seq", {}, {"importance_weight": 1}),
        ("r_lol", {}, {"importance_weight": 1}),
        ("a_lol_kl", {}, {"kl": 0}),
        ("a_reg", {}, {"loss": 0, "log_ratio": 0}),
        ("dpo", {}, {"loss": math.log(2), "margin": 0}),
    ],
)
def test_the_starting_policy_is_its_own_reference(
    method, settings, expected, trained, toy_logs, tmp_path
):
    settings = settings | BARE | {"lora_dropout": 0.5, "epochs": 2, "batch_size": 32}
    settings["lr"] = 1e-12  # At 0 the reference would be taken as equal, without a look.
    run = toy.train(tmp_path, method=method, model=trained, data=toy_logs, **settings)
    rows = toy.updates(run)
    assert len(rows) > 2
    for row in rows:
        assert {name: row[name] for name in expected} == approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", ["ppo", "grpo", "rloo"])
def test_sampling_and_scoring_agree_while_nothing_is_learned(
    method, trained, toy_prompts, tmp_path
):
    settings = {"rollout_size": 8, "rollout_epochs": 2, "temperature": 0.7, "kl_weight": 0.1}
    settings |= ONLINE | BARE | {"lora_dropout": 0.5, "lr": 0, "steps": 8}
    rows = toy.updates(
        toy.train(tmp_path, method=method, model=trained, data=toy_prompts, **settings)
    )
    # A rollout's first update has ratio 1 by construction, so it logs the gap instead.
    assert [row["step"] for row in rows if "sampling_gap" in row] == [1, 5]
    for row in rows:
        assert row["ratio"] == approx(1, abs=1e-4)
        zeros = [row.get(name, 0) for name in ("sampling_gap", "kl", "approx_kl", "clipped_share")]
        assert zeros == approx([0] * 4, abs=1e-4)


@pytest.mark.parametrize(
    ("method", "settings", "figure", "neutral"),
    [
        ("a_lol", {}, "importance_weight", 1),
        ("a_lol_kl", {}, "kl", 0),
        ("dpo", {}, "margin", 0),
        ("grpo", ONLINE, "kl", 0),
    ],
)
def test_a_separate_reference_differs_from_the_first_update(
    method, settings, figure, neutral, trained, gpt2, toy_logs, tmp_path
):
    settings = settings | BARE | {"reference": gpt2, "steps": 1}
    [row] = toy.updates(
        toy.train(tmp_path, method=method, model=trained, data=toy_logs, **settings)
    )
    assert abs(row[figure] - neutral) > 0.02


def test_an_unusable_reference_is_refused_before_training(gpt2, t5, toy_logs, tmp_path):
    with pytest.raises(UserError, match="cannot read the policy's tokens"):
        toy.train(tmp_path, method="wbc", model=gpt2, reference=t5, data=toy_logs, steps=1)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_with_unit_weights_the_first_gradient_is_the_supervised_one(gpt2, tmp_path):
    data = toy.write(tmp_path / "data.jsonl", [row | {"reward": 1} for row in toy.logs(4)])
    settings = BARE | {"model": gpt2, "data": data, "steps": 1, "optimizer": "sgd", "lr": 1}

    def stepped(method):
        return toy.weights(toy.train(tmp_path / method, method=method, max_grad_norm=0, **settings))

    supervised = stepped("nll")
    assert max(v.abs().max() for (_, name), v in supervised.items() if "lora_B" in name) > 0.01
    for method in ("wbc", "r_lol"):
        torch.testing.assert_close(stepped(method), supervised)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("a_lol", {"sampling": "none", "batch_size": 12}),
        ("a_lol_kl", {"batch_size": 8}),
        ("a_reg", {"batch_size": 12}),
        ("dpo", {"batch_size": 10}),
        ("pro", {"batch_size": 5}),
        ("reward_model", {"batch_size": 12}),
        ("ppo", ONLINE | {"rollout_size": 4}),
        ("grpo", ONLINE | {"rollout_epochs": 2, "kl_weight": 0.1}),
        ("rloo", ONLINE),
        ("kto", {"batch_size": 12}),
        ("orpo", {"batch_size": 10}),
        ("gspo", ONLINE | {"kl_weight": 0.1, "entropy_weight": 0.1, "clip": 0.2, "clip_high": 0.3}),
        ("dr_grpo", ONLINE | {"truncation_penalty": 1, "max_resamples": 1}),
    ],
)
def test_neither_micro_batches_nor_the_engine_change_an_update(method, settings, gpt2, tmp_path):
    # No batch size divides the data of seven prompts, so each epoch ends on a short batch.
    data = toy.write(tmp_path / "data.jsonl", toy.logs(7))
    settings = settings | BARE | {"steps": 4, "optimizer": "sgd", "lr": 0.1}

    def figures(name, **change):
        run = toy.train(tmp_path / name, method=method, model=gpt2, data=data, **settings | change)
        return [row[key] for row in toy.updates(run) for key in ("loss", "grad_norm")]

    whole = figures("whole")
    assert max(whole[1::2]) > 0.01
    assert figures("split", micro_batch_tokens=1) == approx(whole, rel=1e-3, abs=1e-5)
    assert figures("plain", engine="plain", micro_batch_tokens=24) == approx(
        whole, rel=1e-3, abs=1e-5
    )


@pytest.mark.parametrize("method", ["ppo", "grpo", "rloo"])
def test_what_a_reward_adds_for_a_prompt_changes_no_update(method, gpt2, toy_prompts, tmp_path):
    def figures(offset):
        def reward(prompts, completions):
            return [offset * len(p) + len(c) for p, c in zip(prompts, completions, strict=True)]

        settings = ONLINE | BARE | {"reward": reward, "steps": 3, "rollout_size": 4}
        settings |= {"model": gpt2, "data": toy_prompts, "optimizer": "sgd", "lr": 0.1}
        rows = toy.updates(toy.train(tmp_path / str(offset), method=method, **settings))
        return [row["grad_norm"] for row in rows]

    plain = figures(0)
    assert min(plain) > 0.01
    assert figures(10) == approx(plain, rel=1e-3)


@pytest.mark.parametrize("method", ["nll", "pro", "reward_model"])
def test_recomputed_activations_see_the_same_dropout(method, toy_pairs, tmp_path):
    model = tiny.save(tmp_path / "model", "llama")

    def norms(name, **change):
        settings = BARE | {"model": model, "data": toy_pairs, "steps": 2, "lr": 0.01} | change
        run = toy.train(tmp_path / name, method=method, **settings)
        return [row["grad_norm"] for row in toy.updates(run)]

    dropped = norms("dropout", lora_dropout=0.5)
    assert norms("both", lora_dropout=0.5, activation_checkpointing=True) == approx(dropped, 1e-4)
    assert norms("neither") != approx(dropped, 1e-2)
