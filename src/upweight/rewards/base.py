"""The records of rewards: a loaded reward, and the scores and failures that it gives."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from upweight.data.records import Answer, Sentence
from upweight.data.sentences import split_sentences
from upweight.runtime.terminal import counted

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
    """Whether it takes the live environments, and so must score an episode before their reset."""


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


@dataclass(frozen=True, slots=True)
class SentenceScore:
    """What the rewards gave one sentence of an answer."""

    start: int
    end: int
    """Equal to `start` for an answer that has no sentence."""
    components: dict[str, float]
    """The score of each reward that scores sentences, unweighted."""
    credit: float
    """Score minus neutral, as a weighted sum of the trained ones."""
    reward: float | None
    """The answer's total if all its sentences scored like this one. None if none is trained."""


@dataclass(frozen=True, slots=True)
class Score:
    """What the rewards gave one answer."""

    total: float | None
    """The weighted sum of the trained rewards that apply. None if one failed, or none applies."""
    components: dict[str, float | None]
    """Every reward's own score, unweighted. For one that scores sentences, their mean."""
    by_token: Sequence[float] = ()
    """The part of the total that trained rewards gave to single tokens, if any did."""
    sentences: Sequence[SentenceScore] = ()
    sentence_part: float = 0.0
    """The part of the total from sentence rewards. Online, each sentence's credit replaces it."""
    failures: dict[str, Cause] = field(default_factory=dict)
    """Why each reward that failed did so."""
    cause: Cause | None = None
    """Why the trained rewards gave no total. It stays set once the worst score stands in."""

    @property
    def had_outage(self) -> bool:
        """Whether scoring it again may give what is missing."""
        return "outage" in self.failures.values()

    @property
    def sentence_rewards(self) -> list[Sentence]:
        """The sentences as scored data stores them. The mean of their rewards is the total."""
        return [
            Sentence(one.start, one.end, one.reward)
            for one in self.sentences
            if one.reward is not None and one.start < one.end
        ]


def by_prompt(answers: Sequence[Answer]) -> list[list[int]]:
    """The indices of each prompt's answers, which a reward may compare with each other."""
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
        return Failure("returned None", "outage")  # None does not blame the answer.
    if (tokens := _numbers(value, "tokens")) and len(tokens) == len(answer.token_ids or ()):
        return {"tokens": tokens}
    if (scores := _numbers(value, "sentences")) is not None:
        if len(scores) != (count := len(split_sentences(answer.text))):
            returned = counted(len(scores), "sentence score")
            return Failure(f"returned {returned} for {counted(count, 'sentence')}")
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
