import math

import torch
from batches import batch, loss_of
from pytest import approx

MASK = torch.tensor([[True, True], [True, False]])
REFERENCE = torch.tensor([[-1.0, -2.0], [-3.0, math.nan]])


def run(logprobs, advantages, sentences=((0, 0), (0, 0))):
    logprobs = torch.tensor(logprobs, requires_grad=True)
    fields = {"reference_logprobs": REFERENCE, "sentences": torch.tensor(sentences)}
    loss = loss_of(
        "a_reg", batch(logprobs, MASK, torch.tensor(advantages), **fields), kl_weight=0.5
    )
    loss.total.backward()
    return loss, logprobs.grad[MASK].tolist()


def test_it_is_the_squared_error_less_a_constant():
    # D is 1.5 and -1, for advantages of 2 and -0.25.
    loss, gradient = run([[-0.5, -1.0], [-4.0, math.nan]], [[2.0, 2.0], [-0.25, math.nan]])
    squared = (0.5 * 1.5 - 2) ** 2 + (0.5 * -1 + 0.25) ** 2
    assert loss.total.item() == approx((squared - 2**2 - 0.25**2) / (2 * 0.5))
    # The good answer is still raised. The bad one has fallen too far, and is raised back.
    assert gradient == approx([-1.25, -1.25, -0.25])
    assert loss.metrics["log_ratio"].value == approx(0.25)


def test_it_rests_where_the_log_ratio_is_the_advantage_over_the_kl_weight():
    _, gradient = run([[-0.5, -0.5], [-7.0, 0.0]], [[1.0, 1.0], [-2.0, 0.0]])
    assert gradient == approx([0, 0, 0])


def test_each_sentence_is_pulled_to_its_own_advantage():
    advantages, sentences = [[0.25, -0.25], [0.0, 0.0]], [[0, 1], [0, 0]]
    assert run([[-1.0, -2.0], [-3.0, 0.0]], advantages, sentences)[1] == [-0.25, 0.25, 0]
    assert run([[-0.5, -2.5], [-3.0, 0.0]], advantages, sentences)[1] == [0, 0, 0]
