"""Whether two runs computed the same."""

import torch
import toy
from pytest import approx


def assert_same(run, other):
    """Bit for bit."""
    assert _rows(run) == _rows(other)
    torch.testing.assert_close(toy.weights(run), toy.weights(other), rtol=0, atol=0)
    assert run.summary["after"] == other.summary["after"]


def assert_close(run, other):
    """But for the order in which fp32 numbers were added."""
    assert _rows(run) == [_roughly(row) for row in _rows(other)]
    torch.testing.assert_close(toy.weights(run), toy.weights(other))
    assert run.summary["after"] == _roughly(other.summary["after"])


def _rows(run):
    return [row | {"seconds": 0} for row in toy.metrics(run)]


def _roughly(row):
    return {k: approx(v, rel=1e-4, abs=1e-5) if isinstance(v, float) else v for k, v in row.items()}
