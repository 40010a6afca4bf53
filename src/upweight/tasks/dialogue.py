"""DailyDialog, and the form that all dialogue prompts take."""

from collections.abc import Iterator, Sequence

from upweight.data.records import Message
from upweight.tasks.source import Split, TaskSource
from upweight.tasks.task import Converted, Dropped, exchange

CONTEXT_TURNS = 5
_NOT_DIALOGUES = ("dialogues_act*", "dialogues_emotion*", "dialogues_topic*", "readme*", "licen*")


def as_messages(turns: Sequence[str]) -> list[Message]:
    """Speakers alternate, and the last turn is the user's."""
    return [
        Message(role="user" if (len(turns) - index) % 2 else "assistant", content=turn)
        for index, turn in enumerate(turns)
    ]


def convert(source: TaskSource) -> Converted:
    for split, texts in _dialogues(source):
        turns = [text.strip() for text in texts if text.strip()]
        if len(turns) <= CONTEXT_TURNS:
            yield Dropped(f"the dialogue has no turn after the first {CONTEXT_TURNS}")
        for end in range(CONTEXT_TURNS, len(turns)):
            prompt = as_messages(turns[end - CONTEXT_TURNS : end])
            yield exchange(prompt, turns[end], split, unit=turns[0])


def _dialogues(source: TaskSource) -> Iterator[tuple[Split | None, list[str]]]:
    files = source.split_files("*.txt", skip=_NOT_DIALOGUES)
    if not files:
        for record in source.records(also="dialogues_*.txt"):
            yield record.split, record.items("dialog", str)
    for file in files:
        for record in source.lines(file):
            yield record.split, record.text("line").split("__eou__")
