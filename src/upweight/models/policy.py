"""A language model as the rest of the library uses it, and the scoring of its tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from upweight.data.records import Group
from upweight.data.tokenizing.codec import TextCodec
from upweight.engine.alignment import Alignment
from upweight.engine.base import CompletionStates, Engine, Ids
from upweight.engine.batching import micro_batches, share_prompts, tree_batches
from upweight.engine.causal import CausalEngine
from upweight.engine.choice import engine_for
from upweight.engine.decode.scheduler import Static
from upweight.engine.hardware import Hardware
from upweight.engine.logprobs import token_scores
from upweight.engine.sampler import Rollout, require_finite
from upweight.engine.trained_tokens import TokenLayout, trained_places
from upweight.errors import UserError
from upweight.models.decoder import Decoder
from upweight.models.passes import in_batches
from upweight.runtime.shards import shard
from upweight.runtime.terminal import counted

_STATES_AT_ONCE = 256
_NEGLIGIBLE = 1e-18
"""A smaller gradient moves no weight, and turns subnormal in the layers, which is many times
slower on Intel's processors. The probability of an unlikely answer gives such gradients."""

Result = TypeVar("Result")


@dataclass(frozen=True)
class Scores:
    """A forward pass's results, as [completions, tokens]. They are zero outside the mask."""

    logprobs: Tensor  # fp32
    mask: Tensor
    kl: Tensor | None = None
    entropy: Tensor | None = None
    values: Tensor | None = None
    router_loss: Tensor | None = None


