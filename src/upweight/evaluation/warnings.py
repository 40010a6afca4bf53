"""Signs that a reward was gamed rather than earned, or that training went astray."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from statistics import fmean

from upweight.data.sentences import split_sentences
from upweight.evaluation.intervals import Interval, change_interval, clear_change, paired_gain
from upweight.evaluation.labels import change
from upweight.evaluation.lengths import has_drifted
from upweight.evaluation.measures import Measured, answer_metrics
from upweight.evaluation.records import (
    Output,
    Rows,
    component_names,
    is_number,
    on_shared_prompts,
    series,
)
from upweight.evaluation.words import repeats, repetition
from upweight.runtime.terminal import counted

FAILURES_RISE = 0.02
DIVERSITY_KEPT = 0.7
REPETITION_RISE = 0.1
KL_PER_ANSWER = 15
KL_PER_TOKEN = 0.25
SENTENCE_FACTOR = 1.25
REPEATED_SENTENCES_RISE = 0.05

ENOUGH_UPDATES = 5
PERSISTENT = 0.8
NEGATIVE_KL = -0.01
CONSTANT_GROUPS = 0.9

Outputs = Sequence[Output]


def hacking_warnings(
    before: Outputs, after: Outputs, report_only: Sequence[str] = (), checked: Container[str] = ()
) -> list[str]:
    """What got worse beside the trained reward, on the prompts that both sides answered.

    The metrics that were `checked` may settle what a warning would only suspect: answers with a
    predicted rating fit their prompts, and general skills show what a large KL has cost.
    """
    before, after = on_shared_prompts(before, after)
    if not after:
        return []
    old, new = answer_metrics(before), answer_metrics(after)
    return [
        *(() if "predicted_rating" in checked else _diversity(old, new)),
        *_repetition(before, after, old["repetition"], new["repetition"]),
        *(() if "skills" in checked and "reward" not in new else _large_kl(old, new)),
        *_falling_components(before, after, report_only),
        *_sentences(before, after),
    ]


def lost_skills(before: Measured, after: Measured, move: Interval | None) -> Iterator[str]:
    if move and move.high < 0:
        old, new = (side.by_prompt["skills"] for side in (before, after))
        yield (
            f"General skills fell: it gets {sum(new.values()):.0f} of "
            f"{counted(len(new), 'everyday question')} right, down from {sum(old.values()):.0f}. "
            "If it has other jobs, give prompts of those with --keep."
        )


def more_loops(before: Outputs, after: Outputs) -> str | None:
    """In words, if clearly more of the answers repeat themselves until the token limit."""
    move = clear_change(before, after, lambda one: 0 if one.stopped else repetition(one.completion))
    if not move or move[1] - move[0] <= REPETITION_RISE:
        return None
    old, new = (answer_metrics(side) for side in (before, after))
    return (
        f"The trained model gets stuck in loops: {new['repetition']:.0%} of its word pairs are "
        f"repeats, up from {old['repetition']:.0%}, and {new['stop_rate']:.0%} of its answers "
        f"end, down from {old['stop_rate']:.0%}."
    )


def failure_warnings(before: Outputs, after: Outputs) -> Iterator[str]:
    """A rise in reward failures may hide the new model's worst answers, whatever caused it."""
    sides = on_shared_prompts(before, after)
    old, new = (fmean([one.is_unscored for one in side] or [0]) for side in sides)
    if new > old + FAILURES_RISE:
        yield (
            f"More answers could not be scored: the reward failed on {new:.0%} of them, up from "
            f"{old:.0%}. Read some, and the reasons in the log."
        )


