"""What all methods are given, and what those that train a policy share."""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils.rnn import pad_sequence

from upweight.data.records import Example, Group
from upweight.data.splits import HeldOut, Splits
from upweight.data.tokenizing.codec import tokenize
from upweight.engine.batching import distinct_tokens, prompt_of
from upweight.errors import UserError
from upweight.evaluation.intervals import Interval
from upweight.evaluation.summary import AdvantageStats
from upweight.models.adapters import lora_dropout, trainable
from upweight.models.loading import build_beside, build_policy
from upweight.models.reference import Reference
from upweight.models.saving import save_model
from upweight.models.source import ModelSource
from upweight.rewards.total import Rewards
from upweight.runtime import processes
from upweight.runtime.cache import Cache
from upweight.settings.stored import store_settings
from upweight.settings.train import TrainSettings
from upweight.training.checkpoints import Checkpoints
from upweight.training.method import Trainable

log = logging.getLogger(__name__)


class Grouped(Protocol):
    @property
    def group(self) -> Group: ...


Item = TypeVar("Item", bound=Grouped)


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    source: ModelSource
    splits: Splits
    rewards: Rewards
    cache: Cache

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(Path(self.settings.out).expanduser() / "checkpoints")


@dataclass(frozen=True)
class Measured:
    """A method's own figures on held-out data. None of them is a reward."""

    figures: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Interval | None] = field(default_factory=dict)


class Method(Trainable[Item]):
    selects_on: str | None = None
    """The figure that chooses the best model when there is no reward."""
    model: Any

    def __init__(self, job: Job) -> None:
        self.job = job
        self.settings = job.settings
        self.advantage_stats: AdvantageStats | None = None

    @classmethod
    def check(cls, settings: TrainSettings, splits: Splits) -> None:
        """Refuse data that cannot work, before any model loads."""

    def parameters(self) -> dict[str, Parameter]:
        return trainable(self.model)

    def training(self) -> AbstractContextManager[None]:
        return lora_dropout(self.model) if self.settings.dropout_applies else nullcontext()

    def shares(self, items: Sequence[Item]) -> list[list[int]]:
        return processes.divide([item.group for item in items], prompt_of, distinct_tokens)

    def state(self) -> dict[str, Any]:
        return {"rewards": self.job.rewards.state()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.job.rewards.load_state(state["rewards"])

    def measure(self, split: HeldOut) -> Measured:
        return Measured()

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def plan(self, items: int, passes_each: int = 1, share: float = 1.0) -> None:
        """Set the number of updates, and of updates between validations."""
        settings = self.settings
        self.total_steps = _floor(budgeted_steps(settings, items, passes_each) * share)
        spread = math.ceil(self.total_steps / settings.validations)
        self.eval_every = _floor(settings.eval_every * share) if settings.eval_every else spread


class PolicyMethod(Method[Item]):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings = job.settings
        self.policy = build_policy(job.source, settings, settings, settings, job.cache)
        # Up front, since a resumed rollout's prompts hold only the ids of their images.
        for examples in (job.splits.train, job.splits.val, job.splits.test):
            self.policy.codec.meet(examples)
        self.model, self.hardware = self.policy.model, self.policy.hardware
        separate = None
        if settings.reference:
            separate = partial(build_beside, self.policy, settings.with_model(settings.reference))
        self.reference = Reference(self.policy, job.checkpoints.weights, separate)
        if separate:
            with self.reference.active():  # Some methods would first need it after training.
                pass

    def micro_batches(self, items: Sequence[Item]) -> list[list[int]]:
        return self.policy.micro_batches([item.group for item in items])

    def padded(self, rows: Sequence[Tensor]) -> Tensor:
        return pad_sequence(list(rows), batch_first=True).to(self.hardware.device)

    def pinned_steps(self) -> set[int]:
        return {self.reference.step or 0}

    def save(self, folder: Path) -> None:
        save_model(self.model, self.policy.codec.processor, folder)
        store_settings(self.settings, folder)

    def tokenized(self, examples: Sequence[Example], announce: bool = False) -> Sequence[Group]:
        tokenized = tokenize(self.policy.codec, examples)
        if announce and (tokenized.cut_prompts or tokenized.cut_completions):
            log.info(
                "Cut %d prompts and %d answers to --max-prompt-tokens and --max-completion-tokens.",
                tokenized.cut_prompts,
                tokenized.cut_completions,
            )
        return tokenized.groups


def budgeted_steps(settings: TrainSettings, items: int, passes_each: int = 1) -> int:
    per_epoch = math.ceil(items / settings.batch_size) * passes_each
    return settings.steps or max(_ceil((settings.epochs or 1) * per_epoch), settings.rounds or 1)


def require_answers(settings: TrainSettings, splits: Splits) -> None:
    if not any(example.completions for example in splits.train):
        raise UserError(
            f"{settings.method} learns from answers, and {settings.data} has no column of them. "
            "Name it with --completion-column, or leave --method out and give a --reward."
        )


# Rounded first, because 100 * 0.29 falls just short of 29, and 25 * 0.28 just beyond 7.
def _floor(steps: float) -> int:
    return max(1, math.floor(round(steps, 9)))


def _ceil(steps: float) -> int:
    return math.ceil(round(steps, 9))
