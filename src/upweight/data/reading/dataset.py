"""Reading a data source: whole and grouped by prompt, or row by row."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any, cast

import xxhash

from upweight.data import sentence_column
from upweight.data.columns import MORE_REWARDS, NAMES, RANKS, SAMPLE_ROWS, named, sparse_roles
from upweight.data.dialects.unknown import Remarks
from upweight.data.long_texts import MAX_TEXT_CHARS, has_long_text, with_bounded_texts
from upweight.data.prompt_templates import template_columns
from upweight.data.reading.context_columns import context_roles
from upweight.data.reading.corrections import add_corrections
from upweight.data.reading.episodes import task_columns, with_copies_joined
from upweight.data.reading.layouts import DataLayout, recognise
from upweight.data.reading.locations import MANIFEST, Source
from upweight.data.reading.parsing import NO_PROMPT, parse
from upweight.data.reading.pictures import PictureReader
from upweight.data.reading.references import mark_poor
from upweight.data.reading.score_columns import has_scores, two_names
from upweight.data.reading.scored_turns import (
    MAX_CONTEXT_TURNS,
    Keyed,
    by_scored_turn,
    with_last_turn_score,
)
from upweight.data.reading.streams import streams
from upweight.data.records import Answer, Completion, Example, RewardKind, Sentence
from upweight.data.rows import CellError, Row, jsonable
from upweight.errors import UserError
from upweight.runtime.terminal import counted
from upweight.settings.data import ReadSettings
from upweight.settings.episodes import EpisodeSettings
from upweight.settings.prompts import PromptSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """A whole data source, grouped by prompt, and how it was read."""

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
        if not has_scores(self.layout, self.columns):
            return "implied"
        return "logits" if self.layout == "pro" else "scores"

    def describe(self) -> str:
        answers = sum(len(example.completions) for example in self.examples)
        roles = ", ".join(f"{role} from {column!r}" for role, column in self.columns.items())
        left_out = f"; left out: {_counts(self.dropped)}" if self.dropped else ""
        return (
            f"{counted(self.rows, 'row')}, {counted(len(self.examples), 'prompt')}, "
            f"{counted(answers, 'answer')} ({self.layout} layout: {roles}){left_out}"
        )


@dataclass(frozen=True, slots=True)
class ParsedRow:
    """One row of the input with its example, for commands that write the rows again."""

    _row: Row
    _layout: DataLayout
    _pictures: PictureReader | None
    example: Example
    _positions: list[int]
    """Where each of the example's answers stands in the row."""
    drop_reason: str | None
    """Why the row cannot be learned from, if so."""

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
    def answers(self) -> list[Answer]:
        """The logged answers. They get no gold, since each would be compared with itself."""
        return list(map(self.example.answer, self.example.completions))

    @property
    def is_episode(self) -> bool:
        return any(one.episode for one in self.example.completions)

    def scored_turns(self) -> list[Keyed]:
        """An example for each turn of the conversation that has a score of its own."""
        if self._layout.name != "chat" or self.is_episode:
            return []
        try:
            return list(by_scored_turn(self.example, self._layout.score))
        except CellError as error:
            raise self._row.error(self._layout.columns["messages"], str(error)) from None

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
        placed = dict(zip(self._positions, values, strict=True))
        ordered = [placed[position] for position in sorted(placed)]
        return ordered if len(ordered) > 1 else next(iter(ordered), empty)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Examples hold no cycles, and the garbage collector is slow to scan a million of them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_gc_paused()
def read_dataset(
    source: Source, settings: ReadSettings, split: str = "train", asks: bool = False
) -> Dataset:
    """Read a file, or one split of a folder or a hub data set, and group its rows by prompt.

    With `asks`, it is an error if columns look like scores but none is clearly the reward.
    Without, it is a warning.
    """
    dropped: Counter[str] = Counter()
    template = settings.prompt_template if isinstance(settings, PromptSettings) else None
    context = template_columns(template or "")  # They are part of the prompt.
    groups: dict[bytes, Example] = {}
    first_dropped: dict[str, str] = {}
    turn_scores: dict[str, str] = {}
    has_environment = isinstance(settings, EpisodeSettings) and bool(settings.environment)
    copies: Counter[bytes] = Counter()
    corrected: set[str] = set()
    rows = cut_turns = 0
    for record in _records(source, settings, split, dropped, asks):
        layout = record._layout
        if name := layout.columns.get("corrected"):
            corrected.add(name)
        example, drop_reason = record.example, record.drop_reason
        filled_in = [example.columns.get(column) for column in context]
        if has_environment:
            # An environment may read any column, or draw a new task for each of equal rows.
            task = xxhash.xxh3_128_digest(f"{example.key}{task_columns(example)!a}".encode())
            copies[task] += not record.is_episode
            filled_in.append([task, 0 if record.is_episode else copies[task]])
        if drop_reason and not (drop_reason == NO_PROMPT and any(filled_in)):
            dropped[drop_reason] += 1
            first_dropped.setdefault(drop_reason, record.where)
            continue
        rows += 1
        by_turn = record.scored_turns()
        if by_turn or any(c.episode and c.episode["turn_rewards"] for c in example.completions):
            turn_scores = {"turn_rewards": layout.columns["messages"]}
        # Hashed, since the keys themselves would be a second copy of every prompt.
        keyed = by_turn or [Keyed(example, xxhash.xxh3_128(example.key.encode()))]
        for one, hashed, is_cut in keyed:
            hashed.update(ascii(filled_in).encode())
            cut_turns += is_cut
            if (first := groups.setdefault(hashed.digest(), one)) is not one:
                cast(list[Completion], first.completions).extend(one.completions)
    if not groups:
        raise UserError(
            f"{source} has no usable row ({_counts(dropped)}). The columns read are "
            f"{layout.columns}; --prompt-column and --completion-column choose others."
        )
    for reason, where in first_dropped.items():
        log.warning(
            f"Left out {counted(dropped[reason], 'row')} with {reason}. The first: {where}."
        )
    if cut_turns:
        log.warning(
            f"The context of {counted(cut_turns, 'scored turn')} is cut to the system prompt and "
            f"the last {MAX_CONTEXT_TURNS} turns."
        )
    examples = _with_contexts(groups) if context or has_environment else list(groups.values())
    if has_environment:
        examples = with_copies_joined(examples)
    columns = add_corrections(examples, layout.name, layout.columns | turn_scores, corrected)
    mark_poor(examples, layout.name, columns)
    return Dataset(examples, layout.name, columns, rows, dict(dropped))