def training_warnings(rows: Rows) -> Iterator[str]:
    """What the rows of metrics.jsonl show to have gone wrong during training."""
    kl = _recent(_trend(rows, "kl"))
    # The interval is needed since a few answers' estimate of a small KL is often negative.
    mean = change_interval(kl)
    if mean and mean.high < 0 and fmean(value < NEGATIVE_KL for value in kl) >= PERSISTENT:
        yield (
            f"Negative KL: it averaged {mean.mean:.2f} over the last {counted(len(kl), 'update')}, "
            "so the penalty for leaving the starting model acts as a bonus. "
            "Sampling with --top-k or --top-p is the usual cause."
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
        if late > early and has_drifted(early, late):
            yield (
                f"Answers grew during training: from {early:.0f} to "
                f"{counted(round(late), 'token')}. Read some: rewards often pay for length alone."
            )


def idle_rewards(outputs: Outputs, rows: Rows, report_only: Sequence[str]) -> Iterator[str]:
    """Trained rewards that gave nothing to any of the model's answers, in training or after."""
    for name in component_names(outputs):
        scores = [output.score(name) for output in outputs]
        scores += [row.get(f"{split}reward/{name}") for row in rows for split in ("", "val/")]
        given = [score for score in scores if is_number(score)]
        if name not in report_only and not any(given):
            yield (
                f"A reward never fired: {name} {'gave 0 to all' if given else 'scored none'} of "
                "the model's answers, so the result says nothing about what it checks. "
                "Try it on an answer that should earn it, with `upweight score`."
            )


def _trend(rows: Rows, name: str) -> list[float]:
    """One metric through the run. Empty if the run is too short to show a trend."""
    values = [value for _, value in series(rows, name)]
    return values if len(values) >= ENOUGH_UPDATES else []


def _recent(values: list[float]) -> list[float]:
    return values[-max(ENOUGH_UPDATES, len(values) // 2) :]


def _diversity(old: dict[str, float], new: dict[str, float]) -> Iterator[str]:
    has_pairs = "distinct_2" in old and "distinct_2" in new  # one-word answers have none
    name, unit = ("distinct_2", "word pairs") if has_pairs else ("distinct_1", "words")
    if name in new and new[name] < DIVERSITY_KEPT * old.get(name, 0):
        yield (
            f"Answers are more alike: {new[name]:.0%} of their {unit} are unique, down from "
            f"{old[name]:.0%}. The model may give much the same answer to every prompt."
        )


def _repetition(before: Outputs, after: Outputs, old: float, new: float) -> Iterator[str]:
    if new - old > REPETITION_RISE:
        yield (
            f"Repetition: {new:.0%} of an answer's word pairs are repeats, up from "
            f"{old:.0%}. The model may be stuck in loops. Try a lower --lr or fewer --steps."
        )
    # One word scattered through an answer repeats no pair of words, so it has its own check.
    elif counts := Counter(word for o in after for word in repeats(o.completion).elements()):
        [(word, _)] = counts.most_common(1)
        move = clear_change(before, after, lambda o: repeats(o.completion)[word] / max(o.words, 1))
        if move and move[1] - move[0] > REPETITION_RISE:
            yield (
                f"Repetition: repeats of {word!r} make up {move[1]:.0%} of an answer, up from "
                f"{move[0]:.0%}. Check whether that word alone earns a good score."
            )


def _large_kl(old: dict[str, float], new: dict[str, float]) -> Iterator[str]:
    rise = new.get("kl", 0) - old.get("kl", 0)
    if rise > max(KL_PER_ANSWER, KL_PER_TOKEN * new.get("tokens", 0)):
        yield (
            f"The model changed a lot: its KL from where it began is {new['kl']:.0f} an answer. "
            "Check that it still does its other jobs. A lower --lr or fewer --steps changes less."
        )


def _falling_components(before: Outputs, after: Outputs, names: Sequence[str]) -> Iterator[str]:
    gain = paired_gain(before, after)
    for name in names if gain and gain.mean > 0 else ():
        if (fall := paired_gain(before, after, name)) and fall.high < 0:
            yield (
                f"A reward that was not trained on fell: {name} changed by {change(fall)} while "
                "the trained reward rose. Consider training on both."
            )


def _sentences(before: Outputs, after: Outputs) -> Iterator[str]:
    """Signs that sentence rewards rose through the number of sentences, not their quality."""
    if not any(output.sentences for output in (*before, *after)):
        return
    counts = clear_change(before, after, lambda output: len(split_sentences(output.completion)))
    if counts and max(counts) > SENTENCE_FACTOR * min(counts):
        old, new = counts
        if new > old:
            cause = "Each good one adds reward, so check that they are not filler."
        else:
            cause = "Each poor one costs reward, so check that hard steps are not left out."
        yield f"The number of sentences changed: from {old:.1f} to {new:.1f} an answer. {cause}"
    move = clear_change(before, after, _repeated_sentences)
    if move and move[1] - move[0] > REPEATED_SENTENCES_RISE:
        yield (
            f"Repeated sentences: {move[1]:.0%} of an answer's sentences repeat an earlier one, "
            f"up from {move[0]:.0%}. A reward that reads them one by one pays for each copy."
        )


def _repeated_sentences(output: Output) -> float:
    sentences = [sentence.casefold() for sentence in split_sentences(output.completion)]
    return 1 - len(set(sentences)) / len(sentences) if sentences else 0.0
