"""From a set of answers to flat, named metrics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from statistics import fmean, pstdev

from upweight.data.reading.episodes import COLUMN
from upweight.errors import UserError
from upweight.evaluation import overlap, words
from upweight.evaluation.intervals import Interval
from upweight.evaluation.records import (
    Output,
    component_names,
    is_number,
    prompt_means,
    prompt_scores,
)
from upweight.rewards import matching


@dataclass(frozen=True)
class Measured:
    """What a measure found, by the name of each metric. Empty if it had nothing to measure."""

    metrics: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Interval | None] = field(default_factory=dict)
    by_prompt: dict[str, dict[str, float]] = field(default_factory=dict)
    """The values behind each metric that is a mean over prompts, by a key of the prompt."""


def _unreadable_choices(outputs: Sequence[Output]) -> dict[str, float]:
    return {"num_fail": sum(not matching.chosen_letter(output.completion) for output in outputs)}


TEXT_METRICS = {
    "bleu": overlap.bleu,
    "rouge": overlap.rouge,
    "meteor": overlap.meteor,
    "sentence_bleu": overlap.sentence_bleu,
    "num_fail": _unreadable_choices,
}


def require_metrics(names: Sequence[str]) -> None:
    """Fail now, not after the answers are generated, if a metric cannot be computed."""
    for name in names:
        if name not in TEXT_METRICS:
            raise UserError(f"Unknown metric {name!r}. Choose from {', '.join(TEXT_METRICS)}.")
    if "meteor" in names:
        overlap.load_wordnet()


def measure(outputs: Sequence[Output], text_metrics: Sequence[str] = ()) -> dict[str, float]:
    """Every metric that these outputs allow. One that cannot be measured is left out."""
    metrics = _rewards(outputs) | _text_statistics(outputs) | _episode_counts(outputs)
    with_gold = [output for output in outputs if output.gold]
    for name in text_metrics:
        if measured := outputs if name == "num_fail" else with_gold:
            metrics |= TEXT_METRICS[name](measured)
    metrics |= _extractiveness(outputs)
    return {name: value for name, value in metrics.items() if value is not None}


def _rewards(outputs: Sequence[Output]) -> dict[str, float | None]:
    metrics = {"reward": _mean(prompt_scores(outputs).values())}
    for name in component_names(outputs):
        metrics[f"reward/{name}"] = _mean(prompt_scores(outputs, name).values())
    if any(output.reward is not None or output.components for output in outputs):
        metrics["failed"] = _mean(one.failed or not is_number(one.reward) for one in outputs)
    return metrics


def _text_statistics(outputs: Sequence[Output]) -> dict[str, float | None]:
    statistics = {
        "length": lambda output: output.words,
        "tokens": lambda output: output.tokens,
        "stop_rate": lambda output: output.stopped,
        "kl": lambda output: output.kl,
        "repetition": lambda output: words.repetition(output.completion),
    }
    means = {name: _mean(prompt_means(outputs, of).values()) for name, of in statistics.items()}
    texts = [output.completion for output in outputs]
    return means | {f"distinct_{n}": words.distinct(texts, n) for n in (1, 2, 3)}


def _episode_counts(outputs: Sequence[Output]) -> dict[str, float | None]:
    def mean(name: str) -> float | None:
        means = prompt_means(outputs, lambda o: o.episode[COLUMN][name] if o.episode else None)
        return _mean(means.values())

    return {name: mean(name) for name in ("turns", "calls", "failed_calls")}


def _extractiveness(outputs: Sequence[Output]) -> dict[str, float]:
    grounded = [(one.completion, one.knowledge) for one in outputs if one.knowledge is not None]
    columns = zip(*starmap(words.extractiveness, grounded), strict=True)
    metrics: dict[str, float] = {}
    for name, values in zip(("coverage", "density"), columns, strict=False):
        metrics |= {name: fmean(values), f"{name}_std": pstdev(values)}
    return metrics


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
