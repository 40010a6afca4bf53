"""The study's generated chats as examples, for tests that need ratings whose truth is known."""

from study.tasks import TASKS
from upweight.data.records import Completion, Example


def drawn(task="facts", seed=100):
    """The rated rows, their cases, and the test's cases."""
    return TASKS[task].draw(seed, None, None, None)


def rated(prompt, text, is_liked, **columns):
    return Example(prompt, [Completion(text, float(is_liked), columns=columns, poor=not is_liked)])