class Policy:
    """A model with its tokenizer and engine. It scores token ids, and its `decoder` samples."""

    def __init__(
        self,
        model: Any,
        codec: TextCodec,
        engine: Engine,
        hardware: Hardware,
        static: Static | None = None,
    ) -> None:
        self.model = model
        self.codec = codec
        self.engine = engine
        self.hardware = hardware
        self.decoder = Decoder(model, codec, engine, hardware, static)
        self.alignment = Alignment()
        """Set for a model that scores another's answers, such as a teacher."""
        if hardware.sharded:
            shard(model, hardware.device, hardware.dtype)

    @property
    def tokenizer(self) -> Any:
        return self.codec.tokenizer

    def logprobs(
        self, groups: Sequence[Group | tuple[Ids, Sequence[Ids]]], temperature: float = 1.0
    ) -> list[Tensor]:
        """One fp32 tensor of token log-probs for each completion of each group, in order.

        Tokens outside a group's loss masks are not scored, and get 0.
        """
        return [row.to(self.hardware.device) for row in self.host_logprobs(groups, temperature)]

    def host_logprobs(
        self, groups: Sequence[Group | tuple[Ids, Sequence[Ids]]], temperature: float = 1.0
    ) -> list[Tensor]:
        """`logprobs` as CPU tensors, with one host sync for each micro-batch."""
        if temperature <= 0:
            raise UserError(f"Log-probs need a temperature above 0, not {temperature}.")
        singles = [self._checked(one) for group in groups for one in Group(*group).split()]
        logprobs = [torch.zeros(len(group.completions[0])) for group in singles]
        filled = [index for index, group in enumerate(singles) if any(group.loss_mask)]

        def rows(batch: list[Group]) -> list[Tensor]:
            scores = self.score(batch, temperature).logprobs.cpu()
            require_finite([scores.sum().item()])
            padded = zip(scores, batch, strict=True)
            return [row[: len(group.completions[0])].clone() for row, group in padded]

        for index, row in zip(filled, self.map([singles[i] for i in filled], rows), strict=True):
            logprobs[index] = row
        return logprobs

    def map(
        self,
        groups: Sequence[Group],
        compute: Callable[[list[Group]], Sequence[Result]],
        in_step: bool = False,
    ) -> list[Result]:
        """A result for each group, computed in micro-batches that the processes share out.

        Tensors among the results must be on the CPU.
        """
        return in_batches(
            self.hardware, groups, lambda it: it, compute, self.micro_batches, in_step
        )

    def micro_batches(self, groups: Sequence[Group]) -> list[list[int]]:
        budget = self.hardware.micro_batch_tokens
        if isinstance(engine_for(self.engine, (group.prompt for group in groups)), CausalEngine):
            return tree_batches(groups, budget, borrows=not self.hardware.sharded)
        return micro_batches(groups, self.engine.cost, budget)

    def states(self, groups: Sequence[Group]) -> CompletionStates:
        """The hidden state that predicts each token of the loss masks."""
        shared = share_prompts(groups)
        for prompt, completions, *_ in shared:
            self._require_positions(len(prompt), max(map(len, completions), default=0))
        with self.hardware.autocast():
            states = replace(self.engine.completion_states(shared), alignment=self.alignment)
        places = trained_places(groups, states.hidden.device)
        return states if places is None else states.at(places)

    def score(
        self,
        groups: Sequence[Group],
        temperature: float = 1.0,
        reference: CompletionStates | None = None,
        value_head: Callable[[Tensor], Tensor] | None = None,
        entropy: bool = False,
    ) -> Scores:
        """One forward pass. With the reference's states, also each position's exact KL."""
        layout = TokenLayout(groups, self.model.device)
        states = self.states(groups)
        scores = token_scores(states, layout.targets, temperature, reference, entropy)
        if scores.logprobs.requires_grad:
            scores.logprobs.register_hook(lambda gradient: gradient.hardshrink(_NEGLIGIBLE))
        rows = layout.by_completion
        return Scores(
            logprobs=rows(scores.logprobs),
            mask=layout.mask,
            kl=None if scores.kl is None else rows(scores.kl),
            entropy=None if scores.entropy is None else rows(scores.entropy),
            values=rows(value_head(states.hidden)) if value_head else None,
            router_loss=None if states.router_loss is None else rows(states.router_loss),
        )

    @torch.no_grad()
    def prompt_states(self, prompts: Sequence[Ids]) -> Iterator[tuple[int, Tensor]]:
        """Each prompt's index and last-layer states, on the CPU."""

        def read(batch: list[Group]) -> list[Tensor]:
            with self.hardware.autocast():
                states = self.engine.prompt_states([group.prompt for group in batch])
            return [rows.to("cpu", copy=True) for rows in states]

        for start in range(0, len(prompts), _STATES_AT_ONCE):
            groups = [Group(prompt, ()) for prompt in prompts[start : start + _STATES_AT_ONCE]]
            yield from enumerate(self.map(groups, read), start)

    def sample(self, *args: Any, **options: Any) -> list[list[Rollout]]:
        """Short for `decoder.sample`."""
        return self.decoder.sample(*args, **options)

    def _checked(self, group: Group) -> Group:
        """A one-completion group, validated, and as lists even if it came as arrays or tensors."""
        prompt, completion = list(map(int, group.prompt)), list(map(int, group.completions[0]))
        group = group._replace(prompt=prompt, completions=[completion])
        size = self.model.config.get_text_config().vocab_size
        for one in group.sequences():
            if not one.prompt:
                raise UserError("A prompt needs at least one token, such as BOS.")
            tokens = [t for t in one.prompt if t not in self.codec.pictures] + [*one.completions[0]]
            if min(tokens, default=0) < 0 or max(tokens, default=0) >= size:
                raise UserError(f"Token ids must lie between 0 and {size - 1}.")
        return group

    def positions(self, prompt: int, answer: int) -> int:
        """The positions that it takes to score a prompt and an answer of these lengths."""
        return max(prompt, answer) if self.codec.encoder_decoder else prompt + answer - 1

    def _require_positions(self, prompt: int, answer: int) -> None:
        config, positions = self.model.config.get_text_config(), self.positions(prompt, answer)
        limit = getattr(config, "max_position_embeddings", None) or positions
        if positions > limit and not hasattr(config, "rope_parameters"):  # RoPE has no limit.
            raise UserError(
                f"{config.name_or_path or 'The model'} takes {counted(limit, 'position')}, "
                f"not {positions:,}. "
                "Cut the row, or lower --max-prompt-tokens or --max-completion-tokens."
            )


def padded(flat: Tensor, groups: Sequence[Group]) -> Tensor:
    """A value for each completion token, end to end, as [completions, tokens] padded with zeros."""
    lengths = [len(ids) for group in groups for ids in group.completions]
    return pad_sequence(list(flat.split(lengths)), batch_first=True)
