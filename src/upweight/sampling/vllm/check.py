"""Whether a server samples from the policy, and if it does not, why.

Log-probs alone cannot tell a little training from rounding, so its weights' signature counts too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from peft.tuners.lora import LoraLayer

from upweight.data.records import Group
from upweight.engine.kernels.lora import skipping
from upweight.engine.sampler import Rollout, SamplingParams
from upweight.models.policy import Policy
from upweight.models.storage.signature import signature
from upweight.sampling.vllm.server import VLLMServer
from upweight.settings.serving import SIGNED

_TEXT = "A short note on what we saw by the river:"
_TEMPERATURE = 1.5
"""Not 1, so that a server which ignores it shows. Unlikely tokens also tell models apart best."""
_ROUNDING = 0.01
"""A gap below this needs no explanation."""


@dataclass(frozen=True)
class SamplingGaps:
    """Mean distances from a server's log-probs, in nats a token."""

    policy: float
    without_temperature: float
    without_adapter: float

    @classmethod
    def of(
        cls, policy: Policy, prompt: Sequence[int], rollouts: Sequence[Rollout]
    ) -> "SamplingGaps":
        served = torch.tensor([logprob for one in rollouts for logprob in one.logprobs])
        groups = [Group(prompt, [one.ids for one in rollouts])]

        @torch.no_grad()
        def gap(temperature: float) -> float:
            own = torch.cat(policy.logprobs(groups, temperature)).cpu()
            return (own - served).abs().mean().item()

        with skipping([m for m in policy.model.modules() if isinstance(m, LoraLayer)]):
            without_adapter = gap(_TEMPERATURE)
        return cls(gap(_TEMPERATURE), gap(1.0), without_adapter)

    def fault(self, served: str, limit: float) -> str | None:
        """What is wrong with the server, and the remedy. `served` names its model."""
        if self.policy > _ROUNDING and 2 * self.without_temperature < self.policy:
            return (
                "They are those of temperature 1, so it ignores the temperature or reports them "
                "from before it. Start it with --logprobs-mode processed_logprobs."
            )
        if self.policy > _ROUNDING and 2 * self.without_adapter < self.policy:
            return (
                "They are the base model's, so it does not apply the adapter. Check that vLLM "
                "supports LoRA on these --lora-targets, or train with --lora-rank 0."
            )
        if not self.policy <= limit:
            return (
                f"It serves {served}, which is another model, has another adapter or samples in "
                "another way. Start it with `upweight serve` and this --model. If one side is "
                "quantized on purpose, raise --max-sampling-gap."
            )
        return None


def probe(policy: Policy) -> tuple[list[int], SamplingParams]:
    """A prompt, and how to sample a few dozen tokens after it."""
    limits = policy.codec.settings
    tokens = min(limits.completion_limit, 16)
    prompt = policy.tokenizer(_TEXT)["input_ids"][: limits.prompt_limit]
    return prompt, SamplingParams(tokens, _TEMPERATURE, samples=min(64 // tokens, 8))


def was_started_with(server: VLLMServer, base: str) -> bool:
    """By the signature that `serve` gives a folder, or by the name of a model on the hub."""
    if server.signed_name:
        return server.signed_name == SIGNED + signature(base)
    return server.root == base and not Path(base).is_dir()


def names_copy_of(server: VLLMServer, base: str) -> bool:
    """Whether its folder now holds these weights. It may have held others when it started."""
    is_folder = not server.signed_name and Path(server.root).is_dir()
    return is_folder and signature(server.root) == signature(base)
