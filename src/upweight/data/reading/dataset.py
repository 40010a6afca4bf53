"""Reading a data source: whole and grouped by prompt, or row by row."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import xxhash

from upweight.data.reading import sentence_column
from upweight.data.reading.columns import NAMES, named, sparse_roles
from upweight.data.reading.layouts import SCORE_ROLES, Layout, recognise
from upweight.data.reading.locations import read_rows, source_folder
from upweight.data.reading.parsing import NO_PROMPT, Parsed, parse
from upweight.data.reading.pictures import PictureReader
from upweight.data.reading.rows import Row, jsonable
from upweight.data.records import Completion, Example, RewardKind, Sentence
from upweight.data.tokenizing.prompts import template_columns
from upweight.errors import UserError
from upweight.settings.data import ReadSettings
from upweight.settings.prompts import PromptSettings

log = logging.getLogger(__name__)

SAMPLE_ROWS = 1000
"""How many rows decide the layout."""


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    """One for each prompt, in the order of first appearance."""
    layout: str
    columns: dict[str, str]
    """The column that was read for each role."""
    rows: int
    """How many rows the examples were made from. Dropped rows come on top."""
    dropped: dict[str, int]
    """How many rows were left out, by reason."""

    @property
    def reward_kind(self) -> RewardKind:
        if self.columns.keys().isdisjoint((*SCORE_ROLES, "sentences")):
            return "implied"
        return "logits" if self.layout == "pro" else "scores"

    def describe(self) -> str:
        answers = sum(len(example.completions) for example in self.examples)
        roles = ", ".join(f"{role} from {column!r}" for role, column in self.columns.items())
        left_out = f"; left out: {_counts(self.dropped)}" if self.dropped else ""
        return (
            f"{_some(self.rows, 'row')}, {_some(len(self.examples), 'prompt')}, "
            f"{_some(answers, 'answer')} ({self.layout} layout: {roles}){left_out}"
        )


@dataclass(frozen=True, slots=True)
class Record:
    """One row of the input."""

    _row: Row
    _parsed: Parsed
    _layout: Layout
    _pictures: PictureReader | None

    @property
    def row(self) -> dict[str, Any]:
        """The row as the file has it, ready to be written as JSON in any folder."""
        values = self._row.values
        if self._pictures and self.example.images:
            values = dict(values)
            for role, column in self._layout.columns.items():
                if column in values:
                    is_source = role in ("image", "images")
                    values[column] = self._pictures.absolute(values[column], is_source)
        return jsonable(values)

    @property
    def where(self) -> str:
        return self._row.where

    @property
    def example(self) -> Example:
        return self._parsed.example

    def with_rewards(
        self,
        totals: Sequence[float | None],
        components: Sequence[Mapping[str, float | None]],
        sentences: Sequence[Sequence[Sentence]] = (),
    ) -> dict[str, Any]:
        """The row with new rewards, given in the order of `example.completions`."""
        new = {
            "reward": self._cell(totals, empty=None),
            "reward_components": self._cell(components, empty={}),
        }
        if any(sentences):
            texts = (one.text for one in self.example.completions)
            entries = list(map(sentence_column.to_cell, texts, sentences))
            new[sentence_column.COLUMN] = self._cell(entries, empty=None)
        replaced = named(self._row.values, [*new, sentence_column.COLUMN])
        return {k: v for k, v in self.row.items() if k not in replaced} | jsonable(new)

    def _cell(self, values: Sequence[Any], empty: Any) -> Any:
        """A value for each answer in the row's own order, or the only answer's value."""
        placed = dict(zip(self._parsed.positions, values, strict=True))
        ordered = [placed[position] for position in sorted(placed)]
        return ordered if len(ordered) > 1 else next(iter(ordered), empty)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Examples hold no cycles, and searching a million of them again and again is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def read_dataset(source: str | Path, settings: ReadSettings, split: str = "train") -> Dataset:
    """Read a file, a folder's split or a hub data set's split, and group its rows by prompt."""
    dropped: Counter[str] = Counter()
    layout, records = _open(source, settings, split, dropped)
    template = settings.prompt_template if isinstance(settings, PromptSettings) else None
    context = template_columns(template or "")  # Rows that differ in one of these are no group.
    groups: dict[bytes, Example] = {}
    first_flawed: dict[str, str] = {}
    rows = 0
    for record in records:
        example, flaw = record.example, record._parsed.flaw
        filled_in = [example.columns.get(column) for column in context]
        if flaw and not (flaw == NO_PROMPT and any(filled_in)):
            dropped[flaw] += 1
            first_flawed.setdefault(flaw, record.where)
            continue
        rows += 1
        # Hashed, since the keys themselves would be a second copy of every prompt.
        key = xxhash.xxh3_128_digest(f"{example.key}{filled_in!a}".encode())
        if (first := groups.setdefault(key, example)) is not example:
            cast(list[Completion], first.completions).extend(example.completions)
    if not groups:
        raise UserError(
            f"{source} has no usable row ({_counts(dropped)}). The columns read are "
            f"{layout.columns}; --prompt-column and --completion-column choose others."
        )
    for flaw, where in first_flawed.items():
        log.warning(f"Left out {_some(dropped[flaw], 'row')} with {flaw}. The first: {where}.")
    examples = _told_apart(groups) if context else list(groups.values())
    return Dataset(examples, layout.name, layout.columns, rows, dict(dropped))


def stream(source: str | Path, settings: ReadSettings, split: str = "train") -> Iterator[Record]:
    """Every row in order, ungrouped. That includes those with no prompt or no answer."""
    dropped: Counter[str] = Counter()
    yield from _open(source, settings, split, dropped)[1]
    if dropped:
        log.info(f"Passed over lines of {source} that hold no data: {_counts(dropped)}.")


def _told_apart(groups: Mapping[bytes, Example]) -> list[Example]:
    """Only shared prompts get a context, so that runs with other templates can still be paired."""
    hashes = [xxhash.xxh3_128_digest(example.key.encode()) for example in groups.values()]
    uses = Counter(hashes)
    return [
        replace(example, context=key.hex()) if uses[shared] > 1 else example
        for shared, (key, example) in zip(hashes, groups.items(), strict=True)
    ]


def _open(
    source: str | Path, settings: ReadSettings, split: str, dropped: Counter[str]
) -> tuple[Layout, Iterator[Record]]:
    rows = read_rows(source, split, settings, dropped)
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        raise UserError(f"{source} is empty: it has no rows of data. Check how it was exported.")
    layout = recognise(sample, settings)
    checked = chain(sample, _without_surprises(rows, sample, layout, sparse_roles(settings)))
    text_alone = settings.image_column == "none"
    pictures = None if text_alone else PictureReader(source_folder(source, split))
    return layout, (
        Record(row, parse(row, layout, number, pictures), layout, pictures)
        for number, row in enumerate(checked)
    )


def _without_surprises(
    rows: Iterator[Row], sample: list[Row], layout: Layout, sparse: Sequence[str]
) -> Iterator[Row]:
    """Answers or scores that begin after the sample are refused. `sparse` roles are taken up."""
    seen = {column for row in sample for column in row.values}
    watched = () if "reward" in layout.columns else NAMES["reward"]
    watched += NAMES["completion"] if layout.name == "prompts" else ()
    for row in rows:
        if new := row.values.keys() - seen:
            for column in named(new, watched):
                raise row.error(
                    column,
                    f"none of the first {SAMPLE_ROWS:,} rows has this column. "
                    "Add it to the first row, as null if there is no value.",
                )
            for role in sparse:
                for column in named(new, NAMES[role]):
                    layout.columns.setdefault(role, column)
            seen |= new
        yield row


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _counts(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{reason} ({count:,})" for reason, count in dropped.items())
