"""Choosing tokens from logits. Every engine decodes through this, so all draw alike."""

from collections.abc import Callable, Sequence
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
    """One generated answer. Log-probs and entropies are of the full softmax."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    stopped: bool = False
    """False if it was cut off at the length limit."""
    loss_mask: list[bool] | None = None
    """False at tokens that the model did not sample, such as a tool's result. None trains all."""


class Sampler:
    """Holds `decoding.samples` rows for each prompt, prompt by prompt.

    A row's random numbers depend only on its prompt's key and its own number, never on the
    batch around it.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        keys: Sequence[Sequence[int]],
        decoding: SamplingParams,
        has_ended: Callable[[Sequence[int]], bool],
        is_causal: bool,
        value_head: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.prompts = prompts
        self.decoding = decoding
        self.rows = [Rollout() for _ in range(len(prompts) * decoding.samples)]
        self.live = list(range(len(self.rows)))
        self._has_ended = has_ended
        self._is_causal = is_causal
        self._value_head = value_head
        self._uniforms = np.stack(
            [
                np.random.default_rng([*key, sample]).random(decoding.max_tokens, np.float32)
                for key in keys
                for sample in range(decoding.samples)
            ]
        )

    def step(self, logits: Tensor, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Extend each live row. Returns the new tokens, and the places of those that go on."""
        logits = logits.float()
        temperature = self.decoding.temperature or 1.0
        log_softmax = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        probabilities = log_softmax.exp()
        tokens = self._choose(logits, probabilities)
        logprobs = log_softmax.gather(1, tokens[:, None])[:, 0].tolist()
        entropies = (-log_softmax.mul_(probabilities).nansum(-1)).tolist()
        values = (
            self._value_head(hidden).tolist() if self._value_head and hidden is not None else []
        )

        going_on = []
        for place, token in enumerate(tokens.tolist()):
            row = self.rows[self.live[place]]
            row.ids.append(token)
            row.logprobs.append(logprobs[place])
            row.entropies.append(entropies[place])
            row.values += values[place : place + 1]
            row.stopped = self._has_ended(row.ids)
            if not row.stopped and len(row.ids) < self.decoding.max_tokens:
                going_on.append(place)
        self.live = [self.live[place] for place in going_on]
        return tokens, torch.tensor(going_on, dtype=torch.long, device=tokens.device)

    def _choose(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        decoding = self.decoding
        if decoding.repetition_penalty != 1:
            logits = self._penalize(logits)
            probabilities = (logits / (decoding.temperature or 1.0)).softmax(-1)
        if decoding.temperature == 0:
            return logits.argmax(-1)
        if decoding.top_k is None and decoding.top_p is None:
            return self._draw(probabilities)
        vocabulary = probabilities.shape[1]
        likeliest, tokens = probabilities.topk(min(decoding.top_k or vocabulary, vocabulary))
        if decoding.top_p is not None:
            mass_before = likeliest.cumsum(-1) - likeliest
            likeliest *= mass_before < decoding.top_p * likeliest.sum(-1, keepdim=True)
        return tokens.gather(1, self._draw(likeliest)[:, None])[:, 0]

    def _draw(self, weights: Tensor) -> Tensor:
        position = len(self.rows[self.live[0]].ids)
        uniforms = torch.from_numpy(self._uniforms[self.live, position]).to(weights.device)
        cumulative = weights.cumsum(-1)
        total = cumulative[:, -1:]
        # Rounding could carry the point up to the total, past the last possible token.
        point = torch.minimum(uniforms[:, None] * total, total * (1 - 2**-23))
        return torch.searchsorted(cumulative, point, right=True)[:, 0].clamp_max(len(weights.T) - 1)

    def _penalize(self, logits: Tensor) -> Tensor:
        """Scale the log-prob of each token that the decoder has seen, as beam search does."""
        scores = logits.log_softmax(-1)
        for place, index in enumerate(self.live):
            prompt = self.prompts[index // self.decoding.samples] if self._is_causal else ()
            seen = [token for token in {*prompt, *self.rows[index].ids} if token >= 0]  # no images
            scores[place, seen] *= self.decoding.repetition_penalty
        return scores
