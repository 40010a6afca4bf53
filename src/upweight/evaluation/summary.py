"""What summary.json holds."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from upweight.evaluation.intervals import Interval
from upweight.evaluation.records import is_number

FORMAT_VERSION = 1
LIBRARIES = ("upweight", "torch", "transformers", "peft", "accelerate", "bitsandbytes")
BINS = 30
TRUNCATION_TOPIC = "Answers are being cut"
NO_REWARD = "No reward scored the model's own answers. Pass --reward to measure a gain."
_LEADING = ("reward", "bleu", "rouge", "meteor", "num_fail")

Outcome = Literal["gain", "loss", "no_measurable_gain", "not_measured"]


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):  # an extra that is not installed
            versions[name] = version(name)
    return versions


class AdvantageStats(BaseModel):
    """How the logged answers' rewards compare with the baseline."""

    count: int
    kept_share: float
    """The share above zero: the answers whose probability training raises."""
    effective_size: float
    """(ΣA)² / ΣA² over the kept answers: how many equally weighted ones they are worth."""
    mean: float
    median: float
    std: float
    min: float
    max: float
    deciles: list[float]
    edges: list[float]
    counts: list[int]
    """Bin i holds edges[i] < A <= edges[i + 1]. No bin mixes kept and dropped answers."""

    @classmethod
    def of(cls, advantages: Sequence[float]) -> Self:
        """Describe one or more advantages, taken before they are clamped at zero."""
        values = np.asarray(advantages, dtype=np.float64)
        kept = values[values > 0]
        width = (max(values.max(), 0) - min(values.min(), 0)) / BINS or 1.0
        bins = np.ceil(values / width).astype(int)
        return cls(
            count=len(values),
            kept_share=len(kept) / len(values),
            effective_size=kept.sum() ** 2 / (kept**2).sum() if len(kept) else 0.0,
            mean=values.mean(),
            median=np.median(values),
            std=values.std(),
            min=values.min(),
            max=values.max(),
            deciles=np.quantile(values, np.arange(1, 10) / 10).tolist(),
            edges=(np.arange(bins.min() - 1, bins.max() + 1) * width).tolist(),
            counts=np.bincount(bins - bins.min()).tolist(),
        )


class Category(BaseModel):
    """The metrics of the prompts that have one value in a --breakdown column."""

    column: str
    value: str
    prompts: int
    before: dict[str, float]
    after: dict[str, float]
    interval: Interval | None
    """Of the trained model's reward."""
    gain: Interval | None


class PredictedRating(BaseModel):
    """The mean rating that the logged answers got, and that the model's are expected to get."""

    logged: float
    after: float
    low: float
    high: float
    """With `low`, the 95% interval of `after`."""
    change: Interval | None = None
    """From the earlier model's predicted rating, if it has one."""


class Replay(BaseModel):
    """The logged answers to held-out prompts that the model wrote again, word for word."""

    prompts: int
    rating: float
    low: float
    high: float
    """With `low`, the 95% interval of their mean `rating`."""
    by_length: float
    """The mean rating of logged answers of their lengths."""


class Summary(BaseModel):
    """The contents of summary.json: the verdict, the metrics and how they were measured."""

    model_config = ConfigDict(extra="forbid", validate_default=True)

    format_version: int = FORMAT_VERSION
    verdict: str = ""
    outcome: Outcome = "not_measured"
    gain: Interval | None = None
    gain_reason: str | None = None
    """Why there is no gain to report."""
    prompts: int = 0
    """The held-out prompts behind `gain`, or without one, those answered."""
    seen_prompts: int = 0
    """How many of them were in the training data."""
    unseen_gain: Interval | None = None
    """If some were, the gain on the others."""
    agreement: Interval | None = None
    """How often training favoured the better rated of two held-out answers. Chance is 0.5."""
    predicted_rating: PredictedRating | None = None
    predicted_rating_reason: str | None = None
    """Why the data's ratings give none."""
    replay: Replay | None = None
    """Only where the answers' words cannot predict their ratings."""
    warnings: list[str] = []
    notes: list[str] = []

    before: dict[str, float | None] = {}
    after: dict[str, float | None] = {}
    gold: dict[str, float | None] = {}
    component_gains: dict[str, Interval] = {}
    intervals: dict[str, Interval] = {}
    """For metrics of `after`, by name."""
    breakdown: list[Category] = []
    report_only: list[str] = []
    is_win_rate: bool = False
    """Whether the reward is a judge's choice between an answer and the starting model's."""
    scored_by: str | None = None
    """The rewards and their weights. Runs that differ here are never paired."""
    decoding: str | None = None
    """How the answers were generated."""
    spent: dict[str, dict[str, int]] = {}
    """Each judge's calls, tokens, failed calls and reused replies."""

    method: str | None = None
    model: str | None = None
    steps: int | None = None
    best_step: int | None = None
    set_aside_reason: str | None = None
    """What was wrong with the trained model's answers, if the starting model was kept for that."""
    select: str | None = None
    seconds: float | None = None
    reward_calls: int | None = None
    """Answers that were given to the rewards, for validation and the verdict too."""
    advantages: AdvantageStats | None = None
    versions: dict[str, str] = Field(default_factory=library_versions)

    @property
    def in_doubt(self) -> bool:
        """Whether a warning puts a gain in doubt. Cut-off answers alone do not."""
        return any(not warning.startswith(TRUNCATION_TOPIC) for warning in self.warnings)

    @property
    def leading_metric(self) -> str:
        """The metric to show for each category: the reward, a text metric, or else the length."""
        measured = [name for name, value in self.after.items() if value is not None]
        return next((n for n in measured if n.startswith(_LEADING)), "length")

    @property
    def sides(self) -> dict[str, dict[str, float]]:
        """What was measured of each of before, after and gold, without those that have nothing."""
        sides = {"before": self.before, "after": self.after, "gold": self.gold}
        found = {
            side: {n: v for n, v in own.items() if v is not None} for side, own in sides.items()
        }
        return {side: own for side, own in found.items() if own}

    @field_validator("before", "after")
    @classmethod
    def _always_has_reward(cls, metrics: dict[str, float | None]) -> dict[str, float | None]:
        finite = {name: value if is_number(value) else None for name, value in metrics.items()}
        return {"reward": None, **finite}
