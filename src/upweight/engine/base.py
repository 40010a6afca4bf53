"""What every engine offers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import Tensor

from upweight.data.records import Group
from upweight.engine.alignment import Alignment
from upweight.engine.collator import Collator
from upweight.engine.head import LMHead

Ids = Sequence[int]


@dataclass(frozen=True)
class CompletionStates:
    """The hidden state that predicts each completion token, for all completions concatenated."""

    hidden: Tensor  # [tokens, width]
    head: LMHead | Tensor
    """The LM head, still to be applied, or the logits if the model already did that."""
    router_loss: Tensor | None = None
    """If asked for, at each token the load-balancing loss of the sequence that holds it."""
    alignment: Alignment = field(default_factory=Alignment)
    """For the states of another model than the policy."""

    def at(self, indices: Tensor) -> "CompletionStates":
        """Only these tokens' states."""
        indices = indices.to(self.hidden.device)
        head = self.head if isinstance(self.head, LMHead) else self.head[indices]
        router_loss = None if self.router_loss is None else self.router_loss[indices]
        return replace(self, hidden=self.hidden[indices], head=head, router_loss=router_loss)


class Engine(Protocol):
    """Runs a model's forward passes, for scoring."""

    collator: Collator

    def cost(self, groups: Sequence[Group]) -> int:
        """The positions, padding included, that one pass over `groups` computes."""

    def completion_states(self, groups: Sequence[Group]) -> CompletionStates: ...

    def prompt_states(self, prompts: Sequence[Ids]) -> list[Tensor]:
        """Each prompt's last-layer states, from the encoder if there is one."""
