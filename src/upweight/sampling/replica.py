"""Sampling in this process while the policy trains."""

import copy
from collections.abc import Sequence

import torch

from upweight.engine.collator import Collator
from upweight.engine.sampler import Rollout, SamplingParams
from upweight.models.layers.adapters import trainable
from upweight.models.policy import Policy
from upweight.sampling.generator import Generator, KeyedPrompt, LocalGenerator


class ReplicaGenerator(Generator):
    """Samples with its own copy of the trained weights, and shares the frozen ones.

    It is for episodes, whose sampling includes the wait for their tools.
    """

    has_own_weights = True

    def __init__(self, policy: Policy) -> None:
        frozen = (weight for weight in policy.model.parameters() if not weight.requires_grad)
        shared = {id(part): part for part in (policy.codec, *frozen)}
        self.policy, self._replica = policy, copy.deepcopy(policy, shared)
        # No CUDA graph can be captured while another thread trains.
        self._replica.decoder.static = None
        self._local = LocalGenerator(self._replica)

    @staticmethod
    def can_copy(policy: Policy) -> bool:
        """Not a sharded model, which all processes must run in step, nor one that sees images."""
        return not policy.hardware.sharded and type(policy.engine.collator) is Collator

    @torch.no_grad()
    def sync_weights(self) -> None:
        present = trainable(self.policy.model)
        for name, weight in trainable(self._replica.model).items():
            weight.copy_(present[name])

    def generate(
        self, prompts: Sequence[KeyedPrompt], params: SamplingParams
    ) -> list[list[Rollout]]:
        return self._local.generate(prompts, params)

    def for_turns(self) -> Generator:
        return self._local.for_turns()
