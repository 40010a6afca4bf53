import json
import sys

import pytest
import safetensors.torch
import torch
from pytest import approx
from torch.nn import Parameter

from upweight.errors import UserError
from upweight.settings.optimizer import OptimizerSettings
from upweight.training.optimizer import build_optimizer, check_optimizer, lr_factor, page_again

ADAMS = ["adamw", "adamw_8bit", "paged_adamw", "paged_adamw_8bit"]
EVERY = [
    *({"optimizer": name} for name in [*ADAMS, "adafactor"]),
    {"optimizer": "adamw", "amsgrad": True},
    {"optimizer": "sgd", "momentum": 0.5},
]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def weights(value=0.0):
    """The matrices are large enough for bitsandbytes to hold their state in 8 bits."""
    shapes = {"first": (64, 64), "second": (64, 80), "bias": (64,)}
    return {name: Parameter(torch.full(shape, value)) for name, shape in shapes.items()}


def descend(parameters, optimizer, steps):
    """Minimise the distance to fixed random targets, and return the last loss."""
    for _ in range(steps):
        seeded = torch.Generator().manual_seed(0)
        optimizer.zero_grad()
        errors = [p - torch.randn(p.shape, generator=seeded) for p in parameters.values()]
        loss = sum(error.square().sum() for error in errors)
        loss.backward()
        optimizer.step()
    return loss.item()


def through_storage(state):
    tensors = {}

    def set_aside(tensor):
        tensors[name := str(len(tensors))] = tensor
        return {"tensor": name}

    text = json.dumps(state, default=set_aside)
    stored = safetensors.torch.load(safetensors.torch.save(tensors))
    state = json.loads(text, object_hook=lambda item: stored.get(item.get("tensor"), item))
    return state | {"state": {int(index): entry for index, entry in state["state"].items()}}


@pytest.mark.parametrize("options", EVERY, ids=str)
def test_every_optimizer_trains_weights_that_start_at_zero(options):
    parameters = weights()
    optimizer = build_optimizer(parameters, OptimizerSettings(**options), lr=0.1)
    before = descend(parameters, optimizer, 1)
    assert descend(parameters, optimizer, 25) < before / 10


@pytest.mark.parametrize("options", EVERY, ids=str)
def test_a_stored_state_continues_exactly(options):
    settings, parameters = OptimizerSettings(weight_decay=0.1, **options), weights()
    optimizer = build_optimizer(parameters, settings, lr=0.1)
    descend(parameters, optimizer, 3)
    copies = {name: Parameter(p.detach().clone()) for name, p in parameters.items()}
    resumed = build_optimizer(copies, settings, lr=0.1)
    resumed.load_state_dict(through_storage(optimizer.state_dict()))
    descend(parameters, optimizer, 3)
    descend(copies, resumed, 3)
    assert all(torch.equal(parameters[name], copies[name]) for name in parameters)


@pytest.mark.parametrize("name", [*ADAMS, "adafactor", "sgd"])
def test_only_matrices_decay(name):
    parameters = weights(1.0)
    optimizer = build_optimizer(
        parameters, OptimizerSettings(optimizer=name, weight_decay=0.5), 0.1
    )
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert [p.mean().item() for p in parameters.values()] == approx([0.95, 0.95, 1])


@pytest.mark.parametrize("name", ADAMS)
def test_adam_settings_reach_the_update(name):
    settings = OptimizerSettings(optimizer=name, adam_beta1=0.5, adam_beta2=0, adam_epsilon=1)
    parameters = weights()
    optimizer, matrix = build_optimizer(parameters, settings, lr=0.1), parameters["first"]
    for gradient in (1.0, 4.0):
        matrix.grad = torch.full_like(matrix, gradient)
        optimizer.step()
    # The corrected mean gradients are 1 and 3, the roots of the mean squares 1 and 4.
    assert matrix.mean().item() == approx(-0.1 * (1 / 2 + 3 / 5), rel=1e-5)
    kinds = {value.dtype for value in optimizer.state[matrix].values() if torch.is_tensor(value)}
    assert (torch.uint8 in kinds) == name.endswith("8bit")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"momentum": 0.9}, "--momentum has no effect on --optimizer adamw.*sgd"),
        ({"optimizer": "paged_adamw", "amsgrad": True}, "--amsgrad"),
        ({"optimizer": "adafactor", "adam_beta2": 0.9}, "--adam-beta2"),
        ({"optimizer": "sgd", "adam_epsilon": 1e-6}, "--adam-epsilon"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(options, complaint):
    with pytest.raises(UserError, match=complaint):
        check_optimizer(OptimizerSettings(**options))


@pytest.mark.parametrize("name", ["paged_adamw", "paged_adamw_8bit"])
def test_loaded_moments_go_back_into_the_optimizers_own_buffers(name, spy):
    parameters = weights()
    optimizer = build_optimizer(parameters, OptimizerSettings(optimizer=name), lr=0.1)
    descend(parameters, optimizer, 3)

    def moments():
        return [state[key] for state in optimizer.state.values() for key in ("state1", "state2")]

    before, buffers = moments(), spy(optimizer, "get_state_buffer")
    optimizer.is_paged = optimizer._cpu_paged_warned = True  # as on a GPU
    page_again(optimizer)
    assert [id(call.result) for call in buffers] == list(map(id, moments()))
    torch.testing.assert_close(moments(), before, rtol=0, atol=0)


def test_missing_bitsandbytes_is_named_only_when_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    check_optimizer(OptimizerSettings())
    with pytest.raises(UserError, match=r"upweight\[quantize\]"):
        check_optimizer(OptimizerSettings(optimizer="adamw_8bit"))


def test_a_device_that_bitsandbytes_cannot_serve_is_refused():
    parameters = {"weight": Parameter(torch.zeros(2, device="meta"))}
    with pytest.raises(UserError, match="does not run on meta"):
        build_optimizer(parameters, OptimizerSettings(optimizer="adamw_8bit"), lr=0.1)


@pytest.mark.parametrize(
    ("schedule", "warmup", "factors"),
    [
        ("linear", 0, [1]),
        ("linear", 0, [1, 3 / 4, 1 / 2, 1 / 4]),
        ("linear", 2, [1 / 3, 2 / 3, 1, 1 / 2]),
        ("linear", 9, [0.1, 0.2]),
        ("cosine", 1, [1 / 2, 1, 3 / 4, 1 / 4]),
        ("constant", 1, [1 / 2, 1, 1]),
    ],
)
def test_schedules_waste_no_update(schedule, warmup, factors):
    settings, total = OptimizerSettings(schedule=schedule, warmup_steps=warmup), len(factors)
    assert [lr_factor(step, total, settings) for step in range(total)] == approx(factors)
