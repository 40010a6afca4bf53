"""Where completions come from. Rollouts, rounds and evaluation all sample through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from upweight.engine.prefix_cache import PrefixCache
from upweight.engine.sampler import Rollout, SamplingParams
from upweight.models.policy import Policy
from upweight.runtime.progress import progress


class KeyedPrompt(NamedTuple):
    """A prompt's ids, and the numbers that seed its draws."""

    ids: Sequence[int]
    key: Sequence[int]


class Generator(ABC):
    """Samples from a policy, in this process or elsewhere."""

    policy: Policy
    has_own_weights: bool = False
    """Whether it samples from a copy of the weights, and so can run while the policy trains."""

    def sync_weights(self) -> None:  # noqa: B027
        """Sample from the policy's present weights from now on."""

    @abstractmethod
    def generate(
        self, prompts: Sequence[KeyedPrompt], params: SamplingParams
    ) -> list[list[Rollout]]:
        """`params.samples` rollouts for each prompt."""

    def for_turns(self) -> "Generator":
        """A generator for an episode's turns: the weights stay, and prompts extend earlier ones."""
        return self

    def close(self) -> None:  # noqa: B027
        """Release what it holds outside this process."""


@dataclass
class LocalGenerator(Generator):
    """Samples with the policy's own engine, from the very weights that are trained."""

    policy: Policy
    value_head: Callable[[Tensor], Tensor] | None = None
    """Applied to the policy's states while it samples, which saves a critic a pass of its own."""
    prefixes: PrefixCache | None = None

    def generate(
        self, prompts: Sequence[KeyedPrompt], params: SamplingParams
    ) -> list[list[Rollout]]:
        ids, keys = [prompt.ids for prompt in prompts], [prompt.key for prompt in prompts]
        with progress("Generating", len(prompts)) as advance:
            return self.policy.sample(ids, keys, params, self.value_head, advance, self.prefixes)

    def for_turns(self) -> Generator:
        return replace(self, prefixes=self.policy.decoder.prefix_cache())
