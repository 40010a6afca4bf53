"""How a file stores an answer's sentences: as texts, so that no splitter is needed to read them."""

from collections.abc import Mapping, Sequence
from typing import Any

from upweight.data.cells import ScoreReader, is_unscored
from upweight.data.records import Sentence
from upweight.data.rows import CellError

COLUMN = "sentence_rewards"


def to_cell(answer: str, sentences: Sequence[Sentence]) -> list[dict[str, Any]]:
    return [{"text": answer[one.start : one.end], "reward": one.reward} for one in sentences]


def from_cell(answer: str, cell: Any, score: ScoreReader) -> tuple[Sentence, ...]:
    if cell is None:
        return ()
    if not isinstance(cell, list | tuple) or not all(map(_is_entry, cell)):
        raise CellError(
            f'{cell!r:.80} is no list of {{"text": ..., "reward": ...}}. '
            "Give each sentence's text with a finite number."
        )
    sentences, end = [], 0
    for entry in cell:
        text = entry["text"].strip()
        if (start := answer.find(text, end)) < 0:
            raise CellError(
                f"the sentence {text!r:.80} is not in the answer, or is out of order. "
                "If the answer was edited, drop this column and score it again."
            )
        end, reward = start + len(text), score(entry["reward"])
        assert reward is not None
        sentences.append(Sentence(start, end, reward))
    return tuple(sentences)


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, Mapping):
        return False
    text, reward = entry.get("text"), entry.get("reward")
    return isinstance(text, str) and bool(text.strip()) and not is_unscored(reward)
