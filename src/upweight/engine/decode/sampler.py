"""Choosing tokens from logits. Every engine decodes through this, so all sample alike."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class SamplingParams:
    """How completions are generated."""

    max_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    samples: int = 1
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    beams: int = 1
    stop: Sequence[str] = ()


@dataclass
class Rollout:
    """One generated completion. Log-probs and entropies are of the full softmax."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    stopped: bool = False
    """False if it was cut off at the length limit."""
    loss_mask: list[bool] | None = None
    """False at tokens that the model did not sample, such as a tool's result. None trains all."""


class Sampler:
    """Picks each step's tokens, for `params.samples` consecutive rows for each prompt.

    A row's random numbers depend only on its prompt's key and its own number, never on the
    batch around it.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        keys: Sequence[Sequence[int]],
        params: SamplingParams,
        has_ended: Callable[[Sequence[int]], bool],
        is_causal: bool,
        value_head: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.prompts = prompts
        self.params = params
        self.rollouts = [Rollout() for _ in range(len(prompts) * params.samples)]
        self.active = list(range(len(self.rollouts)))
        self._has_ended = has_ended
        self._is_causal = is_causal
        self._value_head = value_head
        self._uniforms = np.stack(
            [
                np.random.default_rng([*key, sample]).random(params.max_tokens, np.float32)
                for key in keys
                for sample in range(params.samples)
            ]
        )

    def step(self, logits: Tensor, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Extend each active row. Returns the new tokens, and the indices of unfinished rows."""
        logits = logits.float()
        temperature = self.params.temperature or 1.0
        log_softmax = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        probabilities = log_softmax.exp()
        tokens = self._choose(logits, probabilities)
        logprobs = log_softmax.gather(1, tokens[:, None])[:, 0].tolist()
        entropies = (-log_softmax.mul_(probabilities).nansum(-1)).tolist()
        values = (
            self._value_head(hidden).tolist() if self._value_head and hidden is not None else []
        )

        unfinished = []
        for index, token in enumerate(tokens.tolist()):
            row = self.rollouts[self.active[index]]
            row.ids.append(token)
            row.logprobs.append(logprobs[index])
            row.entropies.append(entropies[index])
            row.values += values[index : index + 1]
            row.stopped = self._has_ended(row.ids)
            if not row.stopped and len(row.ids) < self.params.max_tokens:
                unfinished.append(index)
        self.active = [self.active[index] for index in unfinished]
        return tokens, torch.tensor(unfinished, dtype=torch.long, device=tokens.device)

    def _choose(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        params = self.params
        if params.repetition_penalty != 1:
            logits = penalized(logits.log_softmax(-1), self._seen(), params.repetition_penalty)
            probabilities = (logits / (params.temperature or 1.0)).softmax(-1)
        if params.temperature == 0:
            return logits.argmax(-1)
        if params.top_k is None and params.top_p is None:
            return self._draw(probabilities)
        vocabulary = probabilities.shape[1]
        top, tokens = probabilities.topk(min(params.top_k or vocabulary, vocabulary))
        if params.top_p is not None:
            mass_before = top.cumsum(-1) - top
            top *= mass_before < params.top_p * top.sum(-1, keepdim=True)
        return tokens.gather(1, self._draw(top)[:, None])[:, 0]

    def _draw(self, weights: Tensor) -> Tensor:
        position = len(self.rollouts[self.active[0]].ids)
        uniforms = torch.from_numpy(self._uniforms[self.active, position]).to(weights.device)
        cumulative = weights.cumsum(-1)
        total = cumulative[:, -1:]
        # Rounding could carry the point up to the total, past the last possible token.
        point = torch.minimum(uniforms[:, None] * total, total * (1 - 2**-23))
        return torch.searchsorted(cumulative, point, right=True)[:, 0].clamp_max(len(weights.T) - 1)

    def _seen(self) -> Iterator[list[int]]:
        """The tokens that the decoder has read, for each active row."""
        for row in self.active:
            prompt = self.prompts[row // self.params.samples] if self._is_causal else ()
            yield [*prompt, *self.rollouts[row].ids]


def penalized(logprobs: Tensor, seen: Iterable[Sequence[int]], penalty: float) -> Tensor:
    """The repetition penalty, in place: scale the log-prob of each token that a row has seen."""
    for row, tokens in zip(logprobs, seen, strict=True):
        row[[token for token in set(tokens) if token >= 0]] *= penalty  # Images have negative ids.
    return logprobs
