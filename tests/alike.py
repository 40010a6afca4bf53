"""Whether two runs computed the same."""

import torch
import toy
from pytest import approx


def assert_same(run, other):
    """Bit for bit, on a CPU."""
    if toy.DEVICE != "cpu":
        _assert_nearly_same(run, other)
        return
    assert _rows(run) == _rows(other)
    torch.testing.assert_close(toy.weights(run), toy.weights(other), rtol=0, atol=0)
    assert run.summary["after"] == other.summary["after"]


def assert_close(run, other):
    """But for the order in which fp32 numbers were added."""
    assert _rows(run) == [_roughly(row) for row in _rows(other)]
    torch.testing.assert_close(toy.weights(run), toy.weights(other))
    assert run.summary["after"] == _roughly(other.summary["after"])


def _assert_nearly_same(run, other):
    """A GPU adds in no fixed order, and Adam magnifies that for the few gradients near zero."""
    assert _rows(run) == [_roughly(row, 1e-2) for row in _rows(other)]
    ours, theirs = toy.weights(run), toy.weights(other)
    assert ours.keys() == theirs.keys()
    gaps = torch.cat([(ours[name] - theirs[name]).flatten() for name in ours]).abs()
    assert (gaps > 1e-4).float().mean() < 0.01
    assert run.summary["after"] == _roughly(other.summary["after"], 1e-2)


def _rows(run):
    """Without the timings, and the planned length, which a run that was continued has changed."""
    return [row | {"seconds": 0, "max_steps": 0} for row in toy.metrics(run)]


def _roughly(row, share=1e-4):
    return {k: approx(v, share, share / 10) if isinstance(v, float) else v for k, v in row.items()}
