"""Fine-tune language models on rewards. Only what is exported here is public."""

__version__ = "0.1.0"

from upweight.api import compare, evaluate, generate, load_policy, read, score, train
from upweight.data.records import Completion, Example
from upweight.errors import UserError
from upweight.run import Run

__all__ = [
    "Completion",
    "Example",
    "Run",
    "UserError",
    "compare",
    "evaluate",
    "generate",
    "load_policy",
    "read",
    "score",
    "train",
]
