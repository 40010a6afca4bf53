"""How metrics are named and written for people."""

from collections.abc import Iterable

from upweight.evaluation.intervals import Interval

MISSING = "\N{EN DASH}"

# name: (label, what it means)
METRICS = {
    "reward": ("Reward", "mean over prompts"),
    "failed": ("Unscored", "answers on which the reward failed"),
    "num_fail": ("Unreadable", "answers that do not say 'The answer is (X)' exactly once"),
    "accuracy": ("Accuracy", "pairs ranked as the data ranks them"),
    "longer_wins": ("Longer wins", "accuracy of always picking the longer answer"),
    "weighted_nll": ("Weighted loss", "on logged answers; not a reward"),
    "regression_loss": ("Regression loss", "on logged answers, from 0 down; not a reward"),
    "loss": ("Loss", "the training objective; not a reward"),
    "perplexity": ("Perplexity", "of the data's own answers"),
    "turns": ("Turns", "the model's, per episode"),
    "calls": ("Calls", "of tools, per episode"),
    "failed_calls": ("Failed calls", "per episode"),
    "length": ("Length", "words per answer"),
    "sentences": ("Sentences", "per answer"),
    "tokens": ("Tokens", "per answer"),
    "stop_rate": ("Stop rate", "answers that end by themselves"),
    "teacher_kl": ("KL to the teacher", "nats a token, on the student's own samples"),
    "kl": ("KL", "nats from the reference"),
    "repetition": ("Repetition", "word pairs repeated within an answer"),
    "distinct_1": ("Distinct-1", "unique words"),
    "distinct_2": ("Distinct-2", "unique word pairs"),
    "distinct_3": ("Distinct-3", "unique word triples"),
    "bleu": ("BLEU", "out of 100"),
    "bleu_1": ("BLEU-1", "mean over answers"),
    "bleu_4": ("BLEU-4", "mean over answers"),
    "rouge_1": ("ROUGE-1", "F-measure"),
    "rouge_2": ("ROUGE-2", "F-measure"),
    "rouge_l": ("ROUGE-L", "F-measure"),
    "meteor": ("METEOR", ""),
    "coverage": ("Coverage", "share of words copied from the source"),
    "coverage_std": ("Coverage, spread", "standard deviation"),
    "density": ("Density", "length of the copied runs"),
    "density_std": ("Density, spread", "standard deviation"),
    "grad_norm": ("Gradient norm", "before clipping"),
    "lr": ("Learning rate", ""),
    "entropy": ("Entropy", ""),
    "constant_groups": ("Constant groups", "prompts whose answers all scored the same"),
}
SHARES = {"failed", "accuracy", "longer_wins", "stop_rate", "repetition", "constant_groups"}


def label(name: str) -> str:
    kind, slash, part = name.partition("/")
    if slash:
        return f"{label(kind)} · {part}"
    return METRICS[name][0] if name in METRICS else name.replace("_", " ").capitalize()


def in_reading_order(names: Iterable[str]) -> list[str]:
    """Each name once: the reward, its components, the other known metrics, then the rest."""
    rank = {name: place for place, name in enumerate(METRICS)}
    return sorted(dict.fromkeys(names), key=lambda n: rank.get(n.partition("/")[0], len(rank)))


def meaning(name: str) -> str:
    return METRICS[name][1] if name in METRICS else ""


def number(value: float | None, name: str = "", signed: bool = False) -> str:
    """About three significant digits; a percentage if the metric called `name` is a share."""
    if value is None:
        return MISSING
    sign = "+" if signed and value else "-"
    if name in SHARES:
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
