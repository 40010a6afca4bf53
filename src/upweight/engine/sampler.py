"""Choosing tokens from logits. Every engine decodes through this, so all sample alike."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from upweight.data.records import Episode
from upweight.engine.prefix_cache import PrefixCache
from upweight.errors import UserError

STEPS_PER_READ = 16
"""The most steps that run on the device before the host reads their tokens."""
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


@dataclass(frozen=True)
class Draws:
    """What drawing knows of some rows. It stays on the device, and is indexed like a tensor."""

    tokens: Tensor
    """The latest of each row."""
    counts: Tensor
    """The tokens before that one."""
    going: Tensor
    """False once a row has drawn a stop token or its last token."""
    uniforms: Tensor  # [rows, max_tokens]
    seen: Tensor
    """[rows, vocabulary] for the repetition penalty. Without one it has no columns."""
    records: Tensor
    """[rows, steps, 4]: the latest steps' token, log-prob, entropy and value, oldest first."""

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, one.name) for one in fields(self)]

    def __getitem__(self, rows: Tensor) -> "Draws":
        return Draws(*(tensor[rows] for tensor in self.tensors))

    def __setitem__(self, rows: Tensor, other: "Draws") -> None:
        for tensor, new in zip(self.tensors, other.tensors, strict=True):
            tensor[rows] = new


@dataclass
class Sampler:
    """Picks each step's tokens, for `params.samples` consecutive rows for each prompt.

    A row's random numbers depend only on its prompt's key and its own number, never on the
    batch around it.
    """

    prompts: Sequence[Sequence[int]]
    keys: Sequence[Sequence[int]]
    params: SamplingParams
    has_ended: Callable[[Sequence[int], int], bool]
    """Whether an answer has stopped within so many of its last tokens."""
    is_causal: bool
    device: torch.device
    value_head: Callable[[Tensor], Tensor] | None = None
    prefixes: PrefixCache | None = None
    spare_ids: Tensor | None = None
    stop_ids: Sequence[int] = ()
    on_end: Callable[[], None] = lambda: None
    """Is called as each row ends."""

    def __post_init__(self) -> None:
        self.rollouts = [Rollout() for _ in range(len(self.keys) * self.params.samples)]
        self.active = list(range(len(self.rollouts)))
        """The rows that `step` still extends."""
        self._stop_ids = torch.tensor(self.stop_ids, dtype=torch.long, device=self.device)
        self._draws: Draws | None = None

    def empty(self, rows: int, vocabulary: int) -> Draws:
        zeros = partial(torch.zeros, rows, device=self.device)
        return Draws(
            tokens=zeros(dtype=torch.long),
            counts=zeros(dtype=torch.long),
            going=zeros(dtype=torch.bool),
            uniforms=zeros(self.params.max_tokens, dtype=torch.float32),
            seen=zeros(vocabulary * (self.params.repetition_penalty != 1), dtype=torch.bool),
            records=zeros(STEPS_PER_READ + 1, 4, dtype=torch.float32),  # Exact for ids to 2**24.
        )

    def begin(self, rows: Sequence[int], vocabulary: int) -> Draws:
        """These rows before their first token."""
        draws, numbers = (
            self.empty(len(rows), vocabulary),
            [divmod(r, self.params.samples) for r in rows],
        )
        generators = (np.random.default_rng([*self.keys[prompt], own]) for prompt, own in numbers)
        uniforms = [one.random(self.params.max_tokens, np.float32) for one in generators]
        draws.uniforms.copy_(torch.from_numpy(np.stack(uniforms)))
        draws.counts.fill_(-1)
        draws.going.fill_(True)
        seen = self.seen((prompt for prompt, _ in numbers), [()] * len(rows), draws.seen)
        return draws if seen is None else replace(draws, seen=seen)

    def draw(self, draws: Draws, logits: Tensor, hidden: Tensor | None) -> None:
        """A token for each row, in place. This reads no value on the host."""
        draws.counts.add_(draws.going)
        uniforms = draws.uniforms.gather(1, draws.counts[:, None])
        seen = draws.seen if draws.seen.numel() else None
        tokens, logprobs, entropies = choose(logits, self.params, uniforms, seen, self.spare_ids)
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        values = torch.zeros_like(logprobs)
        if self.value_head and hidden is not None:
            values = self.value_head(hidden).float()
        record = torch.stack([tokens.float(), logprobs, entropies, values], dim=1)
        draws.records.copy_(torch.cat([draws.records[:, 1:], record[:, None]], dim=1))
        draws.tokens.copy_(tokens)
        goes_on = (tokens[:, None] != self._stop_ids).all(1)
        draws.going.logical_and_(goes_on & (draws.counts < self.params.max_tokens - 1))

    def extend(self, row: int, records: Sequence[Sequence[float]]) -> bool:
        """Add a row's new tokens, up to its end. Returns whether it has ended."""
        rollout = self.rollouts[row]
        records = records[: self.params.max_tokens - len(rollout.ids)]
        tokens = [int(record[0]) for record in records]
        # Stop strings need the tokenizer, so many tokens are first searched at once.
        may_stop = (
            len(tokens) < 2
            or any(token in self.stop_ids for token in tokens)
            or self.has_ended(rollout.ids + tokens, len(tokens))
        )
        for token, (_, logprob, entropy, value) in zip(tokens, records, strict=True):
            require_finite([logprob])
            rollout.ids.append(token)
            rollout.logprobs.append(logprob)
            rollout.entropies.append(entropy)
            rollout.values += [value] if self.value_head else []
            if may_stop and self.has_ended(rollout.ids, 1):
                rollout.stopped = True
                break
        if has_ended := rollout.stopped or len(rollout.ids) == self.params.max_tokens:
            self.on_end()
        return has_ended

    def step(self, logits: Tensor, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Extend each active row. Returns the new tokens, and the indices of unfinished rows."""
        draws = self._draws or self.begin(self.active, logits.shape[1])
        self.draw(draws, logits, hidden)
        new = enumerate(zip(self.active, draws.records[:, -1:].tolist(), strict=True))
        going = [index for index, (row, records) in new if not self.extend(row, records)]
        self.active = [self.active[index] for index in going]
        unfinished = torch.tensor(going, dtype=torch.long, device=self.device)
        self._draws = draws[unfinished]
        return draws.tokens, unfinished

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
