"""Choosing tokens from logits. Every engine decodes through this, so all sample alike."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from upweight.data.records import Episode
from upweight.engine.prefix_cache import PrefixCache
from upweight.errors import UserError

_BLOCK = 256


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
    """One generated completion. Log-probs are of the full softmax, and entropies of all tokens."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    stopped: bool = False
    """False if it was cut off at the length limit."""
    loss_mask: list[bool] | None = None
    """False at tokens that the model did not sample, such as a tool's result. None trains all."""
    episode: Episode | None = None
    prompt: list[int] | None = None
    """An episode's prompt, with any observation from its environment."""
    key: Sequence[int] = ()
    """Identifies an episode, and so its environment."""


@dataclass
class Sampler:
    """Picks each step's tokens, for `params.samples` consecutive rows for each prompt.

    A row's random numbers depend only on its prompt's key and its own number, never on the
    batch around it.
    """

    prompts: Sequence[Sequence[int]]
    keys: Sequence[Sequence[int]]
    params: SamplingParams
    has_ended: Callable[..., bool]
    is_causal: bool
    value_head: Callable[[Tensor], Tensor] | None = None
    prefixes: PrefixCache | None = None
    spare_ids: Tensor | None = None
    stop_ids: Sequence[int] = ()
    """The tokens at which `has_ended` is true, for decoders that cannot call it at each step."""

    def __post_init__(self) -> None:
        seeds = [[*key, sample] for key in self.keys for sample in range(self.params.samples)]
        self.rollouts = [Rollout() for _ in seeds]
        self.active = list(range(len(seeds)))
        draws = (np.random.default_rng(s).random(self.params.max_tokens, np.float32) for s in seeds)
        self.uniforms = np.stack(list(draws))

    def step(self, logits: Tensor, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Extend each active row. Returns the new tokens, and the indices of unfinished rows."""
        position = len(self.rollouts[self.active[0]].ids)
        uniforms = torch.from_numpy(self.uniforms[self.active, position, None]).to(logits.device)
        prompts = (row // self.params.samples for row in self.active)
        seen = self.seen(prompts, (self.rollouts[row].ids for row in self.active), logits)
        tokens, *scores = choose(logits, self.params, uniforms, seen, self.spare_ids)
        logprobs, entropies = (score.tolist() for score in scores)
        require_finite(logprobs)
        values = self.value_head(hidden).tolist() if self.value_head and hidden is not None else []

        unfinished = []
        for index, token in enumerate(tokens.tolist()):
            row = self.rollouts[self.active[index]]
            row.ids.append(token)
            row.logprobs.append(logprobs[index])
            row.entropies.append(entropies[index])
            row.values += values[index : index + 1]
            row.stopped = self.has_ended(row.ids)
            if not row.stopped and len(row.ids) < self.params.max_tokens:
                unfinished.append(index)
        self.active = [self.active[index] for index in unfinished]
        return tokens, torch.tensor(unfinished, dtype=torch.long, device=tokens.device)

    def seen(
        self, prompts: Iterable[int], completions: Iterable[Sequence[int]], like: Tensor
    ) -> Tensor | None:
        """[rows, vocabulary]: the tokens that the repetition penalty applies to, if there is one.

        Each row has a prompt's index and its completion so far. `like` gives shape and device.
        """
        if self.params.repetition_penalty == 1:
            return None
        mask = torch.zeros(like.shape, dtype=torch.bool)
        for row, index, completion in zip(mask, prompts, completions, strict=True):
            tokens = {*(self.prompts[index] if self.is_causal else ()), *completion}
            row[[token for token in tokens if token >= 0]] = True  # Images have negative ids.
        return mask.to(like.device)


def choose(
    logits: Tensor,
    params: SamplingParams,
    uniforms: Tensor,
    seen: Tensor | None,
    spare_ids: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token, its log-prob and the entropy. `uniforms` has a random number for each row.

    `spare_ids` are never chosen, and their logits are overwritten.
    """
    logits, temperature = logits.float(), params.temperature or 1.0
    if spare_ids is not None:
        spare_mass = (logits.index_select(1, spare_ids) / temperature).logsumexp(-1)
        logits.index_fill_(1, spare_ids, -torch.inf)
    log_softmax = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    scores = logits
    weights = probabilities = log_softmax.exp()
    if seen is not None:
        scores = penalized(logits.log_softmax(-1), seen, params)
        weights = (scores / temperature).softmax(-1)
    if params.temperature == 0:
        tokens = scores.argmax(-1)
    elif params.top_k is None and params.top_p is None:
        tokens = draw_in_blocks(uniforms, weights)
    else:
        vocabulary = weights.shape[1]
        top, candidates = weights.topk(min(params.top_k or vocabulary, vocabulary))
        if params.top_p is not None:
            mass_before = top.cumsum(-1) - top
            top *= mass_before < params.top_p * top.sum(-1, keepdim=True)
        tokens = candidates.gather(1, draw_in_blocks(uniforms, top)[:, None])[:, 0]
    logprobs = log_softmax.gather(1, tokens[:, None])[:, 0]
    if spare_ids is not None:  # Back to the full softmax, which is what scoring gives.
        chosen = logits.gather(1, tokens[:, None])[:, 0] / temperature
        logprobs = -torch.logaddexp(-logprobs, spare_mass - chosen)
    return tokens, logprobs, -log_softmax.mul_(probabilities).nansum(-1)


def require_finite(logprobs: Iterable[float]) -> None:
    """One overflowing logit makes its whole softmax NaN, so the chosen log-probs suffice."""
    if any(map(math.isnan, logprobs)):
        raise UserError(
            "The model's logits are not finite. Many models overflow in float16: use --dtype "
            "bfloat16 or float32, or for a judge dtype=float32. In those, the cause is damaged "
            "weights, or a training that diverged and needs a lower --lr."
        )


def draw_in_blocks(uniforms: Tensor, weights: Tensor) -> Tensor:
    """Inverse-CDF sampling in two steps, a block and then a token in it, since cumsum is slow."""
    if padding := -weights.shape[1] % _BLOCK:
        weights = pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    ends = blocks.sum(-1).cumsum(-1)
    point = uniforms * ends[:, -1:]
    block = first_above(ends, point)
    within = blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]
    rest = point - pad(ends, (1, 0)).gather(1, block)
    # Weights of NaN lead to the last column, which may be padding.
    tokens = block * _BLOCK + first_above(within.cumsum(-1), rest)
    return tokens[:, 0].clamp_max(weights.shape[1] - padding - 1)


def first_above(cumulative: Tensor, point: Tensor) -> Tensor:
    """[rows, 1]: the first column of each row that exceeds the row's point."""
    # Rounding could carry the point up to the total, past the last possible token.
    point = torch.minimum(point, cumulative[:, -1:] * (1 - 2**-23))
    return torch.searchsorted(cumulative, point, right=True).clamp_max(cumulative.shape[1] - 1)


def penalized(logprobs: Tensor, seen: Tensor, params: SamplingParams) -> Tensor:
    """The repetition penalty, which scales the log-prob of each token that a row has seen."""
    return torch.where(seen, logprobs * params.repetition_penalty, logprobs)
