"""How metrics are named and written for people."""

from collections.abc import Iterable

from upweight.evaluation.intervals import Interval

MISSING = "\N{EN DASH}"

SIDES = {"before": "before", "after": "after", "gold": "in the data"}
"""Whose answers were measured."""

# name: (label, how to read it)
METRICS = {
    "reward": ("Reward", "mean over prompts; higher is better"),
    "failed": ("Unscored", "answers on which the reward failed"),
    "num_fail": ("Unreadable", "answers that do not say 'The answer is (X)' exactly once"),
    "agreement": ("Agreement", "with held-out ratings, length aside; 50% is chance"),
    "accuracy": ("Accuracy", "pairs ranked as the data ranks them; 50% is chance"),
    "longer_wins": ("Longer answer wins", "if far from 50%, raters mind length"),
    "weighted_nll": ("Weighted loss", "lower fits the logged answers better; not a reward"),
    "regression_loss": ("Regression loss", "lower fits the logged answers better; not a reward"),
    "loss": ("Loss", "what training lowers; not a reward"),
    "perplexity": ("Perplexity", "lower finds the data's own answers less surprising"),
    "turns": ("Turns", "the model's, per episode"),
    "calls": ("Tool calls", "per episode"),
    "failed_calls": ("Failed calls", "per episode"),
    "length": ("Length", "words per answer"),
    "sentences": ("Sentences", "per answer"),
    "tokens": ("Tokens", "per answer"),
    "stop_rate": ("Finished answers", "the rest are cut off at the token limit"),
    "teacher_kl": ("KL to the teacher", "per token; 0 if the two write alike"),
    "kl": ("KL", "how far the model has moved; 0 is not at all"),
    "repetition": ("Repetition", "word pairs repeated within an answer; high means loops"),
    "distinct_1": ("Distinct words", "their share of all; low means that answers are alike"),
    "distinct_2": ("Distinct word pairs", "their share of all"),
    "distinct_3": ("Distinct word triples", "their share of all"),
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
    "preference_loss": ("Preference loss", "lower fits the ratings better; not a reward"),
    "reward_loss": ("Reward model's loss", "lower fits the ratings better"),
    "grad_norm": ("Gradient norm", "spikes mean unstable training"),
    "ratio": ("Probability ratio", "against the sampling model; should stay near 1"),
    "approx_kl": ("KL since sampling", "spikes call for a lower learning rate"),
    "clipped_share": ("Clipped tokens", "if many, updates are too large"),
    "sampling_gap": ("Sampling gap", "between sampler and trainer; should be near 0"),
    "log_ratio": ("Log-ratio", "how much likelier the answers have become"),
    "nll": ("Surprise (NLL)", "lower finds the logged answers likelier"),
    "skipped": ("Skipped updates", "for gradients that were not finite"),
    "lr": ("Learning rate", ""),
    "entropy": ("Entropy", "near 0, the model has stopped exploring"),
    "constant_groups": ("Prompts with tied answers", "all scored the same, which teaches nothing"),
}
SHARES = {
    "failed",
    "agreement",
    "accuracy",
    "longer_wins",
    "stop_rate",
    "repetition",
    "constant_groups",
}


def label(name: str) -> str:
    kind, slash, part = name.partition("/")
    if slash:
        return f"{label(kind)} · {part}"
    return METRICS[name][0] if name in METRICS else name.replace("_", " ").capitalize()


def in_a_sentence(name: str) -> str:
    """The label without its opening capital, unless that is an abbreviation's."""
    text = label(name)
    return text if text[:2].isupper() else text[:1].lower() + text[1:]


def in_reading_order(names: Iterable[str]) -> list[str]:
    """Each name once: the reward, its components, the other known metrics, then the rest."""
    rank = {name: place for place, name in enumerate(METRICS)}
    return sorted(dict.fromkeys(names), key=lambda n: rank.get(n.partition("/")[0], len(rank)))


def meaning(name: str) -> str:
    return METRICS[name][1] if name in METRICS else ""


def meaning_in_training(name: str) -> str:
    """An update logs its samples' length in tokens."""
    return "tokens per answer" if name == "length" else meaning(name)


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
