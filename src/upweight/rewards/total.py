"""The weighted sum of several rewards, with an account of their failures."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from upweight.cache import Cache, digest
from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.rewards.base import Bounds, Failure, Reward, finite, token_rewards
from upweight.rewards.catalog import build, check_rewards, loads_model
from upweight.settings.rewards import RewardSpec

logger = logging.getLogger(__name__)

RECENT_ANSWERS = 200


class RewardFailure(UserError):
    """Too many answers could not be scored."""


@dataclass(frozen=True, slots=True)
class Score:
    total: float | None
    """The weighted sum of the trained components. None if one failed, or none is trained."""
    components: dict[str, float | None]
    """Every reward's own score, unweighted."""
    by_token: Sequence[float] = ()
    """The part of the total that trained rewards gave to single tokens, if any did."""


class Component(NamedTuple):
    name: str
    spec: RewardSpec
    reward: Reward


class _Scored(NamedTuple):
    value: float
    by_token: Sequence[float] = ()


class Rewards:
    def __init__(self, components: Sequence[Component]) -> None:
        self._components = components
        self._weights = {name: spec.weight for name, spec, _ in components if spec.train}
        self.names = [component.name for component in components]
        self.trained = list(self._weights)
        self.calls = 0
        """Answers given to `score`."""
        self.failures = 0
        """Answers on which at least one reward failed."""
        self.failures_by_name: Counter[str] = Counter()
        self._recently_failed: list[bool] = []
        self._reasons: dict[str, str] = {}
        self._last_reason = ""

    @property
    def bounds(self) -> Bounds | None:
        """The total's range, if every trained reward has one."""
        low = high = 0.0
        for _, spec, reward in self._components:
            if spec.train:
                if reward.bounds is None:
                    return None
                ends = [spec.weight * end for end in reward.bounds]
                low, high = low + min(ends), high + max(ends)
        return (low, high) if self.trained else None

    @property
    def fingerprint(self) -> str:
        """A key for everything that the scores depend on."""
        return digest([(c.spec.model_dump(), c.reward.fingerprint) for c in self._components])

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        if not answers:
            return []
        columns = {c.name: self._score_component(c, answers) for c in self._components}
        rows = [{name: columns[name][i] for name in columns} for i in range(len(answers))]
        scores = [self._combine(row) for row in rows]
        self.calls += len(answers)
        self.failures += sum(None in row.values() for row in rows)
        self._recently_failed += [bool(self.trained) and s.total is None for s in scores]
        del self._recently_failed[: -max(RECENT_ANSWERS, len(answers))]
        return scores

    def require_healthy(self, max_share: float) -> None:
        """Raise if a trained reward failed on more than this share of the latest answers."""
        failed, recent = sum(self._recently_failed), len(self._recently_failed)
        if failed > max_share * recent:
            raise RewardFailure(
                f"{failed} of the last {recent} answers could not be scored, more than the "
                f"{max_share:.0%} allowed. Last failure: {self._last_reason}. "
                "Mend the reward, or raise --max-reward-failures."
            )

    def _combine(self, row: dict[str, _Scored | None]) -> Score:
        values = {name: None if scored is None else scored.value for name, scored in row.items()}
        placed = [
            [weight * reward for reward in scored.by_token]
            for name, weight in self._weights.items()
            if (scored := row[name]) and scored.by_token
        ]
        return Score(self._total(values), values, tuple(map(sum, zip(*placed, strict=True))))

    def _total(self, row: dict[str, float | None]) -> float | None:
        total = 0.0
        for name, weight in self._weights.items():
            value = row[name]
            if value is None:
                return None
            total += weight * value
        return finite(total) if self.trained else None

    def _score_component(
        self, component: Component, answers: Sequence[Answer]
    ) -> list[_Scored | None]:
        outcomes = _attempt(component, answers)
        if reasons := [outcome.reason for outcome in outcomes if isinstance(outcome, Failure)]:
            self._record(component.name, reasons)
        return [None if isinstance(outcome, Failure) else outcome for outcome in outcomes]

    def _record(self, name: str, reasons: list[str]) -> None:
        before = self.failures_by_name[name]
        self.failures_by_name[name] = count = before + len(reasons)
        reason = reasons[-1]
        # A reason that keeps recurring is repeated only as its count doubles.
        if reason != self._reasons.get(name) or count.bit_length() > before.bit_length():
            logger.warning("Reward %s %s. Answers left out so far: %d.", name, reason, count)
        self._reasons[name] = reason
        if name in self._weights:
            self._last_reason = f"{name} {reason}"


def _attempt(component: Component, answers: Sequence[Answer]) -> list[_Scored | Failure]:
    try:
        values = component.reward.score(answers)
    except UserError:
        raise
    except Exception as error:
        if len(answers) == 1:
            return [Failure(f"raised {error!r}")]
        # One bad answer must not cost the others their scores.
        logger.debug("Reward %s raised on a batch.", component.name, exc_info=True)
        return [outcome for answer in answers for outcome in _attempt(component, [answer])]
    return list(map(_outcome, values, answers))


def _outcome(value: Any, answer: Answer) -> _Scored | Failure:
    if isinstance(value, Failure):
        return value
    if tokens := token_rewards(value, answer):
        return _Scored(sum(tokens), tokens)
    number = finite(value)
    return Failure(f"returned {value!r:.80}") if number is None else _Scored(number)


def load_rewards(
    specs: Sequence[RewardSpec], *, corpus: Sequence[str] = (), cache: Cache, device: str = "auto"
) -> Rewards:
    """Load the rewards. `corpus` holds the training answers, on which tfidf is fitted."""
    check_rewards(specs)
    named = by_unique_name(specs)
    # Models come last, so that a mistake in another reward shows at once.
    order = sorted(named, key=lambda name: loads_model(named[name]))
    built = {name: build(named[name], corpus, cache, device) for name in order}
    return Rewards([Component(name, spec, built[name]) for name, spec in named.items()])


def by_unique_name(specs: Sequence[RewardSpec]) -> dict[str, RewardSpec]:
    named: dict[str, RewardSpec] = {}
    for spec in specs:
        name, count = spec.name, 1
        while name in named:
            count += 1
            name = f"{spec.name}_{count}"
        named[name] = spec
    return named
