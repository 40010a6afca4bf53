"""Warnings about answers that changed in length, or that the token limit cut off."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from statistics import fmean

import numpy as np

from upweight.evaluation.intervals import clear_change, paired_gain
from upweight.evaluation.records import Output, Rows, is_number, on_shared_prompts, series
from upweight.evaluation.summary import TRUNCATION_TOPIC
from upweight.runtime.terminal import counted, inflected

LENGTH_FACTOR = 1.5
LENGTH_CHANGE = 3
STOP_RATE_FALL = 0.25
TRUNCATED_SHARE = 0.1
SHORTER_WINS = 0.6
_COMPARED = 512

Outputs = Sequence[Output]


def has_drifted(old: float, new: float) -> bool:
    return max(old, new) > LENGTH_FACTOR * min(old, new) and abs(new - old) >= LENGTH_CHANGE


def length_findings(before: Outputs, after: Outputs) -> tuple[list[str], list[str]]:
    """Warnings and notes. A change in length is a warning only if the reward may cause it."""
    before, after = on_shared_prompts(before, after)
    warnings, notes = [*_endings(before, after), *_cut_start(before, after)], []
    for unit in ("words", "tokens"):  # tokens catch scripts written without spaces
        move = clear_change(before, after, attrgetter(unit))
        if not (move and has_drifted(*move)):
            continue
        old, new = move
        way = "longer" if new > old else "shorter"
        fact = f"Answers got {way}: from {old:.0f} to {counted(round(new), unit[:-1])}"
        if new > old and any(is_number(output.reward) for output in after):
            warnings.append(f"{fact}. Read some: rewards often pay for length alone.")
        elif new < old and _shorter_wins(before, after, unit) >= SHORTER_WINS:
            warnings.append(
                f"{fact}, and the reward scores the shorter of two answers higher most of the "
                "time. Check that they still say enough."
            )
        else:
            notes.append(f"{fact}.")
        break
    is_harmless = _cut_share(after) <= TRUNCATED_SHARE and not any(_cut_start(before, after))
    if _cut_share(before) > TRUNCATED_SHARE and is_harmless:
        limit, flags = _limit(any(one.episode for one in after))
        notes.append(
            f"Some old answers ran on: {_cut_share(before):.0%} of the starting model's reach "
            f"{limit}. Raise {flags} to compare whole answers."
        )
    return warnings, notes


def truncation_warnings(after: Outputs, rows: Rows, cut: int, rewarded: int) -> Iterator[str]:
    """`cut` counts the cut-off answers that the whole run scored, and `rewarded` those above 0."""
    stops = [value for _, value in series(rows, "stop_rate")]
    late = stops[-max(5, len(stops) // 2) :]
    share = max(_cut_share(after), 1 - fmean(late) if late else 0)
    limit, flags = _limit(bool(series(rows, "turns")) or any(one.episode for one in after))
    if share > TRUNCATED_SHARE:
        paid = (
            f"Over the whole run, {rewarded:,} of {counted(cut, 'cut-off answer')} "
            f"{inflected(rewarded, 'was', 'were')} still rewarded. "
        )
        yield (
            f"{TRUNCATION_TOPIC}: {share:.0%} reach {limit} before they end. "
            f"{paid if rewarded else ''}Raise {flags}, unless that is intended."
        )


def _limit(in_episodes: bool) -> tuple[str, str]:
    if in_episodes:
        return "a limit", "--max-turns, --max-episode-tokens or --max-completion-tokens"
    return "the token limit", "--max-completion-tokens"


def _cut_share(outputs: Outputs) -> float:
    return fmean([not one.stopped for one in outputs if one.stopped is not None] or [0])


def _cut_start(before: Outputs, after: Outputs) -> Iterator[str]:
    """A gain only on the answers that were cut off before may come from the token limit."""
    if _cut_share(before) - _cut_share(after) <= TRUNCATED_SHARE:
        return
    gain = paired_gain(before, after)
    where_whole = paired_gain([output for output in before if output.stopped], after)
    if gain and gain.low > 0 and not (where_whole and where_whole.low > 0):
        limit, flags = _limit(any(output.episode for output in after))
        yield (
            f"The starting model was cut off: {_cut_share(before):.0%} of its answers reach "
            f"{limit}, against {_cut_share(after):.0%} now. The gain may only be that answers now "
            f"fit. To find out, run `upweight evaluate` with a higher {flags}."
        )


def _endings(before: Outputs, after: Outputs) -> Iterator[str]:
    move = clear_change(before, after, attrgetter("stopped"))
    if move and move[0] - move[1] > STOP_RATE_FALL:
        yield (
            f"Answers no longer stop: {move[1]:.0%} end by themselves, down from {move[0]:.0%}. "
            "The rest are cut off at the token limit."
        )
    move = clear_change(before, after, lambda output: not (output.words or output.episode))
    if move and move[1] - move[0] > STOP_RATE_FALL:
        yield f"Answers are empty: {move[1]:.0%} say nothing, up from {move[0]:.0%}."


def _shorter_wins(before: Outputs, after: Outputs, unit: str) -> float:
    """Pairs that the shorter answer wins, less those it loses, as a share. Within each model."""
    lead = pairs = 0.0
    for side in (before, after):
        known = [(getattr(one, unit), one.reward) for one in side[:_COMPARED]]
        rows = np.array([row for row in known if all(map(is_number, row))]).reshape(-1, 2)
        longer, better = (np.sign(np.subtract.outer(column, column)) for column in rows.T)
        lead, pairs = lead - (longer * better).sum(), pairs + abs(longer).sum()
    return lead / pairs if pairs else 0.0
