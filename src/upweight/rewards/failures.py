"""Counting the answers that could not be scored, and stopping when they are too many."""

import logging
from collections import Counter
from collections.abc import Sequence

from upweight.errors import UserError
from upweight.rewards.base import Cause, Failure
from upweight.runtime.terminal import counted

RECENT_ANSWERS = 200

log = logging.getLogger(__name__)


class RewardFailure(UserError):
    """Too many answers could not be scored."""


class FailureLog:
    """Warns of each reward's failures, and remembers which of the latest answers got no total."""

    def __init__(self, trained: Sequence[str], max_share: float) -> None:
        self._trained, self._max_share = trained, max_share
        self._counts: Counter[str] = Counter()
        self._reasons: dict[str, str] = {}
        self._last_reason = ""
        self._recent: list[Cause | None] = []
        self._has_scored = False

    def add(self, name: str, failures: Sequence[Failure]) -> None:
        before, reason = self._counts[name], failures[-1].reason
        self._counts[name] = count = before + len(failures)
        # A reason that keeps recurring is repeated only as its count doubles.
        if reason != self._reasons.get(name) or count.bit_length() > before.bit_length():
            log.warning("Reward %s %s. Failures so far: %d.", name, reason, count)
        self._reasons[name] = reason
        if name in self._trained:
            self._last_reason = f"{name} {reason}"

    def add_answers(self, causes: Sequence[Cause | None]) -> None:
        """Why each answer of a batch got no total, or None where it got one."""
        self._recent = [*self._recent, *causes][-max(RECENT_ANSWERS, len(causes)) :]
        self._has_scored |= None in causes

    def require_healthy(self, excused: int = 0) -> None:
        """`excused` failures are forgotten, since a model under evaluation caused them."""
        for _ in range(min(excused, self._recent.count("answer"))):
            self._recent.remove("answer")
        # Prompts that cannot be scored count only if the rewards have never scored any other.
        causes: list[Cause | None] = [one for one in self._recent if one != "prompt"]
        if not (causes or self._has_scored) and len(self._recent) >= RECENT_ANSWERS:
            causes = self._recent
        failed = sum(map(bool, causes))
        if failed > self._max_share * len(causes):
            raise RewardFailure(
                f"{failed:,} of the last {counted(len(causes), 'answer')} could not be scored, "
                f"more than the {self._max_share:.0%} allowed. Last failure: {self._last_reason}. "
                "Mend the reward, or raise --max-reward-failures."
            )
