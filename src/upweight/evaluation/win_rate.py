"""How often a judge prefers one run's answers to another's, asked in both orders."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from upweight.data.records import Answer
from upweight.evaluation.intervals import Interval, share_interval
from upweight.evaluation.records import Output, by_prompt
from upweight.judges.context import request_about
from upweight.judges.records import Reply, Request

TIE_MARGIN = 1e-4
"""Rounding moves a local judge's probabilities a little."""

Ask = Callable[[Sequence[Request]], Sequence[Reply]]


@dataclass(frozen=True, slots=True)
class WinRate:
    """How often a judge preferred one run's answers to another's."""

    rate: Interval | None
    """The mean over prompts, with a tie as half a win. None for fewer than two prompts."""
    wins: int
    ties: int
    losses: int
    failures: int
    """Pairs that lack a verdict in either order. They are left out."""

    def __str__(self) -> str:
        return f"{self.wins:,} won, {self.ties:,} tied, {self.losses:,} lost" + (
            f", {self.failures:,} failed" if self.failures else ""
        )


def win_rate(base: Sequence[Output], run: Sequence[Output], ask: Ask, rubric: str) -> WinRate:
    """Several answers to one prompt are paired off in order."""
    ours, theirs = by_prompt(run), by_prompt(base)
    pairs = [
        pair
        for key in sorted(ours.keys() & theirs.keys())
        for pair in zip(ours[key], theirs[key], strict=False)
    ]
    requests = [_both_orders(new, old, rubric) for new, old in pairs]
    replies = iter(ask([request for both in requests for request in both]))
    points = defaultdict(list)
    for (new, _), both in zip(pairs, requests, strict=True):
        if (point := _point(next(replies), next(replies)) if both else 0.5) is not None:
            points[new.key].append(point)
    judged = [point for of_prompt in points.values() for point in of_prompt]
    rate = share_interval(map(fmean, points.values()))
    wins, ties, losses = map(judged.count, (1.0, 0.5, 0.0))
    return WinRate(rate, wins, ties, losses, len(pairs) - len(judged))


def _both_orders(new: Output, old: Output, rubric: str) -> list[Request]:
    """No requests for equal answers, which tie."""
    texts = [new.completion.strip(), old.completion.strip()]
    if texts[0] == texts[1]:
        return []
    context = Answer(new.prompt, "", {"gold": new.gold}, images=new.images)
    return [request_about(context, "pair", rubric, order) for order in (texts, texts[::-1])]


def _point(when_first: Reply, when_second: Reply) -> float | None:
    """1 for a win, 0.5 for a tie, 0 for a loss. Asking in both orders cancels position bias."""
    if when_first.failure or when_second.failure:
        return None
    lead = when_first.scores[0] - when_second.scores[0]
    return 0.5 if abs(lead) < TIE_MARGIN else float(lead > 0)
