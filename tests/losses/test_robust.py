import math

import torch
from batches import batch, gradient, loss_of
from pytest import approx


def run(probabilities, is_good):
    logprobs = torch.tensor([[*map(math.log, probabilities), math.nan]], requires_grad=True)
    given = batch(logprobs, torch.tensor([[True, True, False]]), labels=torch.tensor([is_good]))
    loss = loss_of("robust_sft", given)
    return loss.total.item(), gradient(loss, logprobs)


def test_a_good_answer_is_imitated_and_more_so_once_it_is_likely():
    assert run([0.5, 0.5], True) == (approx(math.log(4) - 1), approx([-2, -2, 0]))
    assert run([1e-9, 1e-9], True)[1] == approx([-1, -1, 0])


def test_a_bad_answer_is_pushed_down_only_while_it_is_likely():
    assert run([1.0, 0.5], False) == (approx(2), approx([2, 2, 0]))
    assert run([1e-9, 1e-9], False)[1] == approx([0, 0, 0])
