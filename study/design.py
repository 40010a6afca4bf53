"""What is compared, on what, and with which budget."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

LEARNING_RATES = (5e-4, 1e-3)
KL_PRICE = 0.05
"""A nat of KL costs this many standard deviations of the logged rewards, as in PPO's default."""
SEEDS = (0, 1, 2)
FINALISTS = 4
BEST_SHARE = 0.25
SHUFFLED_SHARE = 1 / 3


@dataclass(frozen=True)
class Budget:
    updates: int = 32
    answers_per_update: int = 16
    train_prompts: int = 128
    logged_per_prompt: int = 4
    val_prompts: int = 192
    test_prompts: int = 256


@dataclass(frozen=True)
class Task:
    name: str
    settings: Mapping[str, Any]
    """The model, and how it reads and writes."""
    reward: Mapping[str, Any]
    untrained: Mapping[str, Any]
    """A reward that no method sees."""


@dataclass(frozen=True)
class Variant:
    name: str
    task: Task
    noisy: bool = False


@dataclass(frozen=True)
class Entry:
    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    reads: Literal["logs", "best", "best-of-each", "prompts"] = "logs"
    tuned: bool = True


SENTIMENT = Task(
    "sentiment",
    {"model": "distilbert/distilgpt2", "max_prompt_tokens": 12, "max_completion_tokens": 10},
    # The opening is scored too, which makes a high reward far easier for some prompts.
    {"use": "sentiment", "template": "{prompt}{completion}"},
    {"use": "text_sim"},
)
TRANSLATION = Task(
    "translation",
    {
        "model": "google/flan-t5-small",
        "prompt_template": "translate English to German: {prompt}",
        "max_prompt_tokens": 32,
        "max_completion_tokens": 20,
    },
    {"use": "token_f1", "column": "german"},
    {"use": "text_sim", "model": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"},
)
VARIANTS = (
    Variant("sentiment", SENTIMENT),
    Variant("translation", TRANSLATION),
    Variant("noisy sentiment", SENTIMENT, noisy=True),
)

_PUBLISHED = (
    *("nll", "wbc", "r_gold", "r_lol"),
    *("a_lol", "a_lol_ref_free", "a_lol_seq", "a_lol_kl"),
)
DEFAULT, PUBLISHED, PPO, FEW_CALLS = "auto", "a_lol", "ppo", "rounds, few calls"
IN_TARGETS = (DEFAULT, PUBLISHED, PPO, FEW_CALLS)


def entries(budget: Budget) -> list[Entry]:
    """Each trains on the same number of answers, and otherwise keeps its method's defaults."""
    answers = budget.answers_per_update
    ppo_calls = budget.updates * answers // 2  # It passes over each answer twice.

    def method(name: str, per_item: int = 1) -> dict[str, Any]:
        return {"method": name, "batch_size": answers // per_item}

    def rounds(count: int, calls: int) -> dict[str, Any]:
        return method("a_reg") | {"rounds": count, "rollout_size": calls // count // 2}

    return [
        Entry(DEFAULT, method("auto"), tuned=False),
        Entry("auto, KL weight 0.1", method("auto") | {"kl_weight": 0.1}, tuned=False),
        *(Entry(name, method(name)) for name in _PUBLISHED),
        Entry("best quarter", method("nll"), "best"),
        Entry("best of each", method("nll"), "best-of-each"),
        Entry("a_lol, groups", method("a_lol") | {"value_source": "groups"}),
        Entry("dpo", method("dpo", per_item=2)),
        Entry(PPO, method("ppo"), "prompts"),
        Entry("grpo", method("grpo", per_item=8), "prompts"),
        Entry("rounds", rounds(4, ppo_calls), "prompts"),
        Entry(FEW_CALLS, rounds(5, ppo_calls // 3), "prompts"),
    ]
