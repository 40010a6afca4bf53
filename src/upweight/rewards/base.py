"""What every kind of reward is turned into."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from upweight.data.records import Answer
from upweight.data.sentences import split_sentences

Bounds = tuple[float, float]
UNIT: Bounds = (0.0, 1.0)


@dataclass(frozen=True, slots=True)
class Failure:
    """In place of a score: why there is none."""

    reason: str


@dataclass(frozen=True, slots=True)
class Reward:
    score: Callable[[Sequence[Answer]], Sequence[Any]]
    """Per answer, a finite number, {"tokens": [...]} or {"sentences": [...]}. All else fails."""
    bounds: Bounds | None = None
    fingerprint: str = ""
    """Changes with whatever the scores depend on besides the settings: weights, code, a corpus."""
    central: bool = False
    """Only a run's first process calls it, so that its limits hold for the whole run."""
    usage: Callable[[], Mapping[str, int]] = dict
    """What it has spent so far, such as calls and tokens."""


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


def finite(value: Any) -> float | None:
    """The value as a float, if it is a finite number of any numeric type."""
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def listed(value: Any, key: str) -> list[float] | None:
    """From {key: [...]}, if that holds only finite numbers."""
    items = value.get(key) if isinstance(value, Mapping) else None
    if items is None or isinstance(items, bytes | Mapping):
        return None
    try:
        rewards = [finite(item) for item in items]
    except TypeError:
        return None
    numbers = [reward for reward in rewards if reward is not None]
    return numbers if len(numbers) == len(rewards) else None


def token_rewards(value: Any, answer: Answer) -> list[float] | None:
    """From {"tokens": [...]}, if that holds a finite number for each sampled token."""
    rewards = listed(value, "tokens")
    return rewards if rewards and len(rewards) == len(answer.token_ids or ()) else None


def checked(value: Any, answer: Answer) -> float | dict[str, list[float]] | None:
    """A reward's result as JSON, or None if it is a failure."""
    if tokens := token_rewards(value, answer):
        return {"tokens": tokens}
    scores = listed(value, "sentences")
    if scores is not None and len(scores) == len(split_sentences(answer.text)):
        return {"sentences": scores}
    return finite(value)
