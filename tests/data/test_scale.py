import json
import math
from dataclasses import asdict

import pytest

from upweight.data.scale import RewardScale, wild_rewards
from upweight.errors import UserError


@pytest.mark.parametrize(
    ("rewards", "options", "scaled", "max_value"),
    [
        ([0.2, 0.7], {}, [0.2, 0.7], 1),
        ([1, 2, 5], {}, [0, 0.25, 1], 1),
        ([-1, 1], {}, [0, 1], 1),
        ([1.5, 3], {"max_value": 4}, [1.5, 3], 4),
        ([1, 3], {"max_value": 2}, [0, 1], 1),
        ([0, math.log(2)], {"logits": True}, [1 / 2, 2 / 3], 1),
        ([-math.log(3), -1e4, 1e4], {"kind": "sigmoid"}, [0.25, 0, 1], 1),
        ([0.2, 0.3, 0.6], {"kind": "minmax", "logits": True}, [0, 0.25, 1], 1),
        ([1, 5], {"kind": "none"}, [1, 5], 5),
        ([0, 0], {"kind": "none"}, [0, 0], 1),
        ([5, 5], {}, [1, 1], 1),
        ([0.2, 0.2], {}, [0.2, 0.2], 1),
    ],
)
def test_rewards_are_mapped(rewards, options, scaled, max_value):
    scale = RewardScale.fit(rewards, **options)
    assert [scale(reward) for reward in rewards] == pytest.approx(scaled)
    assert scale.max_value == max_value


@pytest.mark.parametrize("fitted", [[1, 5], [0.2, 0.7], [5, 5]])
def test_later_rewards_are_clamped_and_missing_ones_stay_missing(fitted):
    scale = RewardScale.fit(fitted)
    assert (scale(-9), scale(9)) == (0, 1)
    assert math.isnan(scale(math.nan))


@pytest.mark.parametrize(
    ("rewards", "options", "complaint"),
    [
        ([-0.5, 1], {"kind": "none"}, "down to -0.5.*minmax"),
        ([1, 5], {"kind": "none", "max_value": 2}, "above --max-value 2"),
        ([], {}, "finite reward"),
        ([1, math.inf], {}, "finite reward"),
    ],
)
def test_rewards_that_cannot_be_mapped_are_refused(rewards, options, complaint):
    with pytest.raises(UserError, match=complaint):
        RewardScale.fit(rewards, **options)


def test_a_scale_survives_json():
    scale = RewardScale.fit([1, 5])
    assert RewardScale(**json.loads(json.dumps(asdict(scale))))(2) == 0.25


def test_the_description_gives_the_mapping():
    assert (
        "from 1 to 5 are mapped linearly to between 0 and 1" in RewardScale.fit([1, 5]).describe()
    )
    assert "sigmoid to between 0.5 and 0.881" in RewardScale.fit([0, 2], logits=True).describe()
    assert "as they are, out of 4" in RewardScale.fit([1, 3], max_value=4).describe()
    assert RewardScale.fit([5]).describe() == "Every reward is 5, which counts as 1."


def test_clamp_keeps_the_scale_and_cuts_what_lies_outside():
    scale = RewardScale.fit([-0.1, 0.5, 1.7], "clamp", max_value=2)
    assert [scale(raw) for raw in (-0.1, 0.5, 1.7, 2.5)] == [0, 0.5, 1.7, 2]
    assert "clamped to between 0 and 2" in scale.describe()


STARS = [1, 2, 3, 4, 5] * 240


@pytest.mark.parametrize("wild", [[-999], [9999], [-999, -999, -1e6, 500]])
def test_wild_rewards_leave_the_scale_of_the_others_alone(wild):
    assert RewardScale.fit([*STARS, *wild]) == RewardScale.fit(STARS)
    assert RewardScale.fit([*STARS, *wild], "minmax").low == min(1, *wild)
    assert f"{len(wild)} of 1,20" in wild_rewards([*STARS, *wild])


@pytest.mark.parametrize(
    "rewards",
    [
        [*[0] * 1200, 100],  # the only success
        [*[0] * 1200, 1, 10],
        [*STARS, *[-999] * 100],  # too many to be a slip
        [1200 // rank for rank in range(1, 1200)],  # votes
        [0, 1, 1000],
    ],
)
def test_rare_and_long_tailed_rewards_are_not_wild(rewards):
    assert RewardScale.fit(rewards) == RewardScale.fit(rewards, "minmax")
    assert not wild_rewards(rewards)
