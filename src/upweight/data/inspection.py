"""The statistics that describe a data set, as `upweight inspect --json` writes them."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1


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
