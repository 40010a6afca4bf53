from math import log

import torch
from pytest import approx

from upweight.losses.preference import dpo_loss, pro_loss, ranking_loss, regression_loss


def leaf(*values):
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


def test_dpo_value_gradient_and_figures():
    # With β = 0.5 the first pair's margin is ln 3, so its probability is 3/4. The second ties.
    chosen, rejected = leaf(-4 + 2 * log(3), -1), leaf(-6, -2)
    reference_chosen = leaf(-4, -1)
    loss = dpo_loss(chosen, rejected, reference_chosen, leaf(-6, -2), beta=0.5)
    loss.total.backward()
    assert loss.total.item() == approx(log(4 / 3) + log(2))
    assert chosen.grad.tolist() == approx([-0.5 / 4, -0.5 / 2])
    assert rejected.grad.tolist() == approx([0.5 / 4, 0.5 / 2])
    assert reference_chosen.grad is None
    assert {name: figure.value for name, figure in loss.figures.items()} == approx(
        {
            "loss/dpo": log(8 / 3) / 2,
            "chosen_logprob": log(3) - 2.5,
            "rejected_logprob": -4,
            "chosen_reward": log(3) / 2,
            "rejected_reward": 0,
            "margin": log(3) / 2,
            "accuracy": 0.75,
        }
    )


def test_reference_free_dpo_compares_the_log_probs_themselves():
    loss = dpo_loss(leaf(-1 - 2 * log(3)), leaf(-1), None, None, beta=0.5)
    assert loss.total.item() == approx(log(4))
    assert loss.figures["accuracy"].value == 0


def test_dpo_is_finite_on_extreme_margins():
    chosen = leaf(-1e5, 0)
    loss = dpo_loss(chosen, leaf(0, -1e5), None, None, beta=0.5)
    loss.total.backward()
    assert (loss.total.item(), chosen.grad.tolist()) == (5e4, [-0.5, 0])


def test_pro_on_three_answers():
    # Per token the answers have probabilities 1/2, 1/4 and 1/8.
    sums, lengths = leaf(-2 * log(2), -2 * log(2), -9 * log(2)), torch.tensor([2, 1, 3])
    loss = pro_loss(sums, lengths, torch.tensor([2.0, 1.0, 0.0]), sft_index=1, sft_weight=0.05)
    loss.total.backward()
    # First rank: powers 2, 1, 2 give 16 : 16 : 1. Second rank: powers 1, 1 give 2 : 1.
    ranking, supervised = log(33 / 16) + log(3 / 2), 0.05 * 4 * 2 * log(2)
    assert loss.total.item() == approx(ranking + supervised)
    assert loss.figures["loss/sft"].value == approx(supervised)
    expected = [2 * (16 / 33 - 1) / 2, 16 / 33 + (2 / 3 - 1) - 0.2, (2 / 33 + 1 / 3) / 3]
    assert sums.grad.tolist() == approx(expected, abs=1e-6)


def test_pro_follows_a_reward_that_contradicts_the_order():
    sums = leaf(-log(2), -log(4))
    loss = pro_loss(sums, torch.ones(2), torch.tensor([0.0, 1.0]), sft_index=0, sft_weight=0)
    loss.total.backward()
    assert loss.total.item() == approx(log(3))
    assert sums.grad.tolist() == approx([2 / 3, -2 / 3])


def test_ranking_loss_averages_over_pairs():
    scores = leaf(log(3), 0, 0)
    loss = ranking_loss(scores)
    loss.total.backward()
    assert loss.total.item() == approx((2 * log(4 / 3) + log(2)) / 3)
    assert scores.grad.tolist() == approx([-1 / 6, -1 / 12, 1 / 4])
    assert loss.figures["accuracy"].value == approx(2.5 / 3)


def test_a_ranking_of_one_teaches_nothing():
    score = leaf(-1)
    total = ranking_loss(score).total + pro_loss(score, torch.ones(1), torch.ones(1), 0, 1).total
    total.backward()
    assert (total.item(), score.grad.item()) == (0, 0)


def test_regression_loss():
    scores = leaf(1, 0.5)
    loss = regression_loss(scores, torch.tensor([3.0, 0.0]))
    loss.total.backward()
    assert (loss.total.item(), scores.grad.tolist()) == (4.25, [-4, 1])
    assert loss.figures["absolute_error"].value == 1.25
