"""The language model that is trained, as the rest of the library uses it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from upweight.data.records import Group
from upweight.data.tokenizing.codec import TextCodec
from upweight.engine.alignment import Alignment
from upweight.engine.base import CompletionStates, Engine, Ids
from upweight.engine.batching import distinct_tokens, micro_batches, prompt_of, share_prompts
from upweight.engine.beams import beam_search
from upweight.engine.hardware import Hardware
from upweight.engine.logprobs import token_scores
from upweight.engine.prefix_cache import PrefixCache
from upweight.engine.sampler import Rollout, Sampler, SamplingParams, require_finite
from upweight.engine.static.decoder import StaticDecoder
from upweight.engine.trained_tokens import TokenLayout, trained_places
from upweight.errors import UserError
from upweight.models.decoding_budget import DecodingBudget
from upweight.models.passes import gathered_once, in_batches
from upweight.models.stopping import has_stop_string
from upweight.runtime import processes
from upweight.runtime.shards import shard

_STATES_AT_ONCE = 256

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
    """A model with its tokenizer and engine, which scores and samples groups of token ids."""

    def __init__(
        self,
        model: Any,
        codec: TextCodec,
        engine: Engine,
        hardware: Hardware,
        static: StaticDecoder | None = None,
    ) -> None:
        self.model = model
        self.codec = codec
        self.engine = engine
        self.hardware = hardware
        self.static = static
        self.alignment = Alignment()
        """Set for a model that scores another's answers, such as a teacher."""
        self._budget = DecodingBudget(engine)
        if hardware.sharded:
            shard(model, hardware.device, hardware.dtype)

    @property
    def tokenizer(self) -> Any:
        return self.codec.tokenizer

    @cached_property
    def spare_ids(self) -> Tensor | None:
        """The rows of the head that belong to no token. Many models round their vocabulary up."""
        rows = self.model.config.get_text_config(decoder=True).vocab_size
        if rows <= len(self.tokenizer) or getattr(self.tokenizer, "separate_vocabs", False):
            return None
        spare = set(range(rows)).difference(
            self.tokenizer.get_vocab().values(), self.codec.stop_ids
        )
        return torch.tensor(sorted(spare), device=self.hardware.device) if spare else None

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
        """The same on the CPU, after one read of the device for each micro-batch."""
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
            self.hardware, groups, compute, self.micro_batches, prompt_of, distinct_tokens, in_step
        )

    def micro_batches(self, groups: Sequence[Group]) -> list[list[int]]:
        return micro_batches(groups, self.engine.cost, self.hardware.micro_batch_tokens)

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

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Ids],
        keys: Sequence[Sequence[int]],
        params: SamplingParams,
        value_head: Callable[[Tensor], Tensor] | None = None,
        advance: Callable[[int], None] = lambda _: None,
        prefixes: PrefixCache | None = None,
    ) -> list[list[Rollout]]:
        """`params.samples` completions for each prompt. A prompt's key seeds its draws."""
        size, world_size = params.samples, processes.count()
        has_ended = partial(self.has_ended, params.stop)

        def decode(batch: list[int]) -> list[list[Rollout]]:
            with self.hardware.autocast():
                chosen = [prompts[index] for index in batch]
                own_keys = [keys[index] for index in batch]
                rows = self._decode(chosen, own_keys, params, has_ended, value_head, prefixes)
            advance(len(batch) * world_size)
            return [rows[start : start + size] for start in range(0, len(rows), size)]

        def shrink() -> bool:
            is_static = self._is_static(prompts, params)
            return bool(prefixes and prefixes.drop()) or self._budget.halve(
                self.hardware, is_static
            )

        with gathered_once(self.model, self.hardware):
            return in_batches(
                self.hardware,
                range(len(prompts)),
                decode,
                plan=lambda own: self.decoding_batches([prompts[index] for index in own], params),
                key=int,
                cost=lambda one: len(prompts[one[0]]) + size * params.max_tokens,
                shrink=shrink,
            )

    @torch.no_grad()
    def stream(
        self,
        prompt: Ids,
        key: Sequence[int],
        params: SamplingParams,
        watch: Callable[[Ids], None],
        prefixes: PrefixCache | None = None,
    ) -> Rollout:
        """One completion, without beams. `watch` gets its ids so far, as they are sampled."""

        def has_ended(ids: Ids, new: int = 1) -> bool:
            watch(ids)
            return self.has_ended(params.stop, ids, new)

        with self.hardware.autocast():
            return self._decode([prompt], [key], params, has_ended, None, prefixes)[0]

    def prefix_cache(self) -> PrefixCache:
        """For several calls of `sample`, between which the weights must not change."""
        return PrefixCache(self._budget.prefix_tokens(self.hardware))

    def text(self, ids: Ids, stop: Sequence[str]) -> str:
        """A completion's text, up to its first stop string."""
        text = self.codec.decode(ids)
        return text[: min((text.find(s) for s in stop if s in text), default=len(text))]

    def _decode(
        self,
        prompts: Sequence[Ids],
        keys: Sequence[Sequence[int]],
        params: SamplingParams,
        has_ended: Callable[..., bool],
        value_head: Callable[[Tensor], Tensor] | None,
        prefixes: PrefixCache | None,
    ) -> list[Rollout]:
        if params.beams > 1:
            collator, stop_ids = self.engine.collator, sorted(self.codec.stop_ids)
            return beam_search(collator, prompts, params, stop_ids, self.spare_ids, has_ended)
        is_causal = not self.model.config.is_encoder_decoder
        sampler = Sampler(
            prompts, keys, params, has_ended, is_causal, value_head, prefixes, self.spare_ids
        )
        if self.static and self.static.serves(prompts, params):
            limits = self._budget.static_limits(max(map(len, prompts)), params, self.hardware)
            self.static.decode(sampler, self.codec.stop_ids, limits)
        else:
            self.engine.decode(sampler)
        return sampler.rollouts

    def has_ended(self, stop: Sequence[str], ids: Ids, new: int = 1) -> bool:
        """For a completion that had not ended before its last `new` tokens."""
        if ids[-1] in self.codec.stop_ids:
            return True
        return bool(stop) and has_stop_string(self.codec.decode, stop, ids, new)

    def decoding_batches(self, prompts: Sequence[Ids], params: SamplingParams) -> list[list[int]]:
        return self._budget.batches(
            prompts, params, self.hardware, self._is_static(prompts, params)
        )

    def _is_static(self, prompts: Sequence[Ids], params: SamplingParams) -> bool:
        return self.static is not None and self.static.serves(prompts, params)

    def _checked(self, group: Group) -> Group:
        """A one-completion group, validated, and as lists even if it came as arrays or tensors."""
        prompt, completion = list(map(int, group.prompt)), list(map(int, group.completions[0]))
        group = group._replace(prompt=prompt, completions=[completion])
        for sequence in group.sequences():
            self._require_readable(sequence.prompt, sequence.completions[0])
        return group

    def _require_readable(self, prompt: Ids, completion: Ids) -> None:
        config = self.model.config.get_text_config()
        if not prompt:
            raise UserError("A prompt needs at least one token, such as BOS.")
        tokens = [token for token in prompt if token not in self.codec.pictures] + [*completion]
        if min(tokens, default=0) < 0 or max(tokens, default=0) >= config.vocab_size:
            raise UserError(f"Token ids must lie between 0 and {config.vocab_size - 1}.")

    def positions(self, prompt: int, answer: int) -> int:
        """How many it takes to score so many tokens."""
        return max(prompt, answer) if self.codec.encoder_decoder else prompt + answer - 1

    def _require_positions(self, prompt: int, answer: int) -> None:
        config, positions = self.model.config.get_text_config(), self.positions(prompt, answer)
        limit = getattr(config, "max_position_embeddings", None) or positions
        if positions > limit and not hasattr(config, "rope_parameters"):  # RoPE has no limit.
            raise UserError(
                f"{config.name_or_path or 'The model'} takes {limit} positions, not {positions}. "
                "Cut the row, or lower --max-prompt-tokens or --max-completion-tokens."
            )


def padded(flat: Tensor, groups: Sequence[Group]) -> Tensor:
    """A value for each completion token, end to end, as [completions, tokens] padded with zeros."""
    lengths = [len(ids) for group in groups for ids in group.completions]
    return pad_sequence(list(flat.split(lengths)), batch_first=True)
