"""Dialogue grounded in a sentence of knowledge: Wizard of Wikipedia (WoW) and FaithDial."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from upweight.data.records import Message
from upweight.tasks.dialogue import as_messages
from upweight.tasks.source import SourceRow, Split, TaskSource
from upweight.tasks.task import Converted, Dropped, PreparedRow, exchange

log = logging.getLogger(__name__)

MAX_HISTORY_TOKENS = 400
_NAMES = {"wow": "WoW", "faithdial": "FaithDial", "model": "a model's answers"}
_FAITHFUL_LABELS = {"entailment", "fully attributable"}

Corpus = Literal["wow", "faithdial", "model"]


@dataclass(frozen=True, slots=True)
class GroundedTurn:
    """One answer in a dialogue, with the knowledge that it draws on."""

    corpus: Corpus
    split: Split | None
    knowledge: str
    history: Sequence[str]
    answer: str
    labelled_faithful: bool = False


def convert(source: TaskSource, train_on: Sequence[Corpus]) -> Converted:
    turns = [turn for record in source.records() for turn in _turns(record)]
    test_on = train_on
    if any(turn.corpus == "faithdial" and turn.split == "test" for turn in turns):
        test_on = ["faithdial"]
    else:
        log.warning("The source lacks FaithDial's test split, which the published runs use.")
    stand_in = "faithdial" in train_on and all(turn.corpus != "faithdial" for turn in turns)
    if stand_in:
        log.warning("Answers that the source labels as faithful stand in for FaithDial.")

    for turn in turns:
        row = _row(turn, source)
        wanted = test_on if turn.split == "test" else train_on
        if turn.corpus in wanted or (stand_in and turn.labelled_faithful):
            yield row
        else:
            yield Dropped(f"from {_NAMES[turn.corpus]}, which the task leaves out")
        in_wow_training = turn.corpus == "wow" and turn.split in ("train", None)
        if in_wow_training and "faithdial" in train_on and isinstance(row, PreparedRow):
            yield replace(row, folder="wow")  # The published runs fit TF-IDF on these alone.


def _row(turn: GroundedTurn, source: TaskSource) -> PreparedRow | Dropped:
    history = [text.strip() for text in turn.history if text.strip()]
    if not history:
        return Dropped("the turn has no history")
    if turn.knowledge in ("", "no_passages_used"):
        return Dropped("the turn used no knowledge")
    opening = history[0]
    while len(history) > 1 and source.exceeds(history, MAX_HISTORY_TOKENS):
        del history[0]
    prompt = [Message(role="system", content=turn.knowledge), *as_messages(history)]
    return exchange(prompt, turn.answer, turn.split, opening, knowledge=turn.knowledge)


def _turns(record: SourceRow) -> Iterator[GroundedTurn]:
    if record.has("dialog"):
        yield from _wizard_turns(record)
    elif record.has("utterances"):
        yield from map(_faithdial_turn, record.children("utterances"))
    elif isinstance(record.values.get("history"), list):
        yield _faithdial_turn(record)
    else:
        yield _annotated_turn(record)


def _wizard_turns(dialogue: SourceRow) -> Iterator[GroundedTurn]:
    history: list[str] = []
    for utterance in dialogue.children("dialog"):
        text = utterance.text("text")
        if "wizard" in utterance.text("speaker").lower():
            checked = utterance.values.get("checked_sentence") or {}
            knowledge = next(iter(checked.values()), "").strip()
            yield GroundedTurn("wow", dialogue.split, knowledge, tuple(history), text)
        history.append(text)


def _faithdial_turn(record: SourceRow) -> GroundedTurn:
    history = record.items("history", str)
    return GroundedTurn(
        "faithdial", record.split, record.text("knowledge"), history, record.text("response")
    )


def _annotated_turn(record: SourceRow) -> GroundedTurn:
    """A WoW turn from the tables of Q², BEGIN or the FaithDial audit, which are pooled."""
    label = record.text("BEGIN", "begin_label") if record.has("BEGIN", "begin_label") else ""
    return GroundedTurn(
        corpus="model" if record.has("model_name") else "wow",
        split=None,
        knowledge=record.text("knowledge", "evidence"),
        history=[record.text("message", "history")],
        answer=record.text("gold", "response"),
        labelled_faithful=label.lower() in _FAITHFUL_LABELS,
    )
