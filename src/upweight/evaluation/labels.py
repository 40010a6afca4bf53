"""How metrics are named and written for people."""

from collections.abc import Iterable

from upweight.evaluation.intervals import Interval
from upweight.evaluation.measures import Metric, known_metrics

MISSING = "\N{EN DASH}"

SIDES = {"before": "before", "after": "after", "gold": "in the data"}
"""Whose answers were measured."""

_OF_UPDATES = {
    "sentences": Metric("Sentences", "per answer"),
    "grad_norm": Metric("Gradient norm", "spikes mean unstable training"),
    "ratio": Metric("Probability ratio", "against the sampling model; should stay near 1"),
    "approx_kl": Metric("KL since sampling", "spikes call for a lower learning rate"),
    "clipped_share": Metric("Clipped tokens", "if many, updates are too large"),
    "sampling_gap": Metric("Sampling gap", "between sampler and trainer; should be near 0"),
    "log_ratio": Metric("Log-ratio", "how much likelier the answers have become"),
    "nll": Metric("Surprise (NLL)", "lower finds the logged answers likelier"),
    "skipped": Metric("Skipped updates", "for gradients that were not finite"),
    "lr": Metric("Learning rate"),
    "entropy": Metric("Entropy", "near 0, the model has stopped exploring"),
    "constant_groups": Metric("Prompts with tied answers", "these teach nothing", is_share=True),
}
"""What only training logs. Held-out metrics are described where they are measured."""


_PREDICTED = {"predicted_rating": Metric("Predicted rating", "an estimate, from the logs' ratings")}


def described(name: str) -> Metric:
    known = known_metrics() | _OF_UPDATES | _PREDICTED
    return known.get(name) or Metric(name.replace("_", " ").capitalize())


def label(name: str) -> str:
    kind, slash, part = name.partition("/")
    return f"{label(kind)} · {part}" if slash else described(name).label


def in_a_sentence(name: str) -> str:
    """The label without its opening capital, unless that is an abbreviation's."""
    text = label(name)
    return text if text[:2].isupper() else text[:1].lower() + text[1:]


def in_reading_order(names: Iterable[str]) -> list[str]:
    """Each name once: the reward, its components, the other known metrics, then the rest."""
    rank = {name: place for place, name in enumerate(known_metrics())}
    return sorted(dict.fromkeys(names), key=lambda n: rank.get(n.partition("/")[0], len(rank)))


def meaning_in_training(name: str) -> str:
    """An update logs its samples' length in tokens."""
    return "tokens per answer" if name == "length" else described(name).meaning


def number(value: float | None, name: str = "", signed: bool = False) -> str:
    """About three significant digits; a percentage if the metric called `name` is a share."""
    if value is None:
        return MISSING
    sign = "+" if signed and value else "-"
    if described(name).is_share:
        return f"{value:{sign}.1%}"
    if name == "num_fail":
        return f"{value:{sign},.0f}"
    size = abs(value)
    if size == 0:
        return "0"
    if not 0.001 <= size < 1e7:
        return f"{value:{sign}.1e}"
    decimals = 3 if size < 1 else 2 if size < 10 else 1 if size < 100 else 0
    return f"{value:{sign},.{decimals}f}"


def span(interval: Interval, name: str = "", signed: bool = False) -> str:
    return f"{number(interval.low, name, signed)} to {number(interval.high, name, signed)}"


def change(interval: Interval | None) -> str:
    """A paired change with its interval."""
    if interval is None:
        return MISSING
    return f"{number(interval.mean, signed=True)} ({span(interval, signed=True)})"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
