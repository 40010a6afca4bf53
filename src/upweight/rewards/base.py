"""What every kind of reward is turned into."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from upweight.data.records import Answer

Bounds = tuple[float, float]
UNIT: Bounds = (0.0, 1.0)


@dataclass(frozen=True, slots=True)
class Failure:
    """In place of a score: why there is none."""

    reason: str


@dataclass(frozen=True, slots=True)
class Reward:
    score: Callable[[Sequence[Answer]], Sequence[Any]]
    """Per answer, a finite number or its tokens' rewards. All else is a failure, as is raising."""
    bounds: Bounds | None = None
    fingerprint: str = ""
    """Changes with whatever the scores depend on besides the settings: weights, code, a corpus."""
    central: bool = False
    """Only a run's first process calls it, so that its limits hold for the whole run."""
    usage: Callable[[], Mapping[str, float]] = dict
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


def token_rewards(value: Any, answer: Answer) -> list[float] | None:
    """From {"tokens": [...]}, if that holds a finite number for each sampled token."""
    if not isinstance(value, Mapping) or not answer.token_ids:
        return None
    rewards = [finite(reward) for reward in value.get("tokens", ())]
    numbers = [reward for reward in rewards if reward is not None]
    return numbers if len(numbers) == len(rewards) == len(answer.token_ids) else None


def checked(value: Any, answer: Answer) -> float | dict[str, list[float]] | None:
    """A reward's result as JSON, or None if it is a failure."""
    tokens = token_rewards(value, answer)
    return {"tokens": tokens} if tokens else finite(value)
