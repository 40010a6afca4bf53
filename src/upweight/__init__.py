"""Fine-tune language models on rewards. Only what is exported here is public."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from upweight.data.records import Completion, Example
from upweight.data.sentences import split_sentences
from upweight.errors import UserError
from upweight.run import Run

if TYPE_CHECKING:
    from upweight.api import compare, correct, evaluate, generate, load_policy, read, score, train

__version__ = "0.1.0"

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__ = [
    "Completion",
    "Example",
    "Run",
    "UserError",
    "compare",
    "correct",
    "evaluate",
    "generate",
    "load_policy",
    "read",
    "score",
    "split_sentences",
    "train",
]


def __getattr__(name: str) -> Any:
    """The functions are imported on first use, which keeps `upweight --help` quick."""
    if name not in __all__:
        raise AttributeError(f"module 'upweight' has no attribute {name!r}")
    return getattr(import_module("upweight.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
