"""The forward pass of a policy in training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Parameter

from upweight.data.records import Group
from upweight.engine.kernels.transfer import upload
from upweight.losses.batch import Batch
from upweight.losses.importance import importance_weighted
from upweight.losses.policy_gradient import sampling_metrics
from upweight.losses.records import Loss, LossFunction, Mean
from upweight.models.critic import Critic
from upweight.models.layers.adapters import trainable
from upweight.models.policy import Policy, Scores, padded
from upweight.models.reference import Reference
from upweight.models.storage.saving import save_policy
from upweight.sampling.generator import Generator, LocalGenerator
from upweight.settings.train import TrainSettings
from upweight.training.experience import Experience, collate, loss_mask
from upweight.training.loader import Update


@dataclass(eq=False)
class PolicyLearner:
    """Runs the models on experience and takes the loss, the same way for every method."""

    policy: Policy
    reference: Reference
    generator: Generator
    critic: Critic | None
    teacher: Policy | None
    settings: TrainSettings
    temperature: float
    exact_kl: bool
    """Whether each pass runs the reference too, for the KL over the whole vocabulary."""

    def __post_init__(self) -> None:
        self.model, self.hardware = self.policy.model, self.policy.hardware
        self._shared_head = self.critic.head if self.critic and self.critic.shared else None
        self._max_tokens = self.policy.codec.settings.completion_limit

    def parameters(self) -> dict[str, Parameter]:
        return trainable(self.model) | (self.critic.parameters() if self.critic else {})

    def micro_batches(self, groups: Sequence[Group]) -> list[list[int]]:
        return self.policy.micro_batches(groups)

    def loss(self, items: Sequence[Experience], update: Update, loss: LossFunction) -> Loss:
        if update.skipped and update.on_policy and not torch.is_grad_enabled():
            # These very weights sampled the items, so their log-probs need no forward pass.
            batch = self._batch_of(items, [item.sampled_logprobs for item in items], update)
            return loss(batch).with_metrics(sampling_metrics(batch, on_policy=False))
        scores, weights = self._scores([item.group for item in items]), dict[str, Mean]()
        batch = collate(items, scores, update, self._max_tokens)
        if self.teacher:
            batch = replace(batch, kl=None, teacher_kl=scores.kl)
        if self.settings.samples_off_policy and batch.sampled_logprobs is not None:
            batch, weights = importance_weighted(batch, self.settings.importance_cap)
        found = loss(batch)
        if scores.router_loss is not None:
            # A mean over the update's tokens, whichever count the method's loss is divided by.
            share = 1 if found.per == "token" else update.examples / update.tokens
            metrics = {"loss/router": Mean.of(scores.router_loss, scores.mask)}
            weight = self.settings.router_aux_loss_coef * share
            found += Loss(scores.router_loss.sum(), metrics) * weight
        return found.with_metrics(sampling_metrics(batch, update.on_policy) | weights)

    @torch.no_grad()
    def held_out_batch(self, update: Update) -> Batch:
        """All its items at once, from passes without gradients."""
        logprobs = self.policy.host_logprobs([item.group for item in update.items])
        return self._batch_of(update.items, logprobs, update)

    @contextmanager
    def reference_generator(self) -> Iterator[Generator]:
        """Samples from the reference. The policy must not be used meanwhile."""
        with self.reference.active() as reference:
            yield self.generator if reference is self.policy else LocalGenerator(reference)

    def pinned_steps(self) -> set[int]:
        return {self.reference.step or 0}

    def save(self, folder: Path) -> None:
        save_policy(self.model, self.policy.codec, folder)
        if self.critic:
            self.critic.save(folder)

    def _scores(self, groups: Sequence[Group]) -> Scores:
        other_states, with_entropy = None, bool(self.settings.entropy_weight)
        if self.exact_kl:
            with self.reference.active() as reference:
                other_states = reference.states(groups)
        elif self.teacher:
            with torch.no_grad():
                other_states = self.teacher.states(groups)
        head = self._shared_head
        scores = self.policy.score(groups, self.temperature, other_states, head, with_entropy)
        if self.critic and not head:
            return replace(scores, values=self.critic.values(groups))
        return scores

    def _batch_of(
        self, items: Sequence[Experience], logprobs: list[Tensor], update: Update
    ) -> Batch:
        rows = padded(torch.cat(logprobs), [item.group for item in items])
        scores = Scores(*upload([rows, loss_mask(items)], self.hardware.device))
        return collate(items, scores, update, self._max_tokens)
