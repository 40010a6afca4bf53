"""One row, in a known layout, to an `Example`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from upweight.data import chats
from upweight.data.columns import NAMES
from upweight.data.reading import conversations
from upweight.data.reading.episodes import as_episode
from upweight.data.reading.fields import EMPTY, RANKED, RowReader
from upweight.data.reading.layouts import DataLayout
from upweight.data.reading.pictures import PictureReader, require_no_media
from upweight.data.records import Completion, Example, Prompt
from upweight.data.rows import CellError, Row
from upweight.data.template_columns import TEMPLATE_COLUMNS

NO_PROMPT = "no prompt"
_OWN_NAMES = {"prompt", "prompts", *NAMES["messages"]}


class Parsed(NamedTuple):
    """What one row holds."""

    example: Example
    """Its completions are a fresh list, which the answers of other rows are appended to."""
    positions: list[int]
    """Where each of the example's answers stands in the row."""
    drop_reason: str | None = None
    """Why the row cannot be learned from, if so."""


def parse(
    row: Row,
    layout: DataLayout,
    number: int,
    pictures: PictureReader | None,
    episodes: bool = False,
) -> Parsed:
    """Read a row. `number` becomes the id of its ranking, if it holds one.

    With `episodes`, a conversation is read as one even if its row does not say so.
    """
    parsed = _parse(RowReader(row, layout), number, pictures)
    example = parsed.example
    if not TEMPLATE_COLUMNS.isdisjoint(example.columns):
        example = conversations.with_template_columns(example, row)
    name = layout.columns.get("prompt", "prompt")
    if episodes and name in row.values.keys() - _OWN_NAMES:
        # An environment may ask for it by that name.
        example = replace(example, columns={**example.columns, name: row.values[name]})
    if layout.name == "chat":
        try:
            example = as_episode(example, layout.score, episodes)
        except CellError as error:
            raise row.error(layout.columns["messages"], str(error)) from None
    return parsed._replace(example=example)


def _parse(fields: RowReader, number: int, pictures: PictureReader | None) -> Parsed:
    layout = fields.layout
    prompt, replies = fields.exchange()
    columns = fields.other_columns()
    if prompt is None:
        return Parsed(Example("", [], columns), [], "answers to different prompts")
    prompt, image_parts = chats.take_images(fields.with_context(prompt))
    if pictures:
        require_no_media(fields.row)
    images = fields.images(pictures, image_parts) if pictures else ()
    blank = None if images else _blank(prompt)
    if not replies or None in replies:
        drop_reason = blank if layout.name == "prompts" else "no answer"
        return Parsed(Example(prompt, [], columns, images), [], drop_reason)
    texts, turns = zip(*map(conversations.text_and_turns, replies), strict=True)
    components = fields.components(len(texts))
    sentences = fields.sentences(list(texts))
    rewards = fields.rewards(components, sentences)
    rejected = fields.label() is False
    whole = not fields.has("prompt") and layout.name not in RANKED
    completions = [
        Completion(text, reward, rejected, _without_total(parts), columns, None, scored, own, whole)
        for text, own, reward, parts, scored in zip(
            texts, turns, rewards, components, sentences, strict=True
        )
    ]
    positions = list(range(len(texts)))
    if layout.name == "ranked":
        positions, completions = _rank_by_reward(completions, number)
    elif layout.name in RANKED and len(texts) > 1:
        completions = [
            replace(c, rejected=n > 0, ranking=number) for n, c in enumerate(completions)
        ]
    return Parsed(Example(prompt, completions, columns, images), positions, blank)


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
    return {name: score for name, score in parts.items() if name != "final_reward"} or EMPTY


def _blank(prompt: Prompt) -> str | None:
    return None if (prompt.strip() if isinstance(prompt, str) else prompt) else NO_PROMPT
