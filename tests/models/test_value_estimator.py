import pytest
import tiny
import torch

from upweight.models.value_estimator import ValueEstimator, ValueTargets, fit_value
from upweight.settings.sources import BaselineSettings

CPU = torch.device("cpu")
SETTINGS = BaselineSettings(value_epochs=12, value_lr=1e-2)


def prompts(count, width=16):
    """Far from zero, as real states are. One marked token makes a prompt worth 4, not 1."""
    states = [torch.randn(2 + index % 5, width) + 30 for index in range(count)]
    for marked in states[::2]:
        marked[torch.randint(len(marked), ()), :4] += 6
    return ValueTargets(states, torch.tensor([4.0, 1.0]).repeat(count // 2))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@torch.no_grad()
def test_it_is_multihead_attention_with_one_query():
    targets = prompts(6)
    estimator = ValueEstimator(targets, max_value=5)
    estimator.output.weight.normal_()
    attention = torch.nn.MultiheadAttention(16, 8)
    attention.in_proj_weight[:] = torch.cat(
        [torch.eye(16), estimator.key.weight, estimator.value.weight]
    )
    attention.in_proj_bias[16:] = torch.cat([estimator.key.bias, estimator.value.bias])
    attention.out_proj.load_state_dict(estimator.mix.state_dict())
    inputs = [(states - estimator.center) / estimator.spread for states in targets.states]
    attended = torch.cat([attention(estimator.query.view(1, 16), x, x)[0] for x in inputs])
    expected = 5 * estimator.output(attended)[:, 0].sigmoid()
    assert expected.std() > 0.1
    tiny.assert_close(estimator.predict(targets.states), expected)


def test_it_starts_at_the_mean_reward_at_any_width():
    targets = prompts(4, width=12)
    tiny.assert_close(ValueEstimator(targets, 5).predict(targets.states), torch.full([4], 2.5))


def test_it_learns_a_reward_that_depends_on_the_prompt():
    seen, unseen = prompts(128), prompts(40)
    with torch.no_grad():  # as it is while the reference is active
        estimator = fit_value(seen, seen, 5, SETTINGS, CPU)
    values = estimator.train().predict(unseen.states)
    assert (values - unseen.rewards).square().mean() < 0.5  # The constant's error is 2.25.
    assert estimator.train().predict(unseen.states).equal(values)
    tiny.assert_close(torch.cat([estimator.predict([one]) for one in unseen.states]), values)


def test_it_stays_constant_when_learning_does_not_carry_over():
    seen = prompts(64)
    contrary = ValueTargets(seen.states, 5 - seen.rewards)
    values = fit_value(seen, contrary, 5, SETTINGS, CPU, patience=2).predict(seen.states)
    tiny.assert_close(values, torch.full([64], 2.5))
