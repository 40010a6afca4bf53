"""One evaluated answer, and how several of them are grouped by prompt."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, TypeGuard

from upweight.data.records import Example, Picture, Prompt


def is_number(value: Any) -> TypeGuard[float]:
    """Whether a value was measured: None, NaN, infinities and text were not."""
    return isinstance(value, int | float) and math.isfinite(value)


@dataclass(frozen=True, slots=True)
class ScoredSentence:
    start: int
    end: int
    scores: dict[str, float]
    """By reward."""
    above_neutral: float
    """Their weighted distance from neutral."""


@dataclass(frozen=True, slots=True)
class Output:
    """A generated or gold answer with what was measured on it. None means not measured."""

    prompt: Prompt
    completion: str
    reward: float | None = None
    components: dict[str, float | None] = field(default_factory=dict)
    tokens: int | None = None
    stopped: bool | None = None
    """Whether the answer ended by itself, before the token limit."""
    kl: float | None = None
    """From the reference, in nats for the whole answer."""
    gold: Sequence[str] = ()
    knowledge: str | None = None
    categories: dict[str, list[str]] = field(default_factory=dict)
    """Its values in each --breakdown column."""
    sentences: Sequence[ScoredSentence] = ()
    images: Sequence[Picture] = ()
    context: str = ""

    @property
    def key(self) -> str:
        """Equal for the outputs of one prompt with the same images and context."""
        return Example(self.prompt, images=self.images, context=self.context).key

    @property
    def words(self) -> int:
        return len(self.completion.split())

    def score(self, component: str | None = None) -> float | None:
        """The reward, or one component of it."""
        return self.reward if component is None else self.components.get(component)


Reading = Callable[[Output], float | None]


def prompt_means(outputs: Iterable[Output], read: Reading) -> dict[str, float]:
    """Each prompt's mean reading. Unmeasured answers are left out, never counted as 0."""
    readings = defaultdict(list)
    for output in outputs:
        if is_number(value := read(output)):
            readings[output.key].append(value)
    return {key: fmean(values) for key, values in readings.items()}


def prompt_scores(outputs: Iterable[Output], component: str | None = None) -> dict[str, float]:
    """Each prompt's mean reward, or its mean of one component."""
    return prompt_means(outputs, lambda output: output.score(component))


def component_names(outputs: Iterable[Output]) -> list[str]:
    return list(dict.fromkeys(name for output in outputs for name in output.components))
