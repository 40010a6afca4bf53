"""From a set of answers to flat, named figures."""

from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev

from upweight.errors import UserError
from upweight.evaluation import overlap, words
from upweight.evaluation.records import (
    Output,
    component_names,
    is_number,
    prompt_means,
    prompt_scores,
)
from upweight.rewards import matching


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
    """Every figure that these outputs allow. One that cannot be measured is left out."""
    figures = _rewards(outputs) | _shape(outputs)
    with_gold = [output for output in outputs if output.gold]
    for name in text_metrics:
        if measured := outputs if name == "num_fail" else with_gold:
            figures |= TEXT_METRICS[name](measured)
    figures |= _extractiveness(outputs)
    return {name: value for name, value in figures.items() if value is not None}


def _rewards(outputs: Sequence[Output]) -> dict[str, float | None]:
    figures = {"reward": _mean(prompt_scores(outputs).values())}
    for name in component_names(outputs):
        figures[f"reward/{name}"] = _mean(prompt_scores(outputs, name).values())
    if any(output.reward is not None or output.components for output in outputs):
        figures["failed"] = _mean(not is_number(output.reward) for output in outputs)
    return figures


def _shape(outputs: Sequence[Output]) -> dict[str, float | None]:
    readings = {
        "length": lambda output: output.words,
        "tokens": lambda output: output.tokens,
        "stop_rate": lambda output: output.stopped,
        "kl": lambda output: output.kl,
        "repetition": lambda output: words.repetition(output.completion),
    }
    means = {name: _mean(prompt_means(outputs, read).values()) for name, read in readings.items()}
    texts = [output.completion for output in outputs]
    return means | {f"distinct_{n}": words.distinct(texts, n) for n in (1, 2, 3)}


def _extractiveness(outputs: Sequence[Output]) -> dict[str, float]:
    pairs = [
        words.extractiveness(output.completion, output.knowledge)
        for output in outputs
        if output.knowledge is not None
    ]
    if not pairs:
        return {}
    coverage, density = zip(*pairs, strict=True)
    return {
        "coverage": fmean(coverage),
        "coverage_std": pstdev(coverage),
        "density": fmean(density),
        "density_std": pstdev(density),
    }


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