@_gc_paused()
def read_each(source: Source, settings: ReadSettings, split: str = "train") -> list[Example]:
    """An example for every row, in order. Unlike those of `stream`, they know their `gold`."""
    examples, turn_scores, corrected = [], {}, set()
    for record in stream(source, settings, split):
        example, layout = record.example, record._layout
        if name := layout.columns.get("corrected"):
            corrected.add(name)
        if record.scored_turns():
            turn_scores = {"turn_rewards": layout.columns["messages"]}
            example = with_last_turn_score(example, layout.score)
        examples.append(example)
    columns = add_corrections(examples, layout.name, layout.columns | turn_scores, corrected)
    mark_poor(examples, layout.name, columns)
    return examples


def stream(source: Source, settings: ReadSettings, split: str = "train") -> Iterator[ParsedRow]:
    """Every row in order, ungrouped. That includes those with no prompt or no answer."""
    dropped: Counter[str] = Counter()
    yield from _records(source, settings, split, dropped)
    if dropped:
        log.info(f"Passed over lines of {source} that hold no data: {_counts(dropped)}.")


def _with_contexts(groups: Mapping[bytes, Example]) -> list[Example]:
    """Give a context only to prompts that repeat, so that other keys stay the same in all runs."""
    hashes = [xxhash.xxh3_128_digest(example.key.encode()) for example in groups.values()]
    uses = Counter(hashes)
    return [
        replace(example, context=key.hex()) if uses[shared] > 1 else example
        for shared, (key, example) in zip(hashes, groups.items(), strict=True)
    ]


def _records(
    source: Source,
    settings: ReadSettings,
    split: str,
    dropped: Counter[str],
    asks: bool | None = None,
) -> Iterator[ParsedRow]:
    """Each of several files has its own column names and image folder, but all hold one kind."""
    numbers, kinds, too_long = count(), set(), []
    has_episodes = isinstance(settings, EpisodeSettings) and settings.has_episodes
    remarks = Remarks()
    for one, rows, reading, folder in streams(source, split, settings, dropped, remarks):
        sample = list(islice(rows, SAMPLE_ROWS))
        if not sample:
            left_out = f" Left out: {_counts(dropped)}." if dropped else ""
            raise UserError(
                f"{one} is empty: it has no rows of data.{left_out} Check how it was exported."
            )
        layout = recognise(sample, reading)
        # `stream` passes None, as it reads no scores. A prepared folder's columns are known.
        if layout.question and asks is not None and not (folder / MANIFEST).is_file():
            if asks:
                raise UserError(layout.question)
            log.warning(layout.question)
        scores = "with scores" if has_scores(layout.name, layout.columns) else "without scores"
        kinds.add(f"the {layout.name} layout {scores}")
        if len(kinds) > 1:
            raise UserError(
                f"{one} is unlike the files before it: they mix {' and '.join(sorted(kinds))}. "
                "Give files of one kind."
            )
        pictures = None if settings.image_column == "none" else PictureReader(folder)
        rest = _check_late_columns(rows, sample, layout, reading)
        for row, number in zip(chain(sample, rest), numbers, strict=False):
            with remarks.about(row.where):
                example, positions, reason = parse(row, layout, number, pictures, has_episodes)
            if has_long_text(example):
                example = with_bounded_texts(example)
                too_long.append(row.where)
            yield ParsedRow(row, layout, pictures, example, positions, reason)
    remarks.warn()
    if too_long:
        log.warning(
            f"Cut a text to the limit of {MAX_TEXT_CHARS:,} characters in "
            f"{counted(len(too_long), 'row')}. The first: {too_long[0]}."
        )


def _check_late_columns(
    rows: Iterator[Row], sample: list[Row], layout: DataLayout, settings: ReadSettings
) -> Iterator[Row]:
    """Refuse answer or score columns that first appear after the sample. Add sparse ones."""
    seen = {column for row in sample for column in row.values}
    sparse = {role: NAMES[role] for role in sparse_roles(settings)} | context_roles(settings)
    reward, has_answers = layout.columns.get("reward"), layout.name != "prompts"
    more = (*MORE_REWARDS, *RANKS, "label") if has_answers else ()
    rewards = () if settings.reward_column else NAMES["reward"] + more
    watched = (() if reward else rewards) + (() if has_answers else NAMES["completion"])
    for row in rows:
        if new := row.values.keys() - seen:
            for column in named(new, watched):
                raise row.error(
                    column,
                    f"none of the first {SAMPLE_ROWS:,} rows has this column. "
                    "Add it to the first row, as null if there is no value.",
                )
            if reward and reward not in row.values:
                for column in named(new, rewards):
                    raise two_names(row, reward, column)
            for role, names in sparse.items():
                for column in named(new, names):
                    layout.columns.setdefault(role, column)
            seen |= new
        yield row


def _counts(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{reason} ({rows:,})" for reason, rows in dropped.items())
