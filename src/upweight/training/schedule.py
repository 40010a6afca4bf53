"""How many updates a run makes, and when it validates."""

import math
from dataclasses import dataclass

from upweight.settings.run import BudgetSettings
from upweight.training.order import shuffled_batch


@dataclass
class Schedule:
    """A run's budget in updates, once `plan` has been told how much data there is."""

    budget: BudgetSettings
    seed: int
    fewest_steps: int = 1
    total_steps: int = 0
    eval_every: int = 0
    steps_per_epoch: int = 1

    def plan(self, examples: int, passes_each: int = 1, share: float = 1.0) -> int:
        """Returns the number of updates. `share` scales it, and the interval of validations."""
        budget = self.budget
        self.steps_per_epoch = max(math.ceil(examples / budget.batch_size) * passes_each, 1)
        by_epochs = math.ceil(_rounded((budget.epochs or 1) * self.steps_per_epoch))
        self.total_steps = _scaled(budget.steps or max(by_epochs, self.fewest_steps), share)
        spread = math.ceil(self.total_steps / budget.validations)
        self.eval_every = _scaled(budget.eval_every, share) if budget.eval_every else spread
        return self.total_steps

    def rows(self, count: int, step: int) -> list[int]:
        """The batch of this step, in shuffled passes over `count` rows."""
        return shuffled_batch(count, self.budget.batch_size, self.seed, step)


def _scaled(steps: int, share: float) -> int:
    return max(1, math.floor(_rounded(steps * share)))


def _rounded(steps: float) -> float:
    """100 * 0.29 falls just short of 29, and 25 * 0.28 just beyond 7."""
    return round(steps, 9)
