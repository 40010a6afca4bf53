"""What a task declares, and what its converter yields."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upweight.settings.yaml_files import read_yaml
from upweight.tasks.source import Split, TaskSource


@dataclass(frozen=True, slots=True)
class PreparedRow:
    """One line of a prepared file."""

    values: Mapping[str, Any]
    split: Split | None
    """None where the source does not say."""
    unit: str | None = None
    """Where a split must be cut, rows of one unit stay together. Default: those of one prompt."""
    folder: str = ""
    """A subfolder of the output, for rows that go beside the task's own."""
    not_for_training: str | None = None
    """Why the row may be held out, but is dropped if it falls in the training split."""
    picture: str = ""
    """Its image's digest or id. Rows that differ in it are different prompts."""


@dataclass(frozen=True, slots=True)
class Dropped:
    """A source row that is left out. The reason follows "Dropped 3 rows: "."""

    reason: str


Converted = Iterable[PreparedRow | Dropped]


@dataclass(frozen=True, slots=True)
class Task:
    """A public data set's converter, and the settings that go with it."""

    name: str
    converter: Callable[[TaskSource], Converted]
    aliases: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """The settings of `prepare` that its converter reads, and other tasks refuse."""

    @property
    def defaults(self) -> Mapping[str, Any]:
        """Settings that lie beneath a recipe and the flags."""
        return read_yaml(Path(__file__).with_name("defaults.yaml"))[self.name]


def exchange(
    prompt: Any, answer: str, split: Split | None, unit: str | None = None, **columns: Any
) -> PreparedRow | Dropped:
    """The row of a prompt and its answer, unless either is empty."""
    if not prompt or not answer.strip():
        return Dropped("the prompt or the answer is empty")
    return PreparedRow({"prompt": prompt, "completion": answer, **columns}, split, unit)
