"""`a_reg`: learn from every logged answer, the bad ones too."""

import logging
import math
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from upweight.data.splits import HeldOut
from upweight.errors import UserError
from upweight.evaluation.summary import AdvantageStats
from upweight.losses.records import Loss
from upweight.losses.regression import advantage_regression_loss
from upweight.methods.base import Measured
from upweight.methods.logs import LoggedAnswer
from upweight.methods.offline import Draw, Offline
from upweight.training.order import shuffled_batch

log = logging.getLogger(__name__)


class Regression(Offline):
    selects_on = "regression_loss"

    def plan_draws(self) -> tuple[int, float]:
        advantages = self.weights["train"]
        rows = zip(self.answers["train"], advantages, strict=True)
        # Measured in their own spread, they let one --kl-weight suit rewards of any scale.
        spread = math.sqrt(fmean(answer.mean_square(advantage) for answer, advantage in rows))
        if not spread and not self.rounds.count:
            raise UserError(
                "No answer's reward differs from its prompt's baseline, so there is nothing to "
                "learn. If these are the right answers, imitate them with --method nll, or have "
                "the --reward score the model's own with --rounds 4."
            )
        if not spread:
            log.warning("No answer is better than another so far. Try more --samples.")
        self._spread = spread or 1.0
        self.advantage_stats = AdvantageStats.of(advantages)
        return len(advantages), 1.0

    def rows_at(self, step: int) -> tuple[list[int], int]:
        step -= self.rounds.steps(self.total_steps).start
        count, settings = len(self.answers["train"]), self.settings
        rows = shuffled_batch(count, settings.batch_size, settings.seed, step)
        return rows, len(rows)

    def token_weights(self, answer: LoggedAnswer, weight: float) -> list[float]:
        return [advantage / self._spread for advantage in answer.signed_weights(weight)]

    def loss(self, items: Sequence[Draw]) -> Loss:
        return self._loss(items, self.policy.score([draw.group for draw in items]).logprobs)

    @torch.no_grad()
    def measure(self, split: HeldOut) -> Measured:
        """Below 0 if the policy has moved towards the better of these answers, and not too far."""
        if not (groups := [answer.group for answer in self.answers[split]]):
            return Measured()
        reference = self.reference.cached_logprobs(groups, self.job.cache)
        self.reference.release()
        draws = [self.draw(split, row, logprobs) for row, logprobs in enumerate(reference)]
        loss = self._loss(draws, self.padded(self.policy.logprobs(groups)))
        return Measured({"regression_loss": loss.total.item() / len(draws)})

    def _loss(self, draws: Sequence[Draw], logprobs: Tensor) -> Loss:
        cached = [draw.reference_logprobs for draw in draws if draw.reference_logprobs is not None]
        return advantage_regression_loss(
            logprobs,
            self.padded(cached),
            self.padded([torch.ones_like(row, dtype=torch.bool) for row in cached]),
            self.padded([draw.token_weights for draw in draws]),
            self.padded([torch.tensor(draw.answer.sentence_numbers()) for draw in draws]),
            self.settings.kl_weight or 0.0,
        )
