"""The log-ratios of held-out rated answers, from which agreement is measured."""

from collections.abc import Container, Sequence
from functools import cached_property

import torch

from upweight.data.records import Example, Group, Place
from upweight.data.splits import HeldOut, Splits, has_ratings
from upweight.data.tokenizing.codec import tokenize
from upweight.evaluation.agreement import RatedPairs, can_show_agreement
from upweight.evaluation.trained_prompts import is_among
from upweight.models.policy import Policy
from upweight.models.reference import Reference
from upweight.runtime.cache import Cache
from upweight.training.rounding import answer_errors


class RatedAnswers:
    """One split's rated answers. `start` is the starting model, whatever the loss's reference."""

    def __init__(
        self, examples: Sequence[Example], policy: Policy, start: Reference, cache: Cache
    ) -> None:
        self._policy, self._start, self._cache = policy, start, cache
        self._all = [group.split() for group in tokenize(policy.codec, examples).groups]
        lengths = [[sum(one.loss_mask) for one in own] for own in self._all]
        self.pairs = RatedPairs(examples, lengths)

    @torch.no_grad()
    def log_ratios(self) -> dict[Place, float]:
        """By how much each answer's log-prob has risen since the start: 0 if within rounding."""
        now = [row.sum().item() for row in self._policy.host_logprobs(self._groups)]
        lengths = torch.tensor([sum(group.loss_mask) for group in self._groups])
        errors = answer_errors(lengths, self._policy.hardware.dtype).tolist()
        rows = zip(self.pairs.answers, now, self._at_start, errors, strict=True)
        return {place: (new - old) * (abs(new - old) > error) for place, new, old, error in rows}

    @property
    def _groups(self) -> list[Group]:
        return [self._all[example][place] for example, place in self.pairs.answers]

    @cached_property
    def _at_start(self) -> list[float]:
        logprobs = self._start.cached_logprobs(self._groups, self._cache)
        self._start.release()
        return [row.sum().item() for row in logprobs]


def rated_splits(
    splits: Splits,
    trained: Container[bytes],
    policy: Policy,
    start: Reference,
    cache: Cache,
    selects: bool,
) -> dict[HeldOut, RatedAnswers]:
    """Without the prompts that were `trained` on, whose ratings a model could know by heart.

    Unless agreement `selects` the model, a split is left out where it would have no power.
    """
    rated = {}
    for split, examples in splits.held_out.items():
        new = [one for one in examples if not is_among(one, trained)]
        if has_ratings(new) if selects else can_show_agreement(new):
            rated[split] = RatedAnswers(new, policy, start, cache)
    return {split: one for split, one in rated.items() if one.pairs.ignoring_length().answers}
