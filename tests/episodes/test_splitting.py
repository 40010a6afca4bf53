"""Rows that give the same episode stay in one split."""

import pytest
import toy
from playing import Counter

from upweight.data.splits import prompt_id
from upweight.methods.config import TrainConfig
from upweight.planning.splits import overlap_warnings


def up() -> str:
    """Goes up."""
    return "#"


def divide(folder, rows, **settings):
    data = toy.write(folder / "rows.jsonl", rows)
    given = {"method": "grpo", "model": "m", "out": str(folder / "o"), "reward": "length"}
    return toy.splits(TrainConfig.of(given | {"data": data} | settings))


def listing(name):
    return [{"name": name, "parameters": {}}]


@pytest.mark.parametrize(
    ("tasks", "row"),
    [
        (20, lambda task, n: {"prompt": f"q{task}"}),
        (20, lambda task, n: {"prompt": f"q{task}", "note": f"row {n}"}),
        (6, lambda task, n: {"prompt": f"q{task}", "id": n}),
        (6, lambda task, n: {"prompt": f"q{task}" + "?" * (n % 4 == 0)}),
        (20, lambda task, n: {"prompt": "Guess.", "secret": task, "index": n}),
        (20, lambda task, n: {"secret": task}),
    ],
)
def test_no_held_out_task_is_trained_on(tmp_path, tasks, row):
    rows = [row(n % tasks, n) for n in range(5 * tasks)]
    found = divide(tmp_path, rows, environment=Counter)
    parts = [
        {one.columns.get("secret", one.prompt.rstrip("?")) for one in part}
        for part in found.by_name.values()
    ]
    assert all(parts) and sum(map(len, parts)) == tasks
    assert sum(map(len, found.by_name.values())) == len(rows)
    assert not overlap_warnings(found)


def test_copies_of_a_task_are_one_observation(tmp_path):
    rows = [{"prompt": "Guess.", "secret": n % 20} for n in range(100)]
    test = divide(tmp_path, rows, environment=Counter).test
    assert (len(test), len(set(map(prompt_id, test)))) == (10, 2)


def test_logged_tools_that_are_replaced_make_no_other_task(tmp_path):
    rows = [{"prompt": f"q{n % 12}", "tools": listing(f"f{n}")} for n in range(48)]
    parts = divide(tmp_path, rows, tools=up).by_name.values()
    assert sum(len({one.prompt for one in part}) for part in parts) == 12


def test_rows_that_are_all_equal_are_left_to_the_environments_draws(tmp_path):
    found = divide(tmp_path, [{"prompt": "Play."}] * 30, environment=Counter)
    assert [len(part) for part in found.by_name.values()] == [24, 3, 3]
    assert "3 of the 3 held-out rows equal training rows" in overlap_warnings(found)[0]
