"""An answer that makes a reward fail gets the worst score, so that failing never pays."""

from collections.abc import Sequence
from dataclasses import replace

from upweight.rewards.base import Bounds, Score
from upweight.rewards.outcomes import Component

Ranges = dict[str, list[float]]
"""The lowest and highest score so far, by reward. Zero is always within the range."""

_TOTAL, _RETURN = ",total", ",return"
"""Two further keys of `Ranges`. The return is the total with each sentence's credit in it."""


def with_worst(
    scores: Sequence[Score],
    seen: Ranges,
    components: Sequence[Component],
    bounds: Bounds | None,
    for_training: bool,
) -> list[Score]:
    """Widens `seen` by these scores. The worst is the bad end of the bounds, or else of `seen`."""
    for score in scores:
        values = {**score.components, _TOTAL: score.total}
        if score.total is not None:
            credit = sum(sentence.credit for sentence in score.sentences)
            values[_RETURN] = score.total - score.sentence_part + credit
        for name, value in values.items():
            if value is not None:
                low, high = seen.get(name, (0.0, 0.0))
                seen[name] = [min(low, value), max(high, value)]

    def worst(name: str, declared: Bounds | None, is_penalty: bool = False) -> float | None:
        """None for a reward that has never given a score: the fault is then its own."""
        return (declared or seen[name])[is_penalty] if name in seen else None

    total, lowest_return = worst(_TOTAL, bounds), worst(_RETURN, None)
    if for_training and not bounds and seen.get(_TOTAL) == [0, 0]:
        total = -1.0  # Zero may be the best score, and a tie would discourage nothing.
    own = {one.name: worst(one.name, one.reward.bounds, one.spec.weight < 0) for one in components}

    def filled(score: Score) -> Score:
        caused = {name: own[name] for name, why in score.failures.items() if why == "answer"}
        score = replace(score, components=score.components | caused)
        if score.cause != "answer" or total is None or lowest_return is None:
            return score
        # Poor sentences earn a negative credit online, and a failure must not beat them.
        part = max(total - lowest_return, 0.0)
        return replace(score, total=total, by_token=(), sentences=(), sentence_part=part)

    return [filled(score) if score.failures else score for score in scores]
