from collections import Counter

from pytest import approx

from upweight.training.order import WeightedDraws, shuffled_batch


def test_each_pass_takes_every_item_once_in_a_new_order():
    batches = [shuffled_batch(10, 4, seed=0, step=step) for step in range(6)]
    assert [len(batch) for batch in batches] == [4, 4, 2, 4, 4, 2]
    first, second = ([i for batch in half for i in batch] for half in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert shuffled_batch(10, 4, seed=1, step=0) != batches[0]


def test_draws_follow_the_weights_and_depend_on_seed_and_step_alone():
    draws = WeightedDraws([0, 0.3, 0, 0.1, 0])
    batch = draws.batch(10_000, seed=0, step=0)
    assert Counter(batch) == approx({1: 7500, 3: 2500}, abs=150)
    assert draws.batch(10_000, seed=0, step=1) != batch != draws.batch(10_000, seed=1, step=0)
    assert draws.batch(10_000, seed=0, step=0) == batch
