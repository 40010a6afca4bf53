"""What is compared, on what, and with which budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

SEEDS = (0, 1, 2)
TRAINING = {"chat": False, "lr": 1e-3, "schedule": "constant", "val": "none", "test": "none"}
"""For every method. At a constant rate, each checkpoint is where a shorter run would have ended."""


@dataclass(frozen=True)
class Budget:
    updates: int = 24
    points: int = 3
    """Checkpoints on each curve, evenly spaced."""
    test_prompts: int = 64
    """For each seed, which has prompts of its own."""

    @property
    def checkpoints(self) -> range:
        every = self.updates // self.points
        return range(every, self.updates + 1, every)


@dataclass(frozen=True)
class Task:
    name: str
    settings: Mapping[str, Any]
    """The model, and how it reads and writes."""
    reward: Mapping[str, Any]
    answers_per_update: int = 16
    own_answers: int = 4
    """How many the model logs for each prompt. With 0, the logs are people's, with thumbs."""

    def train_prompts(self, budget: Budget) -> int:
        """As many as make one pass over the logs."""
        return budget.updates * self.answers_per_update // max(self.own_answers, 1)


@dataclass(frozen=True)
class Entry:
    name: str
    settings: Mapping[str, Any]
    reads: Literal["logs", "liked", "prompts"] = "logs"


TASKS = (
    Task(
        "sentiment",
        {"model": "distilbert/distilgpt2", "max_prompt_tokens": 12, "max_completion_tokens": 10},
        # The opening is scored too, which makes a high reward far easier for some prompts.
        {"use": "sentiment", "template": "{prompt}{completion}"},
    ),
    Task(
        "translation",
        {
            "model": "google/flan-t5-small",
            "prompt_template": "translate English to German: {prompt}",
            "max_prompt_tokens": 32,
            "max_completion_tokens": 20,
        },
        {"use": "token_f1", "column": "german"},
    ),
    Task(
        "chat",
        {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "max_prompt_tokens": 48,
            "max_completion_tokens": 16,
        },
        {"use": "sentiment"},
        answers_per_update=8,
        own_answers=0,
    ),
)
DEFAULT, ONLINE_DEFAULT = "a_topr", "grpo"
_GROUP, _ROUNDS = 8, 4


def entries(task: Task, budget: Budget) -> list[Entry]:
    """Each trains on the same number of answers, and otherwise keeps its method's defaults."""
    size = task.answers_per_update
    offline = [
        *(
            Entry(name, {"method": name, "batch_size": size})
            for name in (DEFAULT, "a_lol", "a_lol_seq", "a_reg", "kto")
        ),
        Entry("sft", {"method": "sft", "batch_size": size, "imitate": "all"}, "liked"),
    ]
    if not task.own_answers:
        return offline
    # With as many calls of the reward as the logs took.
    online = {"method": ONLINE_DEFAULT, "batch_size": size // _GROUP, "kl_weight": 0.04}
    rounds = {"method": "a_reg", "batch_size": size, "rounds": _ROUNDS, "samples": 2}
    rounds["rollout_size"] = budget.updates * size // _ROUNDS // 2
    return [*offline, Entry(ONLINE_DEFAULT, online, "prompts"), Entry("rounds", rounds, "prompts")]
