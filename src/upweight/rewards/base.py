"""What every kind of reward is turned into."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from upweight.data.records import Answer
from upweight.data.sentences import split_sentences

Bounds = tuple[float, float]
UNIT: Bounds = (0.0, 1.0)

Cause = Literal["answer", "outage", "prompt"]
"""What a failure is due to. `answer`: it counts as the worst score. `outage`: it is left out, and
may be scored later. `prompt`: it is left out, since no answer to this prompt could be scored."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Stands in for a score that could not be computed, and says why."""

    reason: str
    cause: Cause = "answer"


@dataclass(frozen=True, slots=True)
class Reward:
    """A loaded reward of any kind: a function from answers to scores, and facts about it."""

    score: Callable[[Sequence[Answer]], Sequence[Any]]
    """Per answer, a finite number, {"tokens": [...]} or {"sentences": [...]}. All else fails."""
    bounds: Bounds | None = None
    fingerprint: str = ""
    """Changes with whatever the scores depend on besides the settings: weights, code, a corpus."""
    central: bool = False
    """Only a run's first process calls it, so that its limits hold for the whole run."""
    usage: Callable[[], Mapping[str, int]] = dict
    """What it has spent so far, such as calls and tokens."""
    may_compare: bool = False
    """Whether a score may depend on the prompt's other answers in the same call."""
    reads_environments: bool = False
    """If so, it can score an episode only as that ends."""


@dataclass(frozen=True, slots=True)
class ModelReward:
    """Which model a reward runs, and how it reads an answer."""

    model: str
    template: str | None = None
    """None reads the prompt and the answer, through the model's chat template if it has one."""
    pair_template: str | None = None
    labels: tuple[str | int, ...] = ()
    """Without a chosen `label`, the first of these that the model has is scored."""
    label: str | int | None = None
    usual_tokens: int | None = None
    """The published limit, where it is below the model's own."""


def by_prompt(answers: Sequence[Answer]) -> list[list[int]]:
    """The places of each prompt's answers, which a reward may compare with each other."""
    groups: dict[str, list[int]] = {}
    for place, answer in enumerate(answers):
        prompt = answer.episode["prompt"] if answer.episode else answer.prompt
        images = [image.digest for image in answer.images]
        groups.setdefault(repr((prompt, images, answer.context)), []).append(place)
    return list(groups.values())


def finite(value: Any) -> float | None:
    """The value as a float, if it is a finite number of any numeric type."""
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def checked(value: Any, answer: Answer) -> float | dict[str, list[float]] | Failure:
    """A reward's result as plain JSON, if it is a valid score for this answer."""
    if isinstance(value, Failure):
        return value
    if value is None:
        return Failure("returned None", "outage")  # It says only that there is no score.
    if (tokens := _numbers(value, "tokens")) and len(tokens) == len(answer.token_ids or ()):
        return {"tokens": tokens}
    if (scores := _numbers(value, "sentences")) is not None:
        if len(scores) != (count := len(split_sentences(answer.text))):
            return Failure(f"returned {len(scores)} sentence scores for {count} sentences")
        return {"sentences": scores}
    number = finite(value)
    return Failure(f"returned {value!r:.80}") if number is None else number


def _numbers(value: Any, key: str) -> list[float] | None:
    """From {key: [...]}, if that holds only finite numbers."""
    items: Any = value.get(key) if isinstance(value, Mapping) else None
    try:
        numbers: list[Any] = [finite(item) for item in items]
    except TypeError:
        return None
    return None if None in numbers or isinstance(items, bytes | Mapping) else numbers
