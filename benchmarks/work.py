"""What a side is asked to do, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

LORA_RANK, LORA_ALPHA = 16, 32
A_LOL_CLIP, DPO_BETA = 0.9, 0.1
PPO_CLIP, PPO_KL_WEIGHT, PPO_VALUE_WEIGHT, PPO_LAMBDA = 0.2, 0.05, 0.1, 0.95
ONLINE = ("grpo", "ppo", "sample")

Mode = Literal["time", "search", "count", "operators", "shapes"]
"""The last two are profiles."""


class Lengths(NamedTuple):
    """The most tokens in a prompt and in a given answer, and the tokens in a sampled one."""

    prompt: int = 640
    answer: int = 128
    sampled: int = 64
    opening: int = 0
    """Tokens before every prompt, as of a system prompt with its tools. They count in `prompt`."""
    turns: int = 1
    """Examples that follow each other as the turns of one conversation."""


@dataclass(frozen=True)
class Pair:
    """Templated and cut text with its ids, so that every side gets the same tokens."""

    prompt: str
    chosen: str
    rejected: str
    prompt_ids: Sequence[int]
    chosen_ids: Sequence[int]
    rejected_ids: Sequence[int]
    advantage: float

    @property
    def tokens(self) -> int:
        return len(self.prompt_ids) + len(self.chosen_ids)


@dataclass(frozen=True)
class Task:
    """One run of one side."""

    side: str
    method: str
    model: str
    dtype: str
    pairs: Sequence[Pair]
    batch: int
    updates: int
    samples: int
    lora: bool
    nf4: bool
    lengths: Lengths
    warmup: int
    """How many of the updates come before the clock starts."""
    settings: dict[str, Any]
    mode: Mode = "time"
    checkout: str = ""
    """The upweight to run, if not the installed one."""

    @property
    def batches(self) -> list[Sequence[Pair]]:
        return [self.pairs[at : at + self.batch] for at in range(0, len(self.pairs), self.batch)]

    @property
    def learning_rate(self) -> float:
        return 2e-4 if self.lora else 2e-5

    @property
    def sampled_tokens(self) -> int:
        """No side may end an answer early, so all sample this many."""
        rollouts = 1 + self.warmup if self.method in ONLINE else 0
        return rollouts * self.batch * self.samples * self.lengths.sampled


@dataclass(frozen=True)
class Result:
    """What was measured in one run."""

    seconds: float = 0.0
    peak_bytes: int = 0
    losses: list[float] = field(default_factory=list)
    trained_weights: int = 0
    flops: int = 0
    ended_at: float = 0.0
    note: str = ""
    """The profile, or the operators whose FLOPs could not be counted."""
    error: str = ""


def id_reward(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """A reward that costs no time, and differs between answers."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]
