"""Signs that a reward was gamed rather than earned, or that training went astray."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from statistics import fmean

from upweight.data.sentences import split_sentences
from upweight.evaluation.intervals import change_interval, paired_changes, paired_gain
from upweight.evaluation.labels import change
from upweight.evaluation.metrics import measure
from upweight.evaluation.records import Output, Rows, Statistic, prompt_means, series
from upweight.evaluation.summary import TRUNCATION_TOPIC
from upweight.evaluation.words import repeats

LENGTH_FACTOR = 1.5
LENGTH_CHANGE = 3
DIVERSITY_KEPT = 0.7
REPETITION_RISE = 0.1
STOP_RATE_FALL = 0.25
TRUNCATED_SHARE = 0.1
KL_PER_ANSWER = 15
KL_PER_TOKEN = 0.25
SENTENCE_FACTOR = 1.25
REPEATED_SENTENCES_RISE = 0.05

ENOUGH_UPDATES = 5
PERSISTENT = 0.8
NEGATIVE_KL = -0.01
CONSTANT_GROUPS = 0.9

Outputs = Sequence[Output]


def hacking_warnings(before: Outputs, after: Outputs, report_only: Sequence[str] = ()) -> list[str]:
    """What got worse beside the trained reward, on the prompts that both sides answered."""
    shared = {output.key for output in before} & {output.key for output in after}
    if not shared:
        return []
    before = [output for output in before if output.key in shared]
    after = [output for output in after if output.key in shared]
    old, new = measure(before), measure(after)
    return [
        *_length(before, after),
        *_diversity(old, new),
        *_repetition(before, after, old["repetition"], new["repetition"]),
        *_large_kl(old, new),
        *_falling_components(before, after, report_only),
        *_sentences(before, after),
    ]


def training_warnings(rows: Rows) -> Iterator[str]:
    """What the rows of metrics.jsonl show to have gone wrong during training."""
    kl = _recent(_trend(rows, "kl"))
    # The interval is needed since a few answers' estimate of a small KL is often negative.
    mean = change_interval(kl)
    if mean and mean.high < 0 and fmean(value < NEGATIVE_KL for value in kl) >= PERSISTENT:
        yield (
            f"Negative KL: it averaged {mean.mean:.2f} over the last {len(kl)} updates, so the "
            "penalty acts as a bonus. Sampling with --top-k or --top-p is the usual cause."
        )
    constant, rewards = _recent(_trend(rows, "constant_groups")), _trend(rows, "reward")
    if constant and (share := fmean(constant)) >= CONSTANT_GROUPS:
        yield (
            f"Constant rewards: late in training, {share:.0%} of prompts had all their answers "
            "scored the same, which teaches nothing. Try more --samples or a finer reward."
        )
    if not constant and len(set(rewards)) == 1:
        yield (
            f"Constant rewards: every update saw a mean reward of {rewards[0]:g}. "
            "Check that the reward depends on the answer."
        )
    if lengths := _trend(rows, "length"):
        window = max(2, len(lengths) // 5)
        early, late = fmean(lengths[:window]), fmean(lengths[-window:])
        if _drifted(early, late):
            yield (
                f"Length drift in training: the mean length of sampled answers went from "
                f"{early:.0f} to {late:.0f}. Check that the reward is not paying for length alone."
            )


def truncation_warnings(after: Outputs, rows: Rows, cut: int, rewarded: int) -> Iterator[str]:
    """`cut` counts the cut-off answers that the whole run scored, and `rewarded` those above 0."""
    held_out = [output.stopped for output in after if output.stopped is not None]
    in_training = _recent([value for _, value in series(rows, "stop_rate")])
    share = 1 - min((fmean(stops) for stops in (held_out, in_training) if stops), default=1)
    if share > TRUNCATED_SHARE:
        paid = f"{rewarded:,} of the {cut:,} cut-off answers were still rewarded (above 0). "
        limit, flags = "the token limit", "--max-completion-tokens"
        if any(output.episode for output in after) or series(rows, "turns"):
            limit, flags = "a limit", f"--max-turns, --max-episode-tokens or {flags}"
        yield (
            f"{TRUNCATION_TOPIC}: {share:.0%} reach {limit} before they end. "
            f"{paid if rewarded else ''}Raise {flags}, unless that is intended."
        )


def _trend(rows: Rows, name: str) -> list[float]:
    """One metric through the run. Empty if the run is too short to show a trend."""
    values = [value for _, value in series(rows, name)]
    return values if len(values) >= ENOUGH_UPDATES else []


def _recent(values: list[float]) -> list[float]:
    return values[-max(ENOUGH_UPDATES, len(values) // 2) :]


def _significant(before: Outputs, after: Outputs, read: Statistic) -> tuple[float, float] | None:
    """A statistic's means before and after, if the interval of its change excludes zero."""
    old, new = prompt_means(before, read), prompt_means(after, read)
    move = change_interval(paired_changes(old, new))
    if move is None or move.low <= 0 <= move.high:
        return None
    return fmean(old.values()), fmean(new.values())


