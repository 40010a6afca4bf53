"""A policy in training, with its reference, its generator and any critic."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.nn import Parameter

from upweight.data.records import Example, Group
from upweight.data.splits import Splits
from upweight.data.tokenizing.codec import TextCodec
from upweight.engine.kernels.transfer import upload
from upweight.losses.batch import Batch, Values
from upweight.losses.importance import importance_weighted
from upweight.losses.policy_gradient import sampling_metrics
from upweight.losses.records import Loss, LossFunction, Mean
from upweight.models.build import build_policy
from upweight.models.critic import Critic, CriticModelSettings
from upweight.models.layers.adapters import trainable
from upweight.models.layers.written_tokens import tokenize_once
from upweight.models.policy import Policy, Scores, padded
from upweight.models.reference import Reference
from upweight.models.storage.saving import save_policy
from upweight.models.storage.source import ModelSource
from upweight.rewards.total import Rewards
from upweight.run import Run
from upweight.runtime.cache import Cache
from upweight.runtime.processes import on_first
from upweight.sampling.answers import sampling_params
from upweight.sampling.episodes.runner import EpisodeRunner
from upweight.sampling.generator import Generator, LocalGenerator
from upweight.settings.serving import GeneratorSettings
from upweight.settings.train import TrainSettings
from upweight.training.checkpoints import Checkpoints
from upweight.training.collector import Collector
from upweight.training.companions import load_companion, require_positions
from upweight.training.experience import Experience
from upweight.training.generators import open_generator
from upweight.training.loader import Update
from upweight.training.rollout_log import RolloutLog

_BY_TOKEN = (
    *("advantages", "sampled_logprobs", "old_logprobs", "reference_logprobs", "teacher_logprobs"),
    *("values", "returns", "sentences"),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ForwardOptions:
    """How a forward pass scores, and what it computes beside the log-probs."""

    temperature: float = 1.0
    exact_kl: bool = False
    entropy: bool = False
    router_aux_loss_coef: float = 0.0
    importance_cap: float | None = None
    """If given, sampled tokens are weighted for the gap between the policy and their sampler."""


class PolicyLearner:
    """Turns experience into a `Batch`, the same way for every method."""

    def __init__(
        self,
        policy: Policy,
        reference: Reference,
        forward: ForwardOptions,
        generator: Generator,
        critic: Critic | None = None,
        teacher: Policy | None = None,
    ) -> None:
        self.policy, self.reference, self.generator = policy, reference, generator
        self.critic, self.teacher = critic, teacher
        self.model, self.hardware = policy.model, policy.hardware
        self._forward = forward
        self._shared_head = critic.head if critic and critic.shared else None

    @classmethod
    def load(
        cls,
        model: ModelSource,
        settings: TrainSettings,
        splits: Splits,
        cache: Cache,
        temperature: float = 1.0,
        exact_kl: bool = False,
        with_critic: bool = False,
    ) -> Self:
        checkpoints, examples = Checkpoints.of_run(settings.out), splits.train
        has_begun = on_first(lambda: Run.at(settings.out).begun)
        resumed = checkpoints.weight_shapes() if has_begun else None
        if settings.samples and not settings.rounds:  # The data's own answers are not trained on.
            examples = [replace(e, completions=()) if e.completions else e for e in examples]
        policy = build_policy(model, settings, settings, settings, cache, examples, resumed)
        # Up front, since a resumed rollout's prompts hold only the ids of their images.
        for examples in splits.by_name.values():
            policy.codec.meet(examples)
        separate = None
        if settings.reference:
            separate = partial(load_companion, policy, settings, settings.reference)
        reference, others = Reference(policy, checkpoints.weights, separate), {}
        if separate:
            with reference.active() as loaded:  # Some methods would first need it after training.
                others["reference"] = loaded
        teacher = None
        if settings.local_teacher:
            teacher = load_companion(policy, settings, settings.local_teacher)
            others["teacher"] = teacher
        critic_settings = settings.part(CriticModelSettings)
        critic = Critic.starting_from(policy, critic_settings) if with_critic else None
        if critic:
            others["critic"] = critic.backbone
        if not has_begun:  # A run that has begun can no longer change its limits.
            require_positions(policy, others, settings, splits)
        generator = open_generator(
            policy,
            settings.part(GeneratorSettings),
            Path(settings.out, "checkpoints", "served").expanduser(),
            critic.head if critic and critic.shared else None,
            beside_training=bool(settings.max_staleness) and settings.has_episodes,
        )
        forward = ForwardOptions(
            temperature,
            exact_kl,
            bool(settings.entropy_weight),
            settings.router_aux_loss_coef,
            settings.importance_cap if settings.samples_off_policy else None,
        )
        return cls(policy, reference, forward, generator, critic, teacher)

    def parameters(self) -> dict[str, Parameter]:
        return trainable(self.model) | (self.critic.parameters() if self.critic else {})

    def micro_batches(self, groups: Sequence[Group]) -> list[list[int]]:
        return self.policy.micro_batches(groups)

    def loss(self, items: Sequence[Experience], update: Update, loss: LossFunction) -> Loss:
        groups, reference_states = [item.group for item in items], None
        if update.skipped and update.on_policy and not torch.is_grad_enabled():
            return self._loss_as_sampled(items, update, loss)
        if self._forward.exact_kl:
            with self.reference.active() as reference:
                reference_states = reference.states(groups)
        elif self.teacher:
            with torch.no_grad():
                reference_states = self.teacher.states(groups)
        scores = self.policy.score(
            groups,
            self._forward.temperature,
            reference_states,
            self._shared_head,
            self._forward.entropy,
        )
        if self.critic and not self._shared_head:
            scores = replace(scores, values=self.critic.values(groups))
        batch, weights = self._collate(items, scores, update), dict[str, Mean]()
        if self._forward.importance_cap and batch.sampled_logprobs is not None:
            batch, weights = importance_weighted(batch, self._forward.importance_cap)
        found = loss(batch)
        if scores.router_loss is not None:
            # A mean over the update's tokens, whichever count the method's loss is divided by.
            share = 1 if found.per == "token" else update.examples / update.tokens
            metrics = {"loss/router": Mean.of(scores.router_loss, scores.mask)}
            weight = self._forward.router_aux_loss_coef * share
            found += Loss(scores.router_loss.sum(), metrics) * weight
        return replace(
            found, metrics={**found.metrics, **sampling_metrics(batch, update.on_policy), **weights}
        )

    @torch.no_grad()
    def held_out_batch(self, update: Update) -> Batch:
        """All its items at once, from passes without gradients."""
        groups = [item.group for item in update.items]
        logprobs = padded(torch.cat(self.policy.host_logprobs(groups)), groups)
        scores = Scores(*upload([logprobs, _mask(update.items)], self.hardware.device))
        return self._collate(update.items, scores, update)

    @contextmanager
    def reference_generator(self) -> Iterator[Generator]:
        """Samples from the reference. The policy must not be used meanwhile."""
        with self.reference.active() as reference:
            yield self.generator if reference is self.policy else LocalGenerator(reference)

    def collector(self, settings: TrainSettings, splits: Splits, rewards: Rewards) -> Collector:
        params = sampling_params(self.policy, settings, settings.temperature, settings.samples or 1)
        episodes = EpisodeRunner.of(settings, self.policy.codec) if settings.samples else None
        run = Run.at(settings.out)
        # Episodes are always kept, and those of rounds are already in sampled.jsonl.
        is_kept = settings.keep_rollouts or (episodes and not settings.rounds)
        kept = RolloutLog(run.episodes if episodes else run.rollouts) if is_kept else None
        return Collector(
            self.generator, rewards, splits.train, params, settings.seed, episodes, kept
        )

    def pinned_steps(self) -> set[int]:
        return {self.reference.step or 0}

    def save(self, folder: Path) -> None:
        save_policy(self.model, self.policy.codec, folder)
        if self.critic:
            self.critic.save(folder)

    def _loss_as_sampled(
        self, items: Sequence[Experience], update: Update, loss: LossFunction
    ) -> Loss:
        """With the weights that sampled the items, their log-probs need no forward pass."""
        logprobs = padded(torch.cat([i.sampled_logprobs for i in items]), [i.group for i in items])
        scores = Scores(*upload([logprobs, _mask(items)], self.hardware.device))
        found = loss(batch := self._collate(items, scores, update))
        # No gap to the sampler has been measured, so none is reported.
        return replace(found, metrics={**found.metrics, **sampling_metrics(batch, on_policy=False)})

    def _collate(self, items: Sequence[Experience], scores: Scores, update: Update) -> Batch:
        groups, mask = [item.group for item in items], scores.mask
        known = _columns(items, mask.device)
        advantages, sampled = known.get("advantages"), known.get("sampled_logprobs")
        old_values, returns, values = known.get("values"), known.get("returns"), None
        if scores.values is not None and old_values is not None and returns is not None:
            values = Values(scores.values, old_values, returns)
        # Until the first update, any gap to the sampler's log-probs is only rounding, which in
        # bf16 would add up to a clipped ratio over a long completion.
        old = known.get("old_logprobs", sampled)
        old = scores.logprobs.detach() if update.on_policy or old is None else old
        return Batch(
            logprobs=scores.logprobs,
            mask=mask,
            advantages=mask.float() if advantages is None else advantages,
            old_logprobs=old,
            sampled_logprobs=sampled,
            reference_logprobs=known.get("reference_logprobs"),
            kl=None if self.teacher else scores.kl,
            teacher_kl=scores.kl if self.teacher else None,
            teacher_logprobs=known.get("teacher_logprobs"),
            entropy=scores.entropy,
            values=values,
            sentences=known.get("sentences"),
            rewards=known.get("rewards"),
            labels=known.get("labels"),
            group_sizes=[len(group.completions) for group in groups],
            mismatched_kl=update.mismatched_kl,
            max_tokens=self.policy.codec.settings.completion_limit,
        )


def _columns(items: Sequence[Experience], device: torch.device) -> dict[str, Tensor]:
    """The fields that every item knows, in a `Batch`'s shapes and copied together."""
    groups, mask = [item.group for item in items], _mask(items)
    known = {}
    for name in (*_BY_TOKEN, "rewards", "labels"):
        parts = [getattr(item, name) for item in items]
        if all(map(len, parts)):
            flat = torch.cat(parts)
            known[name] = padded(flat, groups).where(mask, 0) if name in _BY_TOKEN else flat
    return dict(zip(known, upload(list(known.values()), device), strict=True))


def _mask(items: Sequence[Experience]) -> Tensor:
    return padded(torch.cat([item.mask for item in items]), [item.group for item in items])


def tokenized(codec: TextCodec, examples: Sequence[Example], announce: bool) -> Sequence[Group]:
    found = tokenize_once(codec, examples)
    if announce and (found.cut_prompts or found.cut_completions):
        message = (
            "Cut %d prompts and %d answers to --max-prompt-tokens and --max-completion-tokens."
        )
        log.info(message, found.cut_prompts, found.cut_completions)
    return found.groups
