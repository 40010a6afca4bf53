"""One evaluated answer, and how several of them are grouped by prompt."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, TypeGuard

from upweight.data.records import Example, Picture, Prompt
from upweight.data.splits import prompt_id
from upweight.rewards.base import Bounds


def is_number(value: Any) -> TypeGuard[float]:
    """Whether a value was measured: None, NaN, infinities and text were not."""
    return isinstance(value, int | float) and math.isfinite(value)


@dataclass(frozen=True, slots=True)
class ScoredSentence:
    """A sentence's place in an evaluated answer, and its scores."""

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
    episode: Mapping[str, Any] | None = None
    """The whole episode as a row of data, of which `completion` is the last turn."""
    seen: bool = False
    """Whether the model was trained on the prompt."""
    failed: bool = False
    """Whether the answer made a reward fail, in which case `reward` is the worst score."""

    @property
    def key(self) -> str:
        """Equal for the outputs of one prompt with the same images and context."""
        return Example(self.prompt, images=self.images, context=self.context).key

    @property
    def prompt_id(self) -> bytes:
        return prompt_id(Example(self.prompt, images=self.images, context=self.context))

    @property
    def words(self) -> int:
        return len(self.completion.split())

    @property
    def is_unscored(self) -> bool:
        """Whether the reward failed on it, whatever the cause."""
        return self.failed or not is_number(self.reward)

    def score(self, component: str | None = None) -> float | None:
        """The reward, or one component of it."""
        return self.reward if component is None else self.components.get(component)


Statistic = Callable[[Output], float | None]
Rows = Sequence[Mapping[str, Any]]
"""The rows of metrics.jsonl."""


def by_prompt(outputs: Iterable[Output]) -> dict[str, list[Output]]:
    """Prompts that differ only in spacing, case and the like share the smallest of their keys."""
    grouped = defaultdict(list)
    for output in outputs:
        grouped[output.prompt_id].append(output)
    return {min(output.key for output in own): own for own in grouped.values()}


def on_shared_prompts(
    before: Sequence[Output], after: Sequence[Output]
) -> tuple[list[Output], list[Output]]:
    shared = {output.key for output in before} & {output.key for output in after}
    return [o for o in before if o.key in shared], [o for o in after if o.key in shared]


def scored_alike(before: Sequence[Output], after: Sequence[Output]) -> list[Output]:
    """`after`, in which each answer that did not change has its score from `before`."""

    def said(output: Output) -> tuple[str, str, bool | None, str]:
        messages = output.episode["messages"] if output.episode else ()
        turns = repr([(turn.get("content"), turn.get("tool_calls")) for turn in messages])
        return output.key, output.completion, output.stopped, turns

    earlier = defaultdict(list)
    for output in before:
        if is_number(output.reward):
            earlier[said(output)].append(output)
    later = []
    for output in after:
        if twins := earlier.get(said(output)):
            twin = twins.pop(0)
            output = replace(
                output, reward=twin.reward, components=twin.components, failed=twin.failed
            )
        later.append(output)
    return later


def failures_as(outputs: Iterable[Output], worst: float) -> list[Output]:
    return [replace(output, reward=worst) if output.failed else output for output in outputs]


def score_range(
    outputs: Iterable[Output], bounds: Bounds | None = None, component: str | None = None
) -> Bounds:
    """The reward's own bounds; else 0 to 1 if all scores lie there; else their range with 0."""
    scores = [0.0, *filter(is_number, (output.score(component) for output in outputs))]
    low, high = min(scores), max(scores)
    return bounds or ((0.0, 1.0) if low >= 0 and high <= 1 else (low, high))


def prompt_means(outputs: Iterable[Output], read: Statistic) -> dict[str, float]:
    """Each prompt's mean of a statistic. Unmeasured answers are left out, never counted as 0."""
    values = {key: [*filter(is_number, map(read, own))] for key, own in by_prompt(outputs).items()}
    return {key: fmean(own) for key, own in values.items() if own}


def prompt_scores(outputs: Iterable[Output], component: str | None = None) -> dict[str, float]:
    """Each prompt's mean reward, or its mean of one component."""
    return prompt_means(outputs, lambda output: output.score(component))


def component_names(outputs: Iterable[Output]) -> list[str]:
    return list(dict.fromkeys(name for output in outputs for name in output.components))


def series(rows: Rows, name: str) -> list[tuple[float, float]]:
    """One logged metric, as (step, value) points."""
    return [(row["step"], row[name]) for row in rows if is_number(row.get(name))]
