"""The counter finds a product's FLOPs whichever kernel does it."""

import threading

import flops
import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

X, WEIGHT = torch.ones(5, 8), torch.ones(3, 8)


def in_a_thread():
    thread = threading.Thread(target=linear, args=(X, WEIGHT))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "product",
    [
        lambda: linear(X, WEIGHT, torch.ones(3)),
        torch.inference_mode()(lambda: linear(X, WEIGHT)),
        lambda: torch.ones(5, 3).addmm_(X, WEIGHT.T),
        lambda: torch.baddbmm(torch.ones(1), X[None], WEIGHT.T[None]),
        lambda: torch.ops.mkldnn._linear_pointwise(X, WEIGHT, None, "none", [], ""),
        in_a_thread,
    ],
)
def test_products(product):
    with flops.counting() as tally:
        product()
    assert (tally.flops, tally.uncounted) == (2 * 5 * 8 * 3, set())


def test_fused_attention_counts_two_products_forward_and_five_backward():
    query, key = torch.ones(1, 2, 5, 8, requires_grad=True), torch.ones(1, 2, 7, 8)
    with flops.counting() as tally:
        scaled_dot_product_attention(query, key, key).sum().backward()
    assert tally.flops == (2 + 5) * 2 * (2 * 5 * 8 * 7)


def test_an_unknown_product_is_named():
    with flops.counting() as tally:
        torch.addbmm(torch.ones(1), X[None], WEIGHT.T[None])
    assert tally.uncounted == {"addbmm"}
