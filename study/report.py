"""The study's tables, as Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from study.tasks import TASKS
from study.trials import DECODINGS, DEFAULT, METHODS, Outcome
from upweight.evaluation.intervals import TAIL, Interval

Outcomes = Mapping[str, Mapping[str, Sequence[Outcome]]]
"""By task, method and seed."""

_RESAMPLES = 4000
_LARGE_GAIN = 0.25


def report(outcomes: Outcomes) -> str:
    parts = [*(_wrong_answers(outcomes, decoding) for decoding in DECODINGS), _verdicts(outcomes)]
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def lead(ours: np.ndarray, theirs: np.ndarray) -> Interval:
    """In the share of right answers. Both are [seeds, prompts] and 1 if wrong; both are drawn."""
    gaps, draws = theirs.astype(float) - ours, np.random.default_rng(0)
    seeds = draws.integers(len(gaps), size=(_RESAMPLES, len(gaps), 1))
    prompts = draws.integers(gaps.shape[1], size=(_RESAMPLES, *gaps.shape))
    return Interval(gaps.mean(), *np.quantile(gaps[seeds, prompts].mean((1, 2)), [TAIL, 1 - TAIL]))


def _wrong_answers(outcomes: Outcomes, decoding: str) -> Iterator[str]:
    """A baseline is starred where it is measurably behind the default, and bold where ahead."""
    yield _row(f"Wrong answers, {decoding}", "The default chose", "Default", *METHODS[1:])
    yield _row(*["---"] * (len(METHODS) + 2))
    totals, unseen = dict.fromkeys(METHODS, 0), dict.fromkeys(METHODS, 0)
    for task, own in outcomes.items():
        wrong = {name: np.array([one.wrong[decoding] for one in own[name]]) for name in METHODS}
        cells = []
        for name, table in wrong.items():
            found, count = lead(wrong[DEFAULT], table), table.sum()
            mark = "\\*" if found.low > 0 else ""
            cells.append(f"**{count}**" if found.high < 0 else f"{count}{mark}")
            totals[name] += count
            unseen[name] += count * TASKS[task].is_held_out
        chosen = ", ".join(sorted({f"`{one.method}`" for one in own[DEFAULT]}))
        yield _row(task + " (designed on)" * (not TASKS[task].is_held_out), chosen, *cells)
    yield _row("All", "", *map(str, totals.values()))
    yield _row("All that were not designed on", "", *map(str, unseen.values()))


def _verdicts(outcomes: Outcomes) -> Iterator[str]:
    names = "Large gains", "Said so", "Predictions", "Mean error", "Absolute", "Intervals that held"
    yield _row("The default's verdict", *names)
    yield _row(*["---"] * (len(names) + 1))
    for task, own in outcomes.items():
        runs = own[DEFAULT]
        large = [o for o in runs if 1 - fmean(o.wrong["greedy"]) - o.logged_right >= _LARGE_GAIN]
        pairs = [(one.predicted, one.true_rating) for one in runs if one.predicted]
        gaps = [found["after"] - true for found, true in pairs]
        errors = [f"{fmean(gaps):+.2f}", f"{fmean(map(abs, gaps)):.2f}"] if gaps else ["", ""]
        held = sum(found["low"] <= true <= found["high"] for found, true in pairs)
        counts = len(large), sum(one.claims_better for one in large), len(pairs)
        yield _row(task, *map(str, counts), *errors, str(held))


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
