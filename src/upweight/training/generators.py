"""The generator that the settings ask for."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from upweight.models.policy import Policy
from upweight.sampling.generator import Generator, LocalGenerator
from upweight.sampling.replica import ReplicaGenerator
from upweight.sampling.vllm.generator import VLLMGenerator
from upweight.settings.serving import GeneratorSettings


def open_generator(
    policy: Policy,
    settings: GeneratorSettings,
    folder: Path,
    value_head: Callable[[Tensor], Tensor] | None = None,
    beside_training: bool = False,
) -> Generator:
    """The caller closes it. Until then, a server's weights lie in `folder`.

    `beside_training` asks for one with its own weights, where there can be one.
    """
    if settings.generator:
        return VLLMGenerator(policy, settings, folder)
    if beside_training and ReplicaGenerator.can_copy(policy):
        return ReplicaGenerator(policy)
    return LocalGenerator(policy, value_head)


def folder_beside(out: str) -> Path:
    """For a command whose `out` appears only when it is done. Servers may share its disk."""
    path = Path(out).expanduser().resolve()
    return path.with_name(f".{path.name}.served")
