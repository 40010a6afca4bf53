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
                "learn. Check the rewards with `upweight inspect`, or use --method nll."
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
        scores = self.policy.score([draw.group for draw in items])
        cached = [draw.reference_logprobs for draw in items if draw.reference_logprobs is not None]
        return self._loss(scores.logprobs, cached, [draw.token_weights for draw in items])

    @torch.no_grad()
    def measure(self, split: HeldOut) -> Measured:
        """Below 0 if the policy has moved towards the better of these answers, and not too far."""
        if self.rounds.count or not (answers := self.answers[split]):
            return Measured()
        groups, advantages = [answer.group for answer in answers], self.weights[split]
        loss = self._loss(
            self.padded(self.policy.logprobs(groups)),
            self.reference.cached_logprobs(groups, self.job.cache),
            list(map(torch.tensor, map(self.token_weights, answers, advantages))),
        )
        self.reference.release()
        return Measured({"regression_loss": loss.total.item() / len(answers)})

    def _loss(
        self, logprobs: Tensor, reference: Sequence[Tensor], advantages: Sequence[Tensor]
    ) -> Loss:
        mask = self.padded([torch.ones_like(row, dtype=torch.bool) for row in advantages])
        kl_weight = self.settings.kl_weight or 0.0
        return advantage_regression_loss(
            logprobs, self.padded(reference), mask, self.padded(advantages), kl_weight
        )
