"""The limit on one text. A tokenizer takes over a hundred bytes of memory for each character."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from upweight.data.records import Example, Message

MAX_TEXT_CHARS = 1_000_000

Keep = Literal["start", "end"]
Item = TypeVar("Item")


def bounded(text: str, keep: Keep, spare: int = 0) -> str:
    limit = MAX_TEXT_CHARS + spare
    return text[:limit] if keep == "start" else text[-limit:]


def in_batches(items: Iterable[Item], characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Batches of about `MAX_TEXT_CHARS` characters."""
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += characters(item)
        if size >= MAX_TEXT_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def has_long_text(example: Example) -> bool:
    prompt = example.prompt
    if len(prompt) > MAX_TEXT_CHARS if isinstance(prompt, str) else _has_long_turn(prompt):
        return True
    return any(
        len(one.text) > MAX_TEXT_CHARS or _has_long_turn(one.turns) for one in example.completions
    )


def with_bounded_texts(example: Example) -> Example:
    """Cut long texts as the token limits do: a prompt keeps its end, and an answer its start."""
    prompt, answers = example.prompt, []
    for one in example.completions:
        episode: Any = one.episode and {
            **one.episode,
            "prompt": _bounded_turns(one.episode["prompt"]),
            "turns": _bounded_turns(one.episode["turns"]),
        }
        text, turns = bounded(one.text, "start"), _bounded_turns(one.turns)
        answers.append(replace(one, text=text, turns=turns, episode=episode))
    prompt = bounded(prompt, "end") if isinstance(prompt, str) else _bounded_turns(prompt)
    return replace(example, prompt=prompt, completions=answers)


def _has_long_turn(turns: Sequence[Message]) -> bool:
    return any(len(turn["content"]) > MAX_TEXT_CHARS for turn in turns)


def _bounded_turns(turns: Sequence[Message]) -> list[Message]:
    return [
        {
            **one,
            "content": bounded(one["content"], "start" if one["role"] == "assistant" else "end"),
        }
        for one in turns
    ]
