"""Conversations whose turns have scores of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import xxhash

from upweight.data.cells import ScoreReader
from upweight.data.messages import INSTRUCTING, SCORE_FIELDS, trainable
from upweight.data.reading.conversations import own_score, text_and_turns
from upweight.data.records import Completion, Example, Message, as_messages

MAX_CONTEXT_TURNS = 200
"""Each scored turn is read with its own copy of what came before, which is quadratic."""


class Keyed(NamedTuple):
    """An example, with a running hash of its prompt's key before any cut."""

    example: Example
    hashed: xxhash.xxh3_128
    is_cut: bool = False


def by_scored_turn(example: Example, score: ScoreReader) -> Iterator[Keyed]:
    """An example for each of a conversation's turns that has a score of its own, if any has.

    The row's own score then counts for the last answer, unless that has one too.
    """
    for completion in example.completions:
        messages: list[Any] = [*as_messages(example.prompt), *completion.messages]
        if all(own_score(messages[place]) is None for place in trainable(messages)):
            return
        bare: list[Any] = [{k: v for k, v in m.items() if k not in SCORE_FIELDS} for m in messages]
        # Each turn is trained once, with its own score, whatever --turns says.
        context = [m | {"weight": 0} if m["role"] == "assistant" else m for m in bare]
        answers = trainable(messages)
        rewards = {place: score(own_score(messages[place])) for place in filter(None, answers)}
        if answers[-1] and rewards[answers[-1]] is None:
            rewards[answers[-1]] = completion.reward
        starts = {} if example.images else _starts(context)
        head = list(takewhile(lambda message: message["role"] in INSTRUCTING, context))
        shown = len(example.images) - sum(message.get("image_count", 0) for message in messages)
        so_far = xxhash.xxh3_128(b"[")
        for place, message in enumerate(context):
            if (reward := rewards.get(place)) is not None:
                text, turns = text_and_turns([bare[place]])
                own = Completion(text, reward, columns=completion.columns, turns=turns)
                question, start = starts.get(place, ([], 0))
                prompt = [*head, *question, *context[start:place]] if start else context[:place]
                one = Example(
                    prompt, [own], example.columns, example.images[:shown], example.context
                )
                hashed = so_far.copy()
                hashed.update(Example([], (), {}, one.images, one.context).key[1:].encode())
                yield Keyed(one, hashed, is_cut=len(prompt) < place)
            so_far.update((", " * bool(place) + Example([message]).key[1:-1]).encode())
            shown += message.get("image_count", 0)


def with_last_turn_score(example: Example, score: ScoreReader) -> Example:
    """The conversation as one answer, scored as `by_scored_turn` scores its last."""

    def scored(one: Completion) -> Completion:
        own = score(own_score(one.turns[trainable(one.turns)[-1]])) if one.turns else None
        return one if own is None else replace(one, reward=own)

    return replace(example, completions=list(map(scored, example.completions)))


def _starts(messages: Sequence[Message]) -> dict[int, tuple[list[Message], int]]:
    """For each late turn, the answer at which its context begins, and the question before that."""
    starts, start = {}, 0
    question: list[Message] = []
    for place in range(MAX_CONTEXT_TURNS + 1, len(messages)):
        while start < place and (
            start <= place - MAX_CONTEXT_TURNS or messages[start]["role"] != "assistant"
        ):
            question = [messages[start]] if messages[start]["role"] == "user" else question
            start += 1
        starts[place] = question, start
    return starts
