"""Scored samples as ordinary rows of data, and the folder that keeps a run's rollouts."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upweight.data import sentence_column
from upweight.data.reading.answer_rows import answer_row, stale_by_name
from upweight.data.reading.episodes import episode_row
from upweight.data.records import Answer, Example, Sentence
from upweight.runtime.files import json_line, remove_partial, write_text
from upweight.runtime.processes import first_only


def scored_row(
    example: Example, answer: Answer, reward: float | None, sentences: Sequence[Sentence]
) -> dict[str, Any]:
    """A sampled answer to `example`, or an episode, in a form that any command reads."""
    if answer.episode:
        row = episode_row(answer, reward)
    else:
        stale = stale_by_name(answer.columns) if example.completions else ()
        row = answer_row(answer, stale=stale) | {"reward": reward}
    if sentences:
        row[sentence_column.COLUMN] = sentence_column.to_cell(answer.text, sentences)
    return row


@dataclass(frozen=True)
class RolloutLog:
    """A file for each rollout, named by its number. One that is sampled again replaces it."""

    folder: Path

    @first_only
    def write(self, number: int, rows: Iterable[Mapping[str, Any]]) -> None:
        lines = (json_line({**row, "rollout": number}) for row in rows)
        write_text(self.folder / f"{number:06}.jsonl", "".join(lines))

    @first_only
    def drop_after(self, number: int) -> None:
        """Delete the later rollouts, since a resumed run may not come as far as before."""
        remove_partial(self.folder)
        for path in self.folder.glob("*.jsonl"):
            if re.fullmatch("[0-9]{6,}", path.stem) and int(path.stem) > number:
                path.unlink()
