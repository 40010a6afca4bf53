"""Episodes as ordinary rows of `messages`, and the tasks that they start from."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from upweight.data.cells import ScoreReader, structure_or_text
from upweight.data.columns import ABOUT_ANSWERS, named
from upweight.data.messages import trainable
from upweight.data.reading.answer_rows import answer_row
from upweight.data.reading.conversations import own_score
from upweight.data.records import Answer, Episode, Example, as_messages, episode_counts
from upweight.data.rows import CellError, jsonable
from upweight.data.splits import COPY_MARK, prompt_id
from upweight.runtime.cache import digest
from upweight.runtime.terminal import counted

COLUMN = "episode"
FORMAT_VERSION = 1
_ABOUT_ONE = [name for name in ABOUT_ANSWERS if name != "label"]
"""Columns about one episode. A label is more often what the environment checks it against."""
_FEWEST_TASKS = 3
"""One for each split. With fewer, the environment is taken to draw its tasks at random."""
_BOOKKEEPING = (
    *("id", "_id", "uid", "uuid", "idx", "index", "row", "row_id", "row_number", "example_id"),
    *("sample_id", "unnamed:_0", "column_1", "timestamp", "created_at"),
)

log = logging.getLogger(__name__)


def episode_row(
    answer: Answer, reward: float | None, stale: Collection[str] = ()
) -> dict[str, Any]:
    """An episode as a row. The prompt's own answers get weight 0, which marks where it ends."""
    episode = answer.episode
    assert episode
    prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in episode["prompt"]]
    turns: list[Any] = list(episode["turns"])
    for place, earned in zip(trainable(turns), episode["turn_rewards"], strict=False):
        turns[place] = {**turns[place], "reward": earned}
    facts = {k: v for k, v in episode.items() if k not in ("prompt", "turns", "turn_rewards")}
    own = {**episode_counts(episode), **facts, "truncated": answer.truncated}
    columns = answer_row(answer, stale={*stale} - {"label"})
    for name in named(columns, ["prompt", "completion", *_ABOUT_ONE]):
        del columns[name]
    row = {"messages": [*prompt, *turns], "reward": reward}
    return jsonable(row | columns | {COLUMN: {"format_version": FORMAT_VERSION, **own}})


def turns_in(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """What follows the prompt in a row that `episode_row` wrote."""
    start = next(filter(None, trainable(row["messages"])), len(row["messages"]))
    return row["messages"][start:]


def as_episode(example: Example, score: ScoreReader, is_expected: bool) -> Example:
    """With every turn from the first answer on as its completion, if the row is an episode.

    Where episodes are expected, so is a conversation with a score, or a finished one with calls.
    """
    facts = _facts(example.columns)
    if len(example.completions) != 1 or (facts is None and not is_expected):
        return example
    [one] = example.completions
    messages = [*as_messages(example.prompt), *one.messages]
    places = [place for place in trainable(messages) if place]
    earned = [score(own_score(messages[place])) for place in places]
    turn_rewards = [value or 0.0 for value in earned] if set(earned) - {None} else []
    reward = sum(turn_rewards) if one.reward is None and turn_rewards else one.reward
    is_transcript = messages[-1]["role"] == "assistant" and any("tool_calls" in m for m in messages)
    if not places or (facts is None and reward is None and not is_transcript):
        return example
    facts = facts or {}
    episode = Episode(
        prompt=messages[: places[0]],
        turns=messages[places[0] :],
        observation=str(facts.get("observation", "")),
        reward=score(facts["reward"]) if "reward" in facts else reward,
        turn_rewards=turn_rewards,
        failures=[],
        error="",
    )
    rejected = one.rejected and not facts  # In our rows, `label` belongs to the task.
    whole = replace(one, reward=reward, rejected=rejected, turns=episode["turns"], episode=episode)
    return replace(example, prompt=episode["prompt"], completions=[whole])


def task_of(example: Example) -> Example:
    """The example to start an episode from. A logged episode loses its turns and observation."""
    logged = next((one.episode for one in example.completions if one.episode), None)
    if not logged:
        return example
    *earlier, last = as_messages(example.prompt)
    last = {**last, "content": last["content"].removesuffix(logged["observation"])}
    return replace(example, prompt=[*earlier, last], completions=(), columns=task_columns(example))


def bare_task(example: Example) -> Example:
    """The task in a form whose key equals that of its logged episodes."""
    task = task_of(example)
    columns = {k: v for k, v in task.columns.items() if k not in ("tools", "gold")}
    said: list[Any] = [
        {"role": t["role"], "content": t["content"]} for t in as_messages(task.prompt)
    ]
    return Example(said, images=task.images, context=digest(jsonable(columns)))


def task_columns(example: Example) -> dict[str, Any]:
    """The columns that describe the task, and not one episode of it."""
    is_logged = any(one.episode for one in example.completions)
    own = named(example.columns, [COLUMN, "round", "rollout", *_ABOUT_ONE]) if is_logged else ()
    return {name: value for name, value in example.columns.items() if name not in own}


def _facts(columns: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The `episode` column's fields, or None if it holds something else, such as a title."""
    value = structure_or_text(columns.get(COLUMN))
    if not isinstance(value, dict) or "format_version" not in value:
        return {} if value is True else None
    if str(value["format_version"]).removesuffix(".0") != str(FORMAT_VERSION):
        raise CellError(f"its {COLUMN!r} is of another format. Upgrade upweight.")
    return {key: item for key, item in value.items() if item is not None}


def with_copies_joined(examples: Sequence[Example]) -> list[Example]:
    """Each row stays an example, but those of one task get the `prompt_id` of the first."""
    for ignored in (_BOOKKEEPING, ()):  # A row's number may be all that chooses its task.
        tasks = [_task(example, ignored) for example in examples]
        if (distinct := len(set(tasks))) >= _FEWEST_TASKS:
            break
    else:
        return list(examples)
    if distinct < len(examples):
        log.info(
            f"The {counted(len(examples), 'row')} hold "
            f"{counted(distinct, 'task', 'different tasks')}, and each task stays in one split. "
            "If reset draws a task at random, give each row a `seed` of its own."
        )
    firsts: dict[tuple[bytes, str], Example] = {}
    return [
        one
        if (first := firsts.setdefault(task, one)) is one
        else replace(one, context=f"{first.context}{COPY_MARK}{one.context}")
        for task, one in zip(tasks, examples, strict=True)
    ]


def _task(example: Example, ignored: Sequence[str]) -> tuple[bytes, str]:
    columns = task_columns(example)
    kept = sorted(columns.keys() - named(columns, ignored))
    asked = Example(task_of(example).prompt, images=example.images)
    return prompt_id(asked), ascii([(name, columns[name]) for name in kept])
