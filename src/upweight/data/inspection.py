"""The statistics that describe a data set, as `inspect --json` writes them, and advice on them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1
NOTABLE_CORRELATION = 0.3
NOTABLE_SHARE = 0.1


class _Section(BaseModel):
    """A part of the report."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Spread(_Section):
    """Summary statistics of some numbers."""

    min: float
    median: float
    mean: float
    p95: float
    max: float
    std: float


class Truncation(_Section):
    """What a token limit cuts."""

    limit: int
    texts_cut: int
    share_of_texts: float
    share_of_tokens: float


class Lengths(_Section):
    """The lengths of the prompts, or of the answers."""

    spread: Spread
    truncation: Truncation | None


class Counts(_Section):
    """How much data there is."""

    rows: int
    prompts: int
    answers: int
    scored: int
    rejected: int
    empty_answers: int
    rankings: int
    prompts_with_several_answers: int
    duplicate_answers: int
    """Answers that repeat an earlier one to the same prompt."""
    conflicting_duplicates: int
    """Those of them whose reward differs from the first copy's."""


class Images(_Section):
    """How many images the prompts have."""

    prompts: int
    """How many prompts have any."""
    distinct: int
    most_in_a_prompt: int
    without_a_file: int
    """Distinct images that have only an image_id."""


class Bin(_Section):
    """One bar of a histogram."""

    low: float
    high: float
    count: int


class RewardSummary(_Section):
    """How the rewards are distributed."""

    spread: Spread
    histogram: list[Bin]
    mapping: str
    length_correlation: float | None
    """Pearson's, with the answer's length. None where either is constant."""
    prompts_with_contrast: int
    """Prompts whose answers do not all have the same reward."""
    component_means: dict[str, float]


class Preferences(_Section):
    """Shares of the neighbouring answers within each ranking. A tie counts as half."""

    pairs: int
    longer_wins: float
    reward_agrees: float | None


class Advantages(_Section):
    """How much the answers beat their baseline."""

    count: int
    positive_share: float
    effective_sample_size: float
    """(ΣA)² / ΣA² over the positive advantages: how many equally weighted answers they match."""


class FirstAnswer(_Section):
    """One answer of the first example."""

    text: str
    reward: float | None
    rejected: bool


class FirstExample(_Section):
    """The first example, to show how the data was read."""

    prompt: str | list[dict[str, str]]
    answers: list[FirstAnswer]
    other_columns: list[str]


class Stretch(_Section):
    """Neighbouring tokens of a sequence, as text."""

    text: str
    trained: bool


class TokenLengths(NamedTuple):
    """Lengths before truncation, in the data's order, and the first few sequences."""

    prompts: Sequence[int]
    completions: Sequence[int]
    max_prompt_tokens: int
    max_completion_tokens: int
    sequences: Sequence[list[Stretch]] = ()


class Inspection(_Section):
    """Everything that `upweight inspect` reports. `model_dump()` gives it as JSON values."""

    format_version: int = FORMAT_VERSION
    layout: str
    columns: dict[str, str]
    dropped: dict[str, int]
    first_example: FirstExample
    counts: Counts
    images: Images | None
    length_unit: str
    prompt_lengths: Lengths
    answer_lengths: Lengths | None
    rewards: RewardSummary | None
    preferences: Preferences | None
    advantages: Advantages | None
    sequences: list[list[Stretch]] = []
    """The first few, exactly as they are trained. They need a tokenizer."""
    notes: list[str] = []


def advise(found: Inspection) -> list[str]:
    return [*_on_rewards(found), *_on_advantages(found), *_on_repeats(found), *_on_lengths(found)]


def _on_rewards(found: Inspection) -> Iterator[str]:
    counts, rewards = found.counts, found.rewards
    if not counts.answers:
        yield "There are only prompts. Use them with `generate`, or with `train` and a --reward."
    elif rewards is None:
        yield (
            "No answer has a reward, so training would imitate them all. "
            "Add rewards with `upweight score`, or name their column with --reward-column."
        )
    else:
        if counts.scored < counts.answers:
            yield f"No reward is given for {counts.answers - counts.scored:,} of the answers."
        if rewards.spread.min == rewards.spread.max:
            yield "Every reward is the same, so they cannot tell good answers from bad ones."
        if abs(correlation := rewards.length_correlation or 0) >= NOTABLE_CORRELATION:
            yield (
                f"{'Longer' if correlation > 0 else 'Shorter'} answers have higher rewards "
                f"(r = {correlation:.2f}). A model may learn length in place of quality."
            )
    agreement = found.preferences.reward_agrees if found.preferences else None
    if agreement is not None and agreement < 1 - NOTABLE_SHARE:
        yield f"The rewards agree with the stored order in only {agreement:.0%} of the pairs."


def _on_advantages(found: Inspection) -> Iterator[str]:
    advantages = found.advantages
    if advantages is None:
        if found.rewards:
            yield "Give --model to see how many answers are better than is usual for their prompt."
    elif not advantages.positive_share:
        yield "No answer is better than is usual for its prompt, so there is nothing to learn."
    elif advantages.effective_sample_size < NOTABLE_SHARE * advantages.count:
        yield "A few answers stand far above the rest. Keep runs short, or they are memorised."


def _on_repeats(found: Inspection) -> Iterator[str]:
    counts = found.counts
    if counts.duplicate_answers > NOTABLE_SHARE * counts.answers:
        share = counts.duplicate_answers / counts.answers
        yield f"{share:.0%} of the answers are duplicates. Each copy is trained on."


def _on_lengths(found: Inspection) -> Iterator[str]:
    if found.prompt_lengths.truncation is None:
        yield "Lengths are in words. To see what truncation will cut, give --model or --tokenizer."
    for lengths, loss, kind in (
        (found.prompt_lengths, "prompts lose their beginning or their oldest turns", "prompt"),
        (found.answer_lengths, "answers lose their end", "completion"),
    ):
        if lengths and lengths.truncation and lengths.truncation.share_of_texts > NOTABLE_SHARE:
            yield (
                f"{lengths.truncation.share_of_texts:.0%} of the {loss}. "
                f"--max-{kind}-tokens {lengths.spread.p95:.0f} would keep about 95% whole."
            )
