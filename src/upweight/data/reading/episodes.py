"""An episode as an ordinary row of `messages`, and such a row read as one answer."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from upweight.data.cells import ScoreReader, structure
from upweight.data.columns import ABOUT_ANSWERS, named
from upweight.data.messages import trainable
from upweight.data.reading.answer_rows import answer_row
from upweight.data.reading.conversations import own_score
from upweight.data.records import Answer, Episode, Example, Message, as_messages, episode_counts
from upweight.data.rows import CellError, jsonable
from upweight.runtime.cache import digest

COLUMN = "episode"
FORMAT_VERSION = 1
_ABOUT_ONE = [name for name in ABOUT_ANSWERS if name != "label"]
"""Columns about one episode. A label is more often what the environment checks it against."""


def episode_row(
    answer: Answer, reward: float | None, stale: Collection[str] = ()
) -> dict[str, Any]:
    """Answers within the prompt get a weight of 0, so the first other one begins the episode."""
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
    messages = [*as_messages(example.prompt), *(one.turns or [_answer(one.text)])]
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
    rejected = one.rejected and not facts  # In a row of ours, a label is the task's.
    whole = replace(one, reward=reward, rejected=rejected, turns=episode["turns"], episode=episode)
    return replace(example, prompt=episode["prompt"], completions=[whole])


def task_of(example: Example) -> Example:
    """What an episode of this example starts from: for a logged one, what that started from."""
    logged = next((one.episode for one in example.completions if one.episode), None)
    if not logged:
        return example
    *earlier, last = as_messages(example.prompt)
    last = {**last, "content": last["content"].removesuffix(logged["observation"])}
    return replace(example, prompt=[*earlier, last], completions=(), columns=task_columns(example))


def bare_task(example: Example) -> Example:
    """With a key that a task shares with its logged episodes."""
    task = task_of(example)
    columns = {k: v for k, v in task.columns.items() if k not in ("tools", "gold")}
    said: list[Any] = [
        {"role": t["role"], "content": t["content"]} for t in as_messages(task.prompt)
    ]
    return Example(said, images=task.images, context=digest(jsonable(columns)))


def task_columns(example: Example) -> dict[str, Any]:
    """Those that episodes of one task share."""
    is_logged = any(one.episode for one in example.completions)
    own = named(example.columns, [COLUMN, "round", "rollout", *_ABOUT_ONE]) if is_logged else ()
    return {name: value for name, value in example.columns.items() if name not in own}


def _facts(columns: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """None unless the column marks an episode. In other data it may be a number or a title."""
    value = columns.get(COLUMN)
    with suppress(CellError):
        value = structure(value)
    if not isinstance(value, dict) or "format_version" not in value:
        return {} if value is True else None
    if str(value["format_version"]).removesuffix(".0") != str(FORMAT_VERSION):
        raise CellError(f"its {COLUMN!r} is of another format. Upgrade upweight.")
    return {key: item for key, item in value.items() if item is not None}


def _answer(text: str) -> Message:
    return Message(role="assistant", content=text)
