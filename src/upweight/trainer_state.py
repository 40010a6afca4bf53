"""How far a run has come."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Callback = Callable[[dict[str, Any]], object]
"""Gets each row of metrics.jsonl. Returning True ends the run there, with its verdict."""


@dataclass
class TrainerState:
    """What the loop keeps track of, and reward functions see. Names follow TRL's."""

    global_step: int = 0
    """The updates made so far."""
    max_steps: int = 0
    """The updates planned. 0 until an offline method has weighed its answers."""
    epoch: float = 0.0
    """The passes over the data so far."""
    log_history: list[dict[str, Any]] = field(default_factory=list)
    """The rows of metrics.jsonl so far."""
    best_step: int = 0
    best_score: float | None = None
    """What a later model must beat: the best validation metric, negated if lower is better."""
    start_scores: dict[str, float] = field(default_factory=dict)
    """The starting model's validation metric on each prompt, signed in the same way."""
    seconds: float = 0.0
    validated_step: int | None = None
    skipped: int = 0
    """The updates left out because their gradient was not finite."""
    skipped_streak: int = 0
    unmoved_steps: int = 0
    """The updates at the start of the run that left the weights as they were."""
    stopped: bool = False
    """Whether a callback ended the run before `max_steps`."""


def seconds_left(step: int, max_steps: int, seconds: float) -> float | None:
    """At the pace so far, validations included."""
    return seconds / step * (max_steps - step) if step else None