def _drifted(old: float, new: float) -> bool:
    return max(old, new) > LENGTH_FACTOR * min(old, new) and abs(new - old) >= LENGTH_CHANGE


def _length(before: Outputs, after: Outputs) -> Iterator[str]:
    for unit in ("words", "tokens"):  # tokens catch scripts written without spaces
        move = _significant(before, after, attrgetter(unit))
        if move and _drifted(*move):
            yield (
                f"Length drift: answers went from {move[0]:.0f} to {move[1]:.0f} {unit}. "
                "Check that the reward is not paying for length alone."
            )
            break
    move = _significant(before, after, attrgetter("stopped"))
    if move and move[0] - move[1] > STOP_RATE_FALL:
        yield (
            f"Answers no longer stop: {move[1]:.0%} end by themselves, down from {move[0]:.0%}. "
            "The rest are cut off at the token limit."
        )


def _diversity(old: dict[str, float], new: dict[str, float]) -> Iterator[str]:
    has_pairs = "distinct_2" in old and "distinct_2" in new  # one-word answers have none
    name, unit = ("distinct_2", "word pairs") if has_pairs else ("distinct_1", "words")
    if name in new and new[name] < DIVERSITY_KEPT * old.get(name, 0):
        yield (
            f"Falling diversity: {new[name]:.0%} of {unit} are unique, down from "
            f"{old[name]:.0%}. The model may give much the same answer to every prompt."
        )


def _repetition(before: Outputs, after: Outputs, old: float, new: float) -> Iterator[str]:
    if new - old > REPETITION_RISE:
        yield (
            f"Repetition: {new:.0%} of an answer's word pairs are repeats, up from "
            f"{old:.0%}. The model may be looping on a phrase that the reward likes."
        )
    # One word scattered through an answer repeats no pair of words, so it has its own check.
    elif counts := Counter(word for o in after for word in repeats(o.completion).elements()):
        [(word, _)] = counts.most_common(1)
        move = _significant(before, after, lambda o: repeats(o.completion)[word] / max(o.words, 1))
        if move and move[1] - move[0] > REPETITION_RISE:
            yield (
                f"Repetition: repeats of {word!r} make up {move[1]:.0%} of an answer, up from "
                f"{move[0]:.0%}. The reward may be paying for that word."
            )


def _large_kl(old: dict[str, float], new: dict[str, float]) -> Iterator[str]:
    rise = new.get("kl", 0) - old.get("kl", 0)
    if rise > max(KL_PER_ANSWER, KL_PER_TOKEN * new.get("tokens", 0)):
        yield (
            f"Large KL: answers are {new['kl']:.0f} nats from the reference, where a reward is "
            "less to be trusted. A stronger KL penalty or a lower learning rate keeps them closer."
        )


def _falling_components(before: Outputs, after: Outputs, names: Sequence[str]) -> Iterator[str]:
    gain = paired_gain(before, after)
    for name in names if gain and gain.mean > 0 else ():
        if (fall := paired_gain(before, after, name)) and fall.high < 0:
            yield (
                f"A report-only reward fell: {name} changed by {change(fall)} while the trained "
                "reward rose. Consider training on both."
            )


def _sentences(before: Outputs, after: Outputs) -> Iterator[str]:
    """Signs that sentence rewards rose through the number of sentences, not their quality."""
    if not any(output.sentences for output in (*before, *after)):
        return
    counts = _significant(before, after, lambda output: len(split_sentences(output.completion)))
    if counts and max(counts) > SENTENCE_FACTOR * min(counts):
        old, new = counts
        if new > old:
            cause = "Each one above neutral is paid for, so check that they are not filler."
        else:
            cause = "Each one below neutral costs, so check that hard steps are not left out."
        yield f"Sentence drift: answers went from {old:.1f} to {new:.1f} sentences. {cause}"
    move = _significant(before, after, _repeated_sentences)
    if move and move[1] - move[0] > REPEATED_SENTENCES_RISE:
        yield (
            f"Repeated sentences: {move[1]:.0%} of an answer's sentences repeat an earlier one, "
            f"up from {move[0]:.0%}. A reward that reads them one by one pays for each copy."
        )


def _repeated_sentences(output: Output) -> float:
    sentences = [sentence.casefold() for sentence in split_sentences(output.completion)]
    return 1 - len(set(sentences)) / len(sentences) if sentences else 0.0
