"""How often a judge prefers one run's answers to another's, not knowing which is which."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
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
    """Pairs that lack a verdict. Those that an answer may have caused widen the interval."""
    identical: int = 0
    """Ties between equal answers, which no judge was asked about."""

    def __str__(self) -> str:
        return f"{self.wins:,} won, {self.ties:,} tied, {self.losses:,} lost" + (
            f", {self.failures:,} failed or skipped" if self.failures else ""
        )

    def conclusion(self, name: str, base: str) -> str:
        if 0 < self.identical == self.wins + self.ties + self.losses + self.failures:
            return f"{name} gave the same answers as {base}, so there was nothing to judge."
        if not (rate := self.rate):
            return f"Too few pairs were judged to compare {name} with {base} ({self})."
        meaning = "That may be chance. More prompts would narrow the interval."
        if rate.low > 0.5 or rate.high < 0.5:
            meaning = f"Its answers are {'better' if rate.low > 0.5 else 'worse'}, by this judge."
        return (
            f"Against {base}, {name} won {rate.mean:.0%} of the blind comparisons (95% interval "
            f"{rate.low:.0%} to {rate.high:.0%}; {self}; a tie is half a win). {meaning}"
        )


def win_rate(
    base: Sequence[Output], run: Sequence[Output], ask: Ask, rubric: str, both_orders: bool = True
) -> WinRate:
    """Several answers to one prompt are paired off in order.

    A person would recognise a pair the second time, so is asked in one order, drawn at random.
    """
    ours, theirs = by_prompt(run), by_prompt(base)
    pairs = [
        (key, *pair)
        for key in sorted(ours.keys() & theirs.keys())
        for pair in zip(ours[key], theirs[key], strict=False)
    ]
    requests = [_requests(new, old, rubric, both_orders) for _, new, old in pairs]
    replies = iter(ask([request for own in requests for request in own.values()]))
    points: dict[str, list[float]] = defaultdict(list)
    unjudged: Counter[str] = Counter()
    for (key, _, _), own in zip(pairs, requests, strict=True):
        verdicts = {is_first: next(replies) for is_first in own}
        if (point := _point(verdicts)) is not None:
            points[key].append(point)
        elif any(one.failure and not one.is_outage for one in verdicts.values()):
            unjudged[key] += 1
    judged = [point for of_prompt in points.values() for point in of_prompt]
    rate = share_interval(map(fmean, points.values()))
    if rate and unjudged:
        # Either answer may have broken the judge, so allow for either side losing all of these.
        keys = sorted({*points, *unjudged})
        for point in (0.0, 1.0):
            bound = (
                share_interval(fmean(points[key] + [point] * unjudged[key]) for key in keys) or rate
            )
            rate = rate.including(bound.high if point else bound.low)
    wins, ties, losses = map(judged.count, (1.0, 0.5, 0.0))
    return WinRate(rate, wins, ties, losses, len(pairs) - len(judged), requests.count({}))


def _requests(new: Output, old: Output, rubric: str, both_orders: bool) -> dict[bool, Request]:
    """Keyed by whether the new answer comes first. Empty for equal answers, which tie."""
    texts = [new.completion.strip(), old.completion.strip()]
    if texts[0] == texts[1]:
        return {}
    context = Answer(new.prompt, "", {"gold": new.gold}, images=new.images)
    first, second = (request_about(context, "pair", rubric, t) for t in (texts, texts[::-1]))
    if both_orders:
        return {True: first, False: second}
    return {True: first} if first.id < second.id else {False: second}


def _point(replies: Mapping[bool, Reply]) -> float | None:
    """1 for a win, 0.5 for a tie, 0 for a loss. Asking in both orders cancels position bias."""
    if any(reply.failure for reply in replies.values()):
        return None
    lead = sum((r.scores[0] - 0.5) * (1 if is_first else -1) for is_first, r in replies.items())
    return 0.5 if abs(lead) < TIE_MARGIN else float(lead > 0)
