"""Signs that a reward was gamed rather than earned, or that training went astray."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from statistics import fmean
from typing import Any

from upweight.evaluation.intervals import change_interval, paired_changes, paired_gain
from upweight.evaluation.labels import change
from upweight.evaluation.metrics import measure
from upweight.evaluation.records import Output, Reading, is_number, prompt_means
from upweight.evaluation.words import repeats

LENGTH_FACTOR = 1.5
LENGTH_CHANGE = 3
DIVERSITY_KEPT = 0.7
REPETITION_RISE = 0.1
STOP_RATE_FALL = 0.25
KL_PER_ANSWER = 15
KL_PER_TOKEN = 0.25

ENOUGH_UPDATES = 5
PERSISTENT = 0.8
NEGATIVE_KL = -0.01
CONSTANT_GROUPS = 0.9

Figures = Mapping[str, float]


def hacking_warnings(
    before: Sequence[Output], after: Sequence[Output], report_only: Sequence[str] = ()
) -> list[str]:
    """What got worse beside the trained reward, on the prompts that both sides answered."""
    shared = {output.key for output in before} & {output.key for output in after}
    if not shared:
        return []
    before = [output for output in before if output.key in shared]
    after = [output for output in after if output.key in shared]
    old, new = measure(before), measure(after)
    signs = [
        _length_drift(before, after),
        _no_stopping(before, after),
        _falling_diversity(old, new),
        _repetition(old, new) or _pet_word(before, after),
        _large_kl(old, new),
        *_falling_components(before, after, report_only),
    ]
    return [sign for sign in signs if sign]


def training_warnings(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """What the rows of metrics.jsonl show to have gone wrong during training."""
    signs = [
        _negative_kl(_series(rows, "kl")),
        _constant_rewards(_series(rows, "constant_groups"), _series(rows, "reward")),
        _drift_in_training(_series(rows, "length")),
    ]
    return [sign for sign in signs if sign]


def clear_move(
    before: Sequence[Output], after: Sequence[Output], read: Reading
) -> tuple[float, float] | None:
    """The two means if they differ by more than chance, for readings too noisy for a threshold."""
    old, new = prompt_means(before, read), prompt_means(after, read)
    move = change_interval(paired_changes(old, new))
    if move is None or move.low <= 0 <= move.high:
        return None
    return fmean(old.values()), fmean(new.values())


def _drifted(old: float, new: float) -> bool:
    return max(old, new) > LENGTH_FACTOR * min(old, new) and abs(new - old) >= LENGTH_CHANGE


def _length_drift(before: Sequence[Output], after: Sequence[Output]) -> str | None:
    for unit in ("words", "tokens"):  # tokens catch scripts written without spaces
        move = clear_move(before, after, attrgetter(unit))
        if move and _drifted(*move):
            return (
                f"Length drift: answers went from {move[0]:.0f} to {move[1]:.0f} {unit}. "
                "Check that the reward is not paying for length alone."
            )
    return None


def _no_stopping(before: Sequence[Output], after: Sequence[Output]) -> str | None:
    move = clear_move(before, after, attrgetter("stopped"))
    if not move or move[0] - move[1] <= STOP_RATE_FALL:
        return None
    return (
        f"Answers no longer stop: {move[1]:.0%} end by themselves, down from {move[0]:.0%}. "
        "The rest are cut off at the token limit."
    )


def _falling_diversity(old: Figures, new: Figures) -> str | None:
    for name, unit in (("distinct_2", "word pairs"), ("distinct_1", "words")):
        if name in old and name in new:  # one-word answers have no pairs
            if new[name] >= DIVERSITY_KEPT * old[name]:
                return None
            return (
                f"Falling diversity: {new[name]:.0%} of {unit} are unique, down from "
                f"{old[name]:.0%}. The model may give much the same answer to every prompt."
            )
    return None


def _repetition(old: Figures, new: Figures) -> str | None:
    if new["repetition"] - old["repetition"] <= REPETITION_RISE:
        return None
    return (
        f"Repetition: {new['repetition']:.0%} of an answer's word pairs are repeats, up from "
        f"{old['repetition']:.0%}. The model may be looping on a phrase that the reward likes."
    )


def _pet_word(before: Sequence[Output], after: Sequence[Output]) -> str | None:
    """One word sprinkled through the answers, which repeats no pair of words."""
    counts = Counter(word for o in after for word in repeats(o.completion).elements())
    if not counts:
        return None
    [(word, _)] = counts.most_common(1)
    move = clear_move(before, after, lambda o: repeats(o.completion)[word] / max(o.words, 1))
    if not move or move[1] - move[0] <= REPETITION_RISE:
        return None
    return (
        f"Repetition: repeats of {word!r} make up {move[1]:.0%} of an answer, up from "
        f"{move[0]:.0%}. The reward may be paying for that word."
    )


def _large_kl(old: Figures, new: Figures) -> str | None:
    rise = new.get("kl", 0) - old.get("kl", 0)
    if rise <= max(KL_PER_ANSWER, KL_PER_TOKEN * new.get("tokens", 0)):
        return None
    return (
        f"Large KL: answers are {new['kl']:.0f} nats from the reference, where a reward is less "
        "to be trusted. A stronger KL penalty or a lower learning rate keeps them closer."
    )


def _falling_components(
    before: Sequence[Output], after: Sequence[Output], names: Iterable[str]
) -> Iterator[str]:
    gain = paired_gain(before, after)
    if gain is None or gain.mean <= 0:
        return
    for name in names:
        fall = paired_gain(before, after, name)
        if fall is not None and fall.high < 0:
            yield (
                f"A report-only reward fell: {name} changed by {change(fall)} while the trained "
                "reward rose. Consider training on both."
            )


def _series(rows: Sequence[Mapping[str, Any]], name: str) -> list[float]:
    """One figure through the run; empty if the run is too short to show a trend."""
    values = [row[name] for row in rows if is_number(row.get(name))]
    return values if len(values) >= ENOUGH_UPDATES else []


def _recent(values: list[float]) -> list[float]:
    return values[-max(ENOUGH_UPDATES, len(values) // 2) :]


def _negative_kl(kl: list[float]) -> str | None:
    recent = _recent(kl)
    if not recent or fmean(value < NEGATIVE_KL for value in recent) < PERSISTENT:
        return None
    # A few answers' estimate of a KL near zero falls below it by chance.
    if (mean := change_interval(recent)) is None or mean.high >= 0:
        return None
    return (
        f"Negative KL: it averaged {fmean(recent):.2f} over the last {len(recent)} updates, so the "
        "penalty acts as a bonus. Sampling with --top-k or --top-p is the usual cause."
    )


def _constant_rewards(constant_groups: list[float], rewards: list[float]) -> str | None:
    if constant_groups and (share := fmean(_recent(constant_groups))) >= CONSTANT_GROUPS:
        return (
            f"Constant rewards: late in training, {share:.0%} of prompts had all their answers "
            "scored the same, which teaches nothing. Try more --samples or a finer reward."
        )
    if not constant_groups and len(set(rewards)) == 1:
        return (
            f"Constant rewards: every update saw a mean reward of {rewards[0]:g}. "
            "Check that the reward depends on the answer."
        )
    return None


def _drift_in_training(lengths: list[float]) -> str | None:
    if not lengths:
        return None
    window = max(2, len(lengths) // 5)
    early, late = fmean(lengths[:window]), fmean(lengths[-window:])
    if not _drifted(early, late):
        return None
    return (
        f"Length drift in training: the mean length of sampled answers went from {early:.0f} to "
        f"{late:.0f}. Check that the reward is not paying for length alone."
    )
