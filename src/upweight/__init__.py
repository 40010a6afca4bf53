"""Fine-tune language models on rewards. Only what is exported here is public."""

import logging
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from upweight.data.records import Completion, Example
from upweight.data.sentences import split_sentences
from upweight.data.tokenizing.sequences import TokenSequence
from upweight.errors import UserError
from upweight.run import Run

if TYPE_CHECKING:
    from upweight.api import (
        compare,
        correct,
        evaluate,
        generate,
        load_policy,
        read,
        score,
        tokenize,
        train,
    )
    from upweight.losses.batch import Batch
    from upweight.losses.records import Loss, Mean
    from upweight.methods.method import Method
    from upweight.settings.base import Settings
    from upweight.sources.comparisons.source import Labels, Pairs
    from upweight.sources.logs.source import Logs
    from upweight.sources.online.source import Rollouts

__version__ = "0.3.0"

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# On import it complains of a missing inference kernel, which upweight never uses.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

_LAZY = {
    **dict.fromkeys(
        ("compare", "correct", "evaluate", "generate", "load_policy", "read", "score", "train"),
        "api",
    ),
    "tokenize": "api",
    "Batch": "losses.batch",
    "Loss": "losses.records",
    "Mean": "losses.records",
    "Method": "methods.method",
    "Settings": "settings.base",
    "Labels": "sources.comparisons.source",
    "Logs": "sources.logs.source",
    "Pairs": "sources.comparisons.source",
    "Rollouts": "sources.online.source",
}
"""The module of each name that is imported on first use, which keeps `upweight --help` quick."""

__all__ = [
    "Batch", "Completion", "Example", "Labels", "Logs", "Loss", "Mean", "Method", "Pairs",
    "Rollouts", "Run", "Settings", "TokenSequence", "UserError", "compare", "correct", "evaluate",
    "generate", "load_policy", "read", "score", "split_sentences", "tokenize", "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'upweight' has no attribute {name!r}")
    return getattr(import_module(f"upweight.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
