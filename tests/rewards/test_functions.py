import asyncio
import re

import pytest
import torch
from rewarding import answers, load, totals

from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.trainer_state import TrainerState


def test_functions_get_trls_keywords():
    seen = {}

    def reward(prompts, completions, **kwargs):
        seen.update(kwargs, completions=completions)
        kwargs["log_metric"]("anything", 1.0)
        prompts[1].append("edited")
        return torch.tensor([0.5, 2])

    chat = [{"role": "user", "content": "hi"}]
    given = Answer("p", "a", {"topic": "x"}, ["g"], (4, 5)), Answer(chat, "b")
    assert totals(reward, *given) == [0.5, 2]
    assert seen["completions"] == ["a", [{"role": "assistant", "content": "b"}]]
    assert seen["topic"] == ["x", None]
    assert seen["completion_ids"] == [[4, 5], None]
    assert seen["gold"] == [["g"], []]
    assert len(chat) == 1


def test_async_functions_keep_one_loop_and_work_inside_another():
    loops = set()

    async def reward(completions, **kwargs):
        loops.add(asyncio.get_running_loop())
        return [len(text) for text in completions]

    async def notebook():
        return totals(reward, "abc")

    assert totals(reward, "ab") + asyncio.run(notebook()) == [2, 3]
    assert len(loops) == 1


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: [1], "returned 1 score for 2 completions"),
        (lambda completions: 1.0, "returned 1.0 for 2"),
        (lambda completions, solution: [1, 1], "Cannot call.*solution"),
    ],
)
def test_a_function_of_the_wrong_shape_is_a_mistake(reward, message):
    with pytest.raises(UserError, match=message):
        totals(reward, "a", "b")


@pytest.mark.parametrize(
    ("source", "message"), [("def g(): pass", "no function 'f'. It has: g"), ("def f(", "Syntax")]
)
def test_a_broken_file_is_explained(tmp_path, source, message):
    (tmp_path / "r.py").write_text(source)
    with pytest.raises(UserError, match=message):
        load(f"{tmp_path}/r.py:f")


def test_a_function_is_cached_only_on_request_and_until_its_file_changes(tmp_path):
    file = tmp_path / "r.py"
    source = "from itertools import count\nn = count({})\nf = lambda completions: [next(n)]"
    file.write_text(source.format(0))
    plain, cached = (load(f"{file}:f,cache={on}", cache=tmp_path) for on in ("false", "true"))
    calls = [plain, plain, cached, cached]
    assert [rewards.score(answers("a"))[0].total for rewards in calls] == [0, 1, 2, 2]
    file.write_text(source.format(7))
    assert totals(f"{file}:f,cache=true", "a", cache=tmp_path) == [7]


def test_callables_that_differ_only_in_captured_values_are_told_apart():
    def constant(value):
        return lambda completions: [value] * len(completions)

    first, same, other = (load(constant(value)).fingerprint for value in (1, 1, 2))
    assert first == same != other


def test_a_closure_may_name_a_variable_that_is_assigned_later():
    def weighed(completions):
        return [weight] * len(completions)

    rewards = load(weighed)
    weight = 0.25
    assert rewards.score([Answer("a", "b")])[0].total == weight


def test_a_function_sees_the_live_state_and_cannot_change_it():
    def meddling(completions, trainer_state):
        seen = trainer_state.global_step + sum(row["loss"] for row in trainer_state.log_history)
        trainer_state.global_step = -1
        for row in trainer_state.log_history:
            row.clear()
        return [seen]

    assert totals(meddling, "a") == [0]
    state = TrainerState()
    rewards = load(meddling, trainer_state=state)
    state.global_step, state.log_history = 3, [{"loss": 0.5}]
    assert rewards.score(answers("a"))[0].total == 3.5
    assert state == TrainerState(global_step=3, log_history=[{"loss": 0.5}])


def test_scores_that_read_the_state_are_not_cached(tmp_path):
    file, state = tmp_path / "r.py", TrainerState()
    file.write_text(
        "from itertools import count\nn = count()\n"
        "f = lambda **given: [given['trainer_state'].global_step]\ng = lambda **given: [next(n)]"
    )
    specs = f"{file}:f,cache=true", f"{file}:g,cache=true"
    rewards = load(*specs, cache=tmp_path, trainer_state=state)
    for step in (1, 2):
        state.global_step = step
        assert rewards.score(answers("a"))[0].components == {"f": step, "g": 0}


@pytest.mark.parametrize(
    ("prompt", "read", "told"),
    [
        ("hi", lambda one: one[0]["content"], "as a string"),
        ([{"role": "user", "content": "hi"}], lambda one: one.strip(), "as a list of messages"),
        ([{"role": "user", "content": "hi"}], lambda one: re.match("a", one), "list of messages"),
        ("hi", lambda one: one.split()[5], None),
        ("hi", float, None),
    ],
)
def test_a_function_that_fails_on_the_shape_of_completions_is_told_it(prompt, read, told):
    rewards = load(lambda completions: list(map(read, completions)), max_failures=0.5)
    rewards.score([Answer(prompt, "a")] * 2)
    with pytest.raises(UserError, match=told or "raised") as error:
        rewards.require_healthy()
    assert ("It was given" in str(error.value)) == bool(told)
