"""The loop alone, on a method with one weight whose gradients the test dictates."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
import toy
from pytest import approx

from upweight.data.records import Group
from upweight.engine.hardware import Hardware
from upweight.errors import UserError
from upweight.losses.records import Loss, Mean
from upweight.rewards.total import Rewards
from upweight.settings.optimizer import OptimizerSettings
from upweight.settings.run import BudgetSettings
from upweight.trainer_state import TrainerState
from upweight.training.checkpoints import Checkpoints
from upweight.training.loader import Loader, Update
from upweight.training.loop import Loop, Validation
from upweight.training.metrics_log import MetricsLog
from upweight.training.schedule import Schedule
from upweight.training.trackers import Trackers, check_trackers


class Slope(Loader):
    """The loss of an item x is w·x, so an update's gradient is the mean of its items."""

    def __init__(self, batches, eval_every, dtype):
        self.batches, self.learner = batches, self
        self.schedule = Schedule(BudgetSettings(steps=len(batches), eval_every=eval_every), seed=0)
        self.schedule.plan(len(batches))
        self.hardware = Hardware(torch.device("cpu"), dtype, 1)
        self.weight = torch.nn.Parameter(torch.ones(()))

    def parameters(self):
        return {"weight": self.weight}

    def pinned_steps(self):
        return set()

    def update(self, step):
        items = [
            SimpleNamespace(group=Group([1], [[2]]), slope=slope) for slope in self.batches[step]
        ]
        return Update(items, len(items))

    def micro_batches(self, groups):
        return [list(range(start, len(groups), 2)) for start in range(min(2, len(groups)))]

    def loss(self, items, update, loss):
        slopes = torch.tensor([item.slope for item in items], dtype=torch.float32)
        total = (self.weight * slopes.sum()).to(self.hardware.dtype).float()
        return Loss(total, {"slope": Mean.of(slopes)})


@pytest.fixture
def run(tmp_path):
    """Plain descent at rate 1 from w = 1. Returns the final weight and the loop's state."""

    def descend(batches, scores=None, eval_every=1, dtype=torch.float32, trackers=(), **changes):
        usual = {"optimizer": "sgd", "lr": 1, "schedule": "constant", "max_grad_norm": 0}
        loader = Slope(batches, eval_every, dtype)
        loop = Loop(
            loader,
            None,
            Rewards([]),
            OptimizerSettings.parse(usual | changes),
            TrainerState(),
            Checkpoints(tmp_path / "checkpoints"),
            MetricsLog(tmp_path, Trackers(tmp_path, trackers)),
            scores and (lambda step: Validation({"score": scores[step]}, scores[step])),
        )
        loop.prepare(resume=False)
        loop.run({})
        return loader.weight.item(), loop.state

    return descend


def test_an_update_averages_over_its_micro_batches_and_is_logged_before_clipping(run, tmp_path):
    weight, _ = run([[1, 2, 9], [1]], max_grad_norm=2, schedule="linear")
    assert weight == approx(1 - 2 - 0.5)
    first, second = toy.updates(tmp_path)
    assert (first["loss"], first["grad_norm"], first["slope"]) == approx((4, 4, 4))
    assert (first["step"], second["step"], first["lr"], second["lr"]) == (1, 2, 1, 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_non_finite_update_is_skipped_and_counted(dtype, run, tmp_path):
    weight, state = run([[1], [math.nan], [math.inf, 1], [2]], dtype=dtype, momentum=0.5)
    assert (weight, state.skipped) == (1 - 1 - 2.5, 2)
    assert [row["skipped"] for row in toy.updates(tmp_path)] == [0, 1, 2, 2]
    json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[1], parse_constant=pytest.fail)


def test_only_an_unbroken_streak_of_skipped_updates_stops_the_run(run):
    nine = [[math.nan]] * 9
    assert run([*nine, [1], *nine, [1]])[0] == -1
    with pytest.raises(UserError, match="last 10 gradients were not finite"):
        run([[1], *nine, [math.nan], [1]])
    with pytest.raises(UserError, match="last 2 gradients were not finite"):
        run(nine[:2])


def test_float16_scales_the_loss_and_lowers_the_scale_until_gradients_fit(run, monkeypatch):
    def through_half(self, items, *_):
        return Loss((self.weight.half() * 1).float() * items[0].slope, {})

    monkeypatch.setattr(Slope, "loss", through_half)
    # Unscaled, 2^-30 would round to zero in float16.
    assert run([[2**-30]], dtype=torch.float16, lr=2**30)[0] == 0
    # 200 overflows when scaled by 1024 or 512, and fits at 256.
    weight, state = run([[200]] * 4, dtype=torch.float16)
    assert (weight, state.skipped) == (1 - 400, 2)


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        ({0: 1, 2: 3, 4: 2, 5: 2}, 2),
        ({0: 1, 2: 3, 4: 3, 5: 3}, 2),  # a tie is no improvement
        ({0: 1, 2: 0, 4: 1, 5: 0}, 0),
        ({0: -math.inf, 2: 0, 4: -math.inf, 5: 1}, 5),
        (None, 5),
    ],
)
def test_the_best_weights_are_left_in_the_model(scores, best, run, tmp_path):
    weight, state = run([[1]] * 5, scores, eval_every=2)
    assert (weight, state.best_step) == (1 - best, best)
    assert [row["step"] for row in toy.validations(tmp_path)] == list(scores or ())


def test_only_two_checkpoints_stay_with_the_first_and_the_best_weights(run, tmp_path):
    run([[1]] * 8, dict(enumerate([0, 1, 2, 3, 0, 0, 0, 0, 0])))
    assert {path.stem for path in (tmp_path / "checkpoints").iterdir()} == {
        *("state-7", "state-8"),
        *("weights-0", "weights-3", "weights-7", "weights-8"),
    }


def test_tensorboard_mirrors_the_metrics(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    check_trackers(["tensorboard"])
    run([[1], [3]], {0: 5, 1: 6, 2: 7}, trackers=["tensorboard"])
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("grad_norm")] == [(1, 1), (2, 3)]
    assert [e.value for e in events.Scalars("val/score")] == [5, 6, 7]


def test_an_unknown_tracker_is_refused():
    with pytest.raises(UserError, match="Unknown tracker 'tensorbored'"):
        check_trackers(["tensorbored"])
