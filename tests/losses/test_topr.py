import math

import pytest
import torch
from batches import batch, loss_of
from pytest import approx

MASK = torch.tensor([[True, True, False]])
REFERENCE = torch.tensor([[-2.0, -2.0, math.nan]])


def run(logprobs, advantages, **settings):
    logprobs = torch.tensor([[*logprobs, math.nan]], requires_grad=True)
    advantages = torch.tensor([[*advantages, math.nan]])
    given = batch(logprobs, MASK, advantages, reference_logprobs=REFERENCE)
    loss = loss_of("a_topr", given, **settings).total
    loss.backward()
    return loss.item(), logprobs.grad[MASK].tolist()


def test_a_good_answer_is_imitated_however_far_it_has_moved():
    assert run([-0.5, -9.0], [2.0, 2.0]) == (approx(-2 * (1.5 - 7)), [-2, -2])


@pytest.mark.parametrize("weight", [0.5, 1.0])
@pytest.mark.parametrize(("fallen", "push"), [(0, 2), (10, 1.5), (40, 0), (90, 0)])
def test_the_push_on_a_bad_answer_fades_as_tokens_fall_whatever_others_gain(weight, fallen, push):
    loss, gradient = run([-0.5, -2.0 - fallen], [-2.0, -2.0], negative_weight=weight)
    assert loss == approx(weight * push * (1.5 - fallen))
    assert gradient == approx([weight * push] * 2)


def test_a_longer_taper_keeps_pushing_all_but_the_last_token():
    assert run([-0.5, -62.0], [-1.0, -1.0], taper_nats=120)[1] == approx([0.8 * 0.5, 0])


def test_what_good_and_bad_answers_share_is_raised_from_the_start():
    loss, (good, bad) = run([-2.0, -2.0], [1.0, -1.0])
    assert (loss, good, bad) == (0, -1, approx(0.8))
