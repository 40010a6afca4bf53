"""One row, in a known layout, to an `Example`, with errors that name its line and column."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

from upweight.data import cells, chats, sentence_column
from upweight.data.columns import CONTEXT_NAMES, IMAGE_ROLES, NAMES, listing, plain
from upweight.data.dialects.turns import FINISH_KEYS, flaw_of
from upweight.data.reading import conversations
from upweight.data.reading.context_columns import JOINS, with_context, with_history, with_system
from upweight.data.reading.conversations import Exchange, Reply
from upweight.data.reading.episodes import as_episode
from upweight.data.reading.layouts import DataLayout
from upweight.data.reading.pictures import PictureReader, require_no_media, with_names
from upweight.data.reading.score_columns import SCORE_ROLES, rank_rewards
from upweight.data.records import (
    Completion,
    Example,
    Message,
    Picture,
    Prompt,
    Sentence,
    as_messages,
)
from upweight.data.rows import CellError, Row, quote, too_deep
from upweight.data.template_columns import TEMPLATE_COLUMNS
from upweight.runtime.cache import digest
from upweight.runtime.terminal import counted

Value = TypeVar("Value")

_RANKED = ("pairs", "pro", "pro-scored", "ranked")
_OPTIONAL = (*SCORE_ROLES, *IMAGE_ROLES, "sentences", "metadata", "rank", *CONTEXT_NAMES, *JOINS)
_JOINING = (*CONTEXT_NAMES, *JOINS)
_NOT_PASSED_ON = ("prompt", "reward", "components", "sentences", "image", "images")
_EMPTY: Mapping[str, Any] = {}  # shared, since a million empty dicts add up
Parsed = tuple[Example, list[int], str | None]
"""The example, the place of each of its answers in the row, and any reason to drop the row."""
NO_PROMPT = "no prompt"
_OWN_NAMES = {"prompt", "prompts", *NAMES["messages"]}


def parse(
    row: Row, layout: DataLayout, number: int, pictures: PictureReader | None, episodes: bool
) -> Parsed:
    """Read a row. `number` becomes the id of its ranking, if it holds one.

    With `episodes`, a conversation is read as an episode even if its row does not say so.
    """
    fields = _RowReader(row, layout)
    example, positions, drop_reason = _parse(fields, number, pictures)
    if not TEMPLATE_COLUMNS.isdisjoint(example.columns):
        example = conversations.with_template_columns(example, row)
    name = layout.columns.get("prompt", "prompt")
    if episodes and name in row.values.keys() - _OWN_NAMES:
        # An environment may ask for the prompt's column by its name.
        example = replace(example, columns={**example.columns, name: row.values[name]})
    if layout.name == "chat":
        example = fields.read("messages", lambda _: as_episode(example, layout.score, episodes))
    return example, positions, drop_reason


def _parse(fields: "_RowReader", number: int, pictures: PictureReader | None) -> Parsed:
    layout = fields.layout
    if layout.name == "text":
        return _plain_text(fields)
    prompt, replies = fields.exchange()
    columns = fields.other_columns()
    if prompt is None:
        return Example("", [], columns), [], "answers to different prompts"
    prompt, image_parts = chats.take_images(fields.with_context(prompt))
    if pictures:
        require_no_media(fields.row)
    images = fields.images(pictures, image_parts) if pictures else ()
    blank = None if images or (prompt.strip() if isinstance(prompt, str) else prompt) else NO_PROMPT
    if flaw := conversations.flaw_in(prompt, replies) or fields.flaw():
        return Example(prompt, [], columns, images), [], flaw
    if not replies or None in replies:
        drop_reason = blank if layout.name == "prompts" else "no answer"
        return Example(prompt, [], columns, images), [], drop_reason
    texts, turns = zip(*map(conversations.text_and_turns, replies), strict=True)
    components = fields.components(len(texts))
    sentences = fields.sentences(list(texts))
    rewards = fields.rewards(components, sentences)
    rejected = fields.label() is False
    whole = not fields.has("prompt") and layout.name not in _RANKED
    completions = [
        Completion(text, reward, rejected, _without_total(parts), columns, None, scored, own, whole)
        for text, own, reward, parts, scored in zip(
            texts, turns, rewards, components, sentences, strict=True
        )
    ]
    positions = list(range(len(texts)))
    if layout.name == "ranked":
        positions, completions = _rank_by_reward(completions, number)
    elif layout.name in _RANKED and len(texts) > 1:
        completions = [
            replace(c, rejected=n > 0, ranking=number) for n, c in enumerate(completions)
        ]
    return Example(prompt, completions, columns, images), positions, blank


def _plain_text(fields: "_RowReader") -> Parsed:
    """An answer to an empty prompt. Its digest keeps it apart from the others in splits."""
    text, columns = fields.read("completion", lambda v: cells.text(v or "")), fields.other_columns()
    example = Example("", [Completion(text, columns=columns)], columns, context=digest(text))
    return example, [0], None if text.strip() else "no text"


def _rank_by_reward(
    completions: list[Completion], number: int
) -> tuple[list[int], list[Completion]]:
    """Best first. Answers without a reward come last, and take no part in the ranking."""
    scored = {n: c.reward for n, c in enumerate(completions) if c.reward is not None}
    positions = sorted(scored, key=lambda n: -scored[n])
    ranked = [completions[n] for n in positions]
    if len(set(scored.values())) > 1:
        ranked = [replace(c, rejected=c.reward != ranked[0].reward, ranking=number) for c in ranked]
    unscored = [n for n in range(len(completions)) if n not in scored]
    return positions + unscored, ranked + [completions[n] for n in unscored]


def _without_total(parts: Mapping[str, float]) -> Mapping[str, float]:
    return {name: score for name, score in parts.items() if name != "final_reward"} or _EMPTY


@dataclass(slots=True)
class _RowReader:
    """Reads one row's cells by role."""

    row: Row
    layout: DataLayout

    def has(self, role: str) -> bool:
        return role in self.layout.columns

    def read(self, role: str, convert: Callable[[Any], Value]) -> Value:
        """A role's value, or `convert(None)` without one. Errors gain the line and column."""
        column = self.layout.columns.get(role)
        if column is None:
            return convert(None)
        if column not in self.row.values and role not in _OPTIONAL:
            raise self.row.error(column, f"other rows have it, this one not. {listing(self.row)}")
        try:
            return convert(self.row.values.get(column))
        except CellError as error:
            raise self.row.error(column, str(error)) from None
        except RecursionError:  # in a cell that holds JSON as text
            raise too_deep(self.row.where) from None

    def exchange(self) -> tuple[Prompt | None, list[Reply]]:
        """The prompt, which is None if the answers have different ones, and the answers."""
        prompt = self._prompt()
        if self.has("chosen"):
            exchanges = self._pair(prompt)
        else:
            role = "messages" if self.has("messages") else "completion"
            exchanges = self.read(role, partial(self._answers, prompt))
        if not exchanges:
            return prompt or "", []
        prompts, texts = zip(*conversations.with_shared_prompt(exchanges), strict=True)
        agree = None in texts or prompts.count(prompts[0]) == len(prompts)
        return prompts[0] if agree else None, list(texts)

    def with_context(self, prompt: Prompt) -> Prompt:
        """The prompt with the row's passage, history and system prompt."""
        if self.layout.columns.keys().isdisjoint(_JOINING):
            return prompt
        for role, join in JOINS.items():
            prompt = self.read(role, partial(join, prompt))
        prompt = self.read("context", partial(with_context, prompt))
        if isinstance(prompt, str) and not prompt.strip():
            return prompt  # so that the row is left out
        prompt = self.read("history", partial(with_history, prompt))
        prompt = self.read("system", partial(with_system, prompt))
        return as_messages(prompt) if self.layout.as_chat else prompt

    def images(self, pictures: PictureReader, parts: list[Any]) -> tuple[Picture, ...]:
        """From the row's columns, or from the `parts` of its messages."""
        if not parts and self.layout.columns.keys().isdisjoint(IMAGE_ROLES):
            return ()
        found = self.read("images", pictures) or self.read("image", pictures)
        if parts:
            role = next(filter(self.has, ("messages", "chosen", "prompt", "completion")))
            found = self.read(role, lambda _: pictures.for_parts(parts, found))
        return tuple(self.read("image_id", partial(with_names, found)))

    def components(self, count: int) -> list[Mapping[str, float]]:
        return self.read("components", lambda v: [*map(self._named_scores, _one_each(v, count))])

    def sentences(self, texts: list[str]) -> list[tuple[Sentence, ...]]:
        if not self.has("sentences"):
            return [()] * len(texts)
        return self.read("sentences", partial(_scored_sentences, texts, self.layout.score))

    def flaw(self) -> str:
        """What a column such as `finish_reason` says against the row's answer."""
        if self.layout.name == "prompts" or self.row.values.keys().isdisjoint(FINISH_KEYS):
            return ""
        return max(flaw_of(self.row.values.get(name)) for name in FINISH_KEYS)

    def label(self) -> bool | None:
        return self.read("label", _label)

    def rewards(
        self, components: list[Mapping[str, float]], sentences: list[tuple[Sentence, ...]]
    ) -> list[float | None]:
        count, score = len(components), self.layout.score
        if self.has("reward"):
            shared = self.layout.name not in _RANKED
            return self.read("reward", lambda v: [*map(score, _one_each(v, count, shared))])
        if self.has("rank"):
            listed = self.layout.name in _RANKED
            ranks = self.read("rank", lambda v: [*map(score, _one_each(v, count, not listed))])
            return rank_rewards(ranks) if listed else [rank and -rank for rank in ranks]
        if self.has("chosen_reward"):
            return [self.read("chosen_reward", score), self.read("rejected_reward", score)]
        if any(components):
            return [p.get("final_reward", sum(p.values())) if p else None for p in components]
        if any(sentences):
            return [fmean(one.reward for one in some) if some else None for some in sentences]
        if self.layout.name in _RANKED and count > 1:
            return [1 - position / (count - 1) for position in range(count)]
        label = self.label()
        return [None if label is None else float(label)] * count

    def other_columns(self) -> Mapping[str, Any]:
        """What rewards and templates may use. As in TRL, that includes a gold `answer`."""
        roles = self.layout.columns
        used = [roles.get(role) for role in _NOT_PASSED_ON]
        if plain(roles.get("completion", "")) in ("prompt", "completion", "completions"):
            used.append(roles["completion"])
        columns = {name: value for name, value in self.row.values.items() if name not in used}
        metadata = self.read("metadata", cells.structure)
        if isinstance(metadata, dict):
            reserved = ("prompt", "prompts", "completion", "completions")
            columns = {k: v for k, v in metadata.items() if k not in reserved} | columns
        return columns or _EMPTY

    def _prompt(self) -> Prompt | None:
        if not self.has("prompt"):
            return None
        if self.layout.name in ("pro", "pro-scored"):
            return self.read("prompt", chats.read_pro_prefix)
        prompt = self.read("prompt", conversations.read_prompt)
        if not isinstance(prompt, str) and self._replaces_last_answer(prompt):
            return prompt[:-1]
        return prompt

    def _pair(self, prompt: Prompt | None) -> list[Exchange]:
        sides = ("chosen", "rejected")
        if prompt is None or self.read("chosen", chats.is_transcript):
            chosen, rejected = (self.read(role, _if_text) for role in sides)
            if chosen is not None and rejected is not None:
                shared, *texts = self.read("chosen", lambda _: chats.split_texts(chosen, rejected))
                if isinstance(shared, str):
                    return [(shared, text) for text in texts]
                return [(shared, conversations.rest_of_transcript(str(text))) for text in texts]
        return [self.read(role, partial(conversations.read_exchange, prompt)) for role in sides]

    def _replaces_last_answer(self, prompt: list[Message]) -> bool:
        """Whether the prompt is a whole conversation, whose answer another column gives anew."""
        if not prompt or prompt[-1]["role"] != "assistant":
            return False
        return self.has("completion") and plain(self.layout.columns["prompt"]) in NAMES["messages"]

    def _answers(self, prompt: Prompt | None, value: Any) -> list[Exchange]:
        if self.layout.name in _RANKED:
            value = cells.structure(value)
        if isinstance(value, dict) and "text" in value:  # SQuAD's answers
            value = value["text"]
        several = isinstance(value, list) and not chats.is_chat(value)
        return [
            conversations.read_exchange(prompt, item) for item in (value if several else [value])
        ]

    def _named_scores(self, value: Any) -> Mapping[str, float]:
        if cells.is_unscored(value):
            return _EMPTY
        if not isinstance(value, dict):
            raise CellError(f'expected scores by name, as in {{"a": 0.5}}, not {quote(value)}.')
        scores = {name: self.layout.score(item) for name, item in value.items()}
        found = {name: score for name, score in scores.items() if score is not None}
        return _EMPTY if "final_reward" in scores.keys() - found.keys() else found


