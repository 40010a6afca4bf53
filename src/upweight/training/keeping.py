"""--keep: holding the model to its old answers on other prompts, and measuring its drift."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from upweight.data.records import Example, Group
from upweight.data.splits import hold_out
from upweight.engine.sampler import SamplingParams
from upweight.errors import UserError
from upweight.evaluation.records import Output
from upweight.losses.batch import Batch
from upweight.losses.records import Loss, Mean
from upweight.models.policy import Policy
from upweight.models.reference import Reference
from upweight.runtime.terminal import counted, inflected
from upweight.training.evaluator import exact_kl
from upweight.training.experience import Experience
from upweight.training.learner import PolicyLearner
from upweight.training.loader import Update
from upweight.training.order import shuffled_batch

_MOST_HELD, _MOST_MEASURED, _MOST_TOKENS = 512, 32, 64

log = logging.getLogger(__name__)


class Keeper:
    """Adds to each update the KL from the starting model, on how that answered a few prompts.

    A fifth of the prompts are never trained on, so the drift speaks for prompts like them.
    """

    def __init__(
        self, learner: PolicyLearner, start: Reference, examples: Sequence[Example]
    ) -> None:
        settings, self._codec = learner.settings, learner.policy.codec
        self.weight, self._seed = settings.keep_weight, settings.seed
        self.learner = replace(
            learner, reference=start, critic=None, teacher=None, temperature=1.0, exact_kl=True
        )
        self._batch_size = max(settings.batch_size // 4, 2)
        self._params = SamplingParams(min(settings.completion_limit, _MOST_TOKENS))
        prompts = self._codec.other_prompt_ids(examples)
        room = self._codec.prompt_room
        fitting = [one for one, ids in zip(examples, prompts, strict=True) if len(ids) <= room]
        if too_long := len(examples) - len(fitting):
            log.warning(
                "Left out %s of --keep, too long for the model.", counted(too_long, "prompt")
            )
        if len(fitting) < 2:
            raise UserError("--keep needs two prompts or more: to hold the model to, and to test.")
        count = min(max(len(fitting) // 5, 1), _MOST_MEASURED)
        rest, self._measured = hold_out(fitting, count, self._seed)
        self._held = hold_out(rest, _MOST_HELD, self._seed)[1]
        log.info(
            f"Of {counted(len(examples), '--keep prompt')}, {len(self._held):,} "
            f"{inflected(len(self._held), 'holds', 'hold')} the model to its old answers, and "
            f"{count} {inflected(count, 'measures', 'measure')} its drift."
        )

    def update(self, step: int) -> Update:
        rows = shuffled_batch(len(self._old), self._batch_size, self._seed, step)
        return Update([Experience(self._old[row]) for row in rows], len(rows))

    def loss(self, batch: Batch) -> Loss:
        assert batch.kl is not None
        total = self.weight * batch.sum(batch.kl).sum()
        return Loss(total, {"kl": Mean.of(batch.kl, batch.mask)}, per="token")

    def answers(self) -> list[Output]:
        """The model's, each with the old answer as its gold, and the KL and tokens of that."""
        policy, start = self.learner.policy, self.learner.reference
        with start.active() as model:
            old = self._answered(model, self._measured)
        new, kls = self._answered(policy, self._measured), exact_kl(policy, start.active, old)
        outputs = []
        for example, before, after, kl in zip(self._measured, old, new, kls, strict=True):
            was, now = (self._codec.decode(one.completions[0]) for one in (before, after))
            tokens = len(before.completions[0])
            outputs.append(Output(example.prompt, now, tokens=tokens, kl=kl, gold=[was]))
        return outputs

    @cached_property
    def _old(self) -> list[Group]:
        with self.learner.reference.active() as start:
            return self._answered(start, self._held)

    def _answered(self, model: Policy, examples: Sequence[Example]) -> list[Group]:
        prompts = self._codec.other_prompt_ids(examples)
        rollouts = model.sample(prompts, [(0,)] * len(prompts), self._params)
        return [Group(ids, [one.ids]) for ids, [one] in zip(prompts, rollouts, strict=True)]
