"""Episodes on a server, beside training, and under a teacher."""

import threading

import pytest
import toy
from playing import Counter
from pytest import approx
from vllm_mock import vllm  # noqa: F401

from upweight.sources.online.loader import RolloutLoader

SMALL = {"max_turns": 4, "max_completion_tokens": 24, "batch_size": 2, "samples": 4, "val": "none"}


@pytest.mark.parametrize("served", [False, True])
def test_tools_are_waited_for_during_the_update(served, agent, tasks, vllm, tmp_path, spy):  # noqa: F811
    updated, resets, waits = threading.Event(), [], []

    class Slow(Counter):
        def reset(self, **row):
            resets.append(super().reset(**row))

        def up(self) -> str:
            """Count."""
            if len(resets) == 16:  # The second rollout's calls outlast the first update.
                waits.append(updated.wait(50))
            return super().up()

    updates = spy(RolloutLoader, "update")
    settings = SMALL | {"method": "grpo", "steps": 3, "lr": 0.003, "kl_weight": 0.1, "test": "none"}
    settings |= {"generator": vllm(model=agent).address if served else "local", "max_staleness": 1}
    settings |= {"environment": Slow, "callbacks": [lambda _: updated.set()]}
    first, *_ = toy.updates(toy.train(tmp_path, model=agent, data=tasks, **settings))
    assert waits and all(waits)
    assert first["ratio"] == 1 and first["sampling_gap"] < 1e-4 and first["turns"] > 1.5
    # The second rollout is all of the starting weights, though they changed between its turns.
    moved = [max(item.kl.abs().max() for item in call.result.items) for call in updates]
    assert moved[1] < 1e-4 and moved[2] > 0.01


def test_a_served_teacher_scores_only_the_models_turns(agent, tasks, vllm, tmp_path, spy):  # noqa: F811
    updates = spy(RolloutLoader, "update")
    settings = SMALL | {"method": "distill", "teacher": vllm(model=agent).address, "steps": 1}
    run = toy.train(tmp_path, model=agent, data=tasks, environment=Counter, **settings)
    items = updates[0].result.items
    assert not all(item.mask.all() for item in items)
    for item in items:
        assert item.teacher_logprobs.tolist() == approx(item.sampled_logprobs.tolist(), abs=1e-4)
    assert run.summary["before"]["teacher_kl"] == approx(0, abs=1e-4)
