from math import log, nan

import torch
from batches import batch, gradient, loss_of
from pytest import approx

from upweight.losses.batch import ScoreBatch


def leaf(*values):
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


def dpo_loss(chosen, rejected, reference_chosen, reference_rejected, beta):
    """From each answer's summed log-probs."""

    def rows(first, second):
        return None if first is None else torch.stack([first, second], 1).view(-1, 1)

    reference = rows(reference_chosen, reference_rejected)
    given = batch(
        rows(chosen, rejected), reference_logprobs=reference, group_sizes=[2] * len(chosen)
    )
    return loss_of("dpo", given, beta=beta)


def pro_loss(sums, lengths, rewards, sft_index, sft_weight):
    mask = torch.arange(3) < lengths[:, None]
    fields = {"labels": torch.arange(len(sums)) == sft_index, "group_sizes": [len(sums)]}
    given = batch((sums / lengths)[:, None] * mask, mask, rewards=rewards, **fields)
    return loss_of("pro", given, sft_weight=sft_weight)


def ranking_loss(scores):
    return loss_of("reward_model", ScoreBatch(scores, [len(scores)], None))


def regression_loss(scores, targets):
    return loss_of("reward_model", ScoreBatch(scores, [1] * len(scores), targets))


def pair(**fields):
    """Per token, the chosen answer has probability 1/2 and the rejected one 1/4."""
    logprobs = torch.tensor([[0.5, nan, 0.5], [0.25, nan, nan]]).log().requires_grad_()
    return logprobs, batch(logprobs, ~logprobs.isnan(), group_sizes=[2], **fields)


def test_ipo_regresses_the_margin_of_mean_log_ratios():
    logprobs, given = pair(reference_logprobs=torch.full((2, 3), log(0.25)))
    loss, error = loss_of("ipo", given, beta=0.25), log(2) - 2
    assert loss.total.item() == approx(error**2)
    assert gradient(loss, logprobs) == approx([error, 0, error, -2 * error, 0, 0])


def test_simpo_wants_a_margin_in_mean_log_prob():
    # The margin is 2·ln 2 - ln(4/3) = ln 3, so the pair's probability is 3/4.
    logprobs, given = pair()
    loss = loss_of("simpo", given, simpo_gamma=log(4 / 3))
    assert loss.total.item() == approx(log(4 / 3))
    assert gradient(loss, logprobs) == approx([-1 / 4, 0, -1 / 4, 1 / 2, 0, 0])


def test_orpo_adds_the_odds_ratio_to_the_supervised_loss():
    # The odds are 1 and 1/3, and the slope of log odds is 1 / (1 - p).
    logprobs, given = pair()
    loss = loss_of("orpo", given, beta=0.4)
    assert loss.total.item() == approx(log(2) + 0.4 * log(4 / 3))
    assert gradient(loss, logprobs) == approx([-0.6, 0, -0.6, 0.1 * 4 / 3, 0, 0])


def test_orpo_is_finite_on_certain_answers():
    logprobs = torch.zeros(2, 1, requires_grad=True)
    loss = loss_of("orpo", batch(logprobs, group_sizes=[2]))
    assert (loss.total.item(), gradient(loss, logprobs)) == (
        approx(0.1 * log(2)),
        approx([-1.05, 0.05]),
    )


def test_kto_measures_gains_from_the_kl_and_never_from_below_zero():
    # The log-ratios are 2·ln 2 and 0.
    fields = {
        "reference_logprobs": torch.full((2, 3), log(0.25)),
        "labels": torch.tensor([True, False]),
    }
    logprobs, given = pair(mismatched_kl=log(2), **fields)
    loss = loss_of("kto", given, beta=1, undesirable_weight=3)
    assert loss.total.item() == approx(1 / 3 + 3 * 1 / 3)
    assert gradient(loss, logprobs) == approx([-2 / 9, 0, -2 / 9, 3 * 2 / 9, 0, 0])
    assert loss_of("kto", pair(mismatched_kl=-5, **fields)[1], beta=1).total.item() == approx(
        1 / 5 + 1 / 2
    )


def test_dpo_value_gradient_and_metrics():
    # With β = 0.5 the first pair's margin is ln 3, so its probability is 3/4. The second ties.
    chosen, rejected = leaf(-4 + 2 * log(3), -1), leaf(-6, -2)
    reference_chosen = leaf(-4, -1)
    loss = dpo_loss(chosen, rejected, reference_chosen, leaf(-6, -2), beta=0.5)
    loss.total.backward()
    assert loss.total.item() == approx(log(4 / 3) + log(2))
    assert chosen.grad.tolist() == approx([-0.5 / 4, -0.5 / 2])
    assert rejected.grad.tolist() == approx([0.5 / 4, 0.5 / 2])
    assert reference_chosen.grad is None
    assert {name: metric.value for name, metric in loss.metrics.items()} == approx(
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
    assert loss.metrics["accuracy"].value == 0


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
    assert loss.metrics["loss/sft"].value == approx(supervised)
    expected = [2 * (16 / 33 - 1) / 2, 16 / 33 + (2 / 3 - 1) - 0.2, (2 / 33 + 1 / 3) / 3]
    assert sums.grad.tolist() == approx(expected, abs=1e-6)


def test_pro_keeps_for_the_backward_pass_only_as_much_as_there_are_answers():
    def kept(count):
        sizes, sums = [], leaf(*range(-count, 0))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), print):
            pro_loss(sums, torch.ones(count), torch.linspace(1, 0, count), 0, 0.05)
        return sum(sizes)

    assert 0 < kept(200) <= 10 * kept(20)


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
    assert loss.metrics["accuracy"].value == approx(2.5 / 3)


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
    assert loss.metrics["absolute_error"].value == 1.25
