"""DoRA, DPO's other losses, and rewards that are standardised one by one."""

from math import exp, log, nan

import pytest
import tiny
import torch
import toy
from batches import batch, loss_of

import upweight
from upweight.commands.export import export
from upweight.losses.advantages import decoupled_advantages
from upweight.settings.commands import ExportSettings
from upweight.sources.online.loader import RolloutLoader


def sigmoid(x):
    return 1 / (1 + exp(-x))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hinge", 0.4),
        ("robust", (-0.9 * log(sigmoid(0.6)) + 0.1 * log(sigmoid(-0.6))) / 0.8),
        ("apo_zero", 1 - sigmoid(0.2) + sigmoid(-0.4)),
        ("apo_down", sigmoid(0.2) + 1 - sigmoid(0.6)),
        ("nca_pair", -log(sigmoid(0.2)) - log(sigmoid(-0.2) * sigmoid(0.4)) / 2),
        ("bco_pair", -log(sigmoid(0.2) * sigmoid(0.4))),
        ("sppo_hard", (1 - 2.5) ** 2 + (-2 + 2.5) ** 2),
    ],
)
def test_dpos_losses_by_hand(name, expected):
    logprobs, reference = torch.tensor([[-2.0], [-5.0]]), torch.full((2, 1), -3.0)
    given = batch(logprobs, reference_logprobs=reference, group_sizes=[2])
    assert loss_of("dpo", given, beta=0.2, dpo_loss=name).total.item() == pytest.approx(expected)


def test_dora_trains_alike_on_both_engines_and_merges(llama, toy_pairs, tmp_path):
    settings = {"method": "dpo", "model": llama, "data": toy_pairs, "dora": True, "val": "none"}
    settings |= {"steps": 3, "optimizer": "sgd", "lr": 0.05}
    fast, plain = (toy.train(tmp_path / one, engine=one, **settings) for one in ("auto", "plain"))
    assert any("magnitude" in name for _, name in toy.weights(fast))
    tiny.assert_close(toy.weights(fast), toy.weights(plain))
    assert toy.updates(fast)[0]["loss"] == pytest.approx(log(2), abs=1e-4)
    merged = export(
        ExportSettings.parse({"run": fast.path, "out": tmp_path / "out", "merge": True})
    )
    rows = [([3, 4], [[5, 6]])]
    policies = (upweight.load_policy(one, dtype="float32") for one in (merged, fast.model))
    tiny.assert_close(*(policy.logprobs(rows) for policy in policies))


def test_a_rewards_scale_does_not_count_when_each_is_standardised():
    first = torch.tensor([[0.0, 100], [1, 300], [0, 200], [1, nan]])
    found = decoupled_advantages([first, torch.ones(2, 2)], torch.tensor([1.0, 2.0]))
    summed = torch.tensor([-0.866 - 2, 0.866 + 2, -0.866, 0.866, 0, 0])
    torch.testing.assert_close(torch.cat(found), summed / summed.std(), atol=1e-3, rtol=0)


def test_grpo_standardises_each_reward(gpt2, toy_prompts, tmp_path, spy):
    def advantages(scale, factor):
        def long(completions):
            return [factor * len(text) for text in completions]

        updates = spy(RolloutLoader, "update")
        settings = {"method": "grpo", "model": gpt2, "data": toy_prompts, "steps": 1, "val": "none"}
        toy.train(
            tmp_path / f"{scale}{factor}",
            **settings,
            reward=[toy.reward, long],
            scale_rewards=scale,
        )
        return torch.stack([one.advantages[0] for one in updates[0].result.items])

    torch.testing.assert_close(advantages("each", 1), advantages("each", 50), atol=1e-3, rtol=0)
    assert not torch.allclose(advantages("group", 1), advantages("group", 50), atol=1e-3)


def test_label_smoothing_is_refused_for_a_loss_that_ignores_it(gpt2, toy_pairs, tmp_path):
    with pytest.raises(upweight.UserError, match="--dpo-loss robust"):
        toy.train(tmp_path / "run", method="dpo", model=gpt2, data=toy_pairs, label_smoothing=0.2)