def _one_each(value: Any, count: int, shared: bool = True) -> list[Any]:
    """A value for each answer. One value may stand for all, if it can be `shared`."""
    value = cells.structure(value)
    if isinstance(value, list) and len(value) == count:
        return value
    if not isinstance(value, list) and (shared or count == 1 or cells.is_unscored(value)):
        return [value] * count
    entries = counted(count, "entry", "entries")
    raise CellError(f"expected {entries}, one for each answer, not {quote(value)}.")


def _scored_sentences(
    texts: list[str], score: cells.ScoreReader, value: Any
) -> list[tuple[Sentence, ...]]:
    if cells.is_unscored(value) or not (value := cells.structure(value)):
        return [()] * len(texts)
    is_flat = len(texts) == 1 and isinstance(value, list) and isinstance(value[0], dict)
    entries = _one_each([value] if is_flat else value, len(texts))
    return list(map(partial(sentence_column.from_cell, score=score), texts, entries))


def _label(value: Any) -> bool | None:
    label = cells.verdict(value)
    if label is None and not cells.is_unscored(value):
        raise CellError(
            f"{quote(value)} is neither true nor false, unlike the first rows. "
            "Mend it, or rename the column to 'rating' if it holds scores."
        )
    return label


def _if_text(value: Any) -> str | None:
    return cells.text(value) if isinstance(value, str) else None
