"""The fast engine for a multimodal model's text, where its images cannot be packed."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from upweight.data.records import Group
from upweight.engine.base import CompletionStates, Engine, Ids
from upweight.engine.sampler import Sampler


class MultimodalEngine:
    """Packs batches of text, and hands a batch with an image to a padded engine.

    Gemma's image tokens see each other in both directions, by masks that only the model knows.
    """

    def __init__(self, packed: Engine, padded: Engine) -> None:
        self.collator = packed.collator
        self._packed, self._padded = packed, padded

    def cost(self, groups: Sequence[Group]) -> int:
        return self.part_for(group.prompt for group in groups).cost(groups)

    def completion_states(self, groups: Sequence[Group]) -> CompletionStates:
        return self.part_for(group.prompt for group in groups).completion_states(groups)

    def prompt_states(self, prompts: Sequence[Ids]) -> list[Tensor]:
        return self.part_for(prompts).prompt_states(prompts)

    def decode(self, sampler: Sampler) -> None:
        self.part_for(sampler.prompts).decode(sampler)

    def part_for(self, prompts: Iterable[Ids]) -> Engine:
        return self._padded if any(min(prompt) < 0 for prompt in prompts) else self._packed


def engine_for(engine: Engine, prompts: Iterable[Ids] = ()) -> Engine:
    """The engine that would really run a batch of these prompts, or of text alone."""
    return engine.part_for(prompts) if isinstance(engine, MultimodalEngine) else engine
