import json
from dataclasses import asdict
from math import nan

import pytest
import torch
from pytest import approx

from upweight.losses.running import KLController, RunningMoments


def test_moments_cover_every_update_and_survive_json():
    moments = RunningMoments()
    moments.update(torch.tensor([1.0, nan, 1.0]))
    moments = RunningMoments(**json.loads(json.dumps(asdict(moments))))
    moments.update([])
    moments.update([1, 5])  # Now the mean is 2 and the deviation 2.
    assert moments.standardize(torch.tensor([0.0, 5.0])).tolist() == approx([-1, 1.5])


@pytest.mark.parametrize(
    ("seen", "expected"),
    [([], [0.2, 1.2]), ([0.2], [0.2, 1.2]), ([0.2] * 7, [0, 1]), ([0.2, 0.2 + 1e-9], [0, 1])],
)
def test_moments_without_spread_do_not_scale(seen, expected):
    moments = RunningMoments()
    moments.update(seen)
    assert moments.standardize([0.2, 1.2]).tolist() == approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("target", "kl", "answers", "factor"),
    [
        (6, 6.6, 100, 1.01),
        (6, 60, 100, 1.02),
        (6, 0, 100, 0.98),
        (6, 0, 10**6, 0.8),
        (6, nan, 100, 1),
        (None, 60, 100, 1),
    ],
)
def test_the_kl_weight_moves_towards_its_target(target, kl, answers, factor):
    controller = KLController(0.2, target, horizon=1000)
    controller.update(kl, answers)
    assert controller.weight == approx(0.2 * factor)
