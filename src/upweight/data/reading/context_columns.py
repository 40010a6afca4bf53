"""Columns beside the prompt that belong in it: a system prompt, a history or a passage."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import count
from string import ascii_uppercase
from typing import Any

from upweight.data.cells import is_unscored, structure_or_text, text
from upweight.data.chats import is_chat
from upweight.data.columns import ADDED_NAMES, CONTEXT_NAMES, NAMES, all_columns, named, values_of
from upweight.data.dialects.reading import content_text, read_messages
from upweight.data.messages import REASONING_FIELDS
from upweight.data.prompt_templates import template_columns
from upweight.data.records import Message, Prompt, as_messages
from upweight.data.rows import CellError, Row, quote
from upweight.settings.data import ReadSettings

_MAY_BELONG = (
    *("instruction", "instructions", "question", "inputs"),
    *(name for names in ADDED_NAMES.values() for name in names),
    *(name for names in CONTEXT_NAMES.values() for name in names),
    *NAMES["messages"],
)
_OF_THE_ANSWER = (
    *REASONING_FIELDS,
    *("thought", "thoughts", "cot", "complex_cot", "chain_of_thought", "tool_calls"),
)
_MAY_CORRECT = ("correction", "corrected", "edited", "edit", "revision", "revised", "rewrite")
"""As often a remark, a flag or a date as a new answer."""
_IDENTIFIER = re.compile(r"[\w.@:/-]+(?<![.:])", re.ASCII)

log = logging.getLogger(__name__)


def holds_identifiers(values: Sequence[Any]) -> bool:
    """Whether these are names or ids, such as u123 or gpt-4, and not text for a model to read."""
    return bool(values) and all(_IDENTIFIER.fullmatch(str(value)) for value in values)


def is_earlier_talk(sample: Sequence[Row], conversation: str, exchange: Sequence[str]) -> bool:
    """Whether most rows' conversations hold neither the question nor the answer of `exchange`."""
    apart = (all(_adds_text([row], name, [conversation]) for name in exchange) for row in sample)
    return sum(apart) * 2 > len(sample)


def context_roles(settings: ReadSettings) -> dict[str, tuple[str, ...]]:
    """The usual names of each role that no flag names, less those that a template uses."""
    free = [role for role in CONTEXT_NAMES if getattr(settings, f"{role}_column") is None]
    placed = _placed_by_templates(settings)
    return {role: tuple(n for n in CONTEXT_NAMES[role] if n not in placed) for role in free}


def find_context(
    sample: Sequence[Row], columns: Mapping[str, str], settings: ReadSettings
) -> dict[str, str]:
    """The system, history and context columns, among those that `columns` leaves free."""
    placed = _placed_by_templates(settings)
    free = [c for c in all_columns(sample) if c not in columns.values() and c not in placed]
    found = {}
    for role, names in context_roles(settings).items():
        usable = (c for c in named(free, names) if _fits(role, values_of(sample, c)))
        if (role == "system" or "prompt" in columns) and (column := next(usable, None)):
            found[role] = column
    flagged = [role for role in CONTEXT_NAMES if getattr(settings, f"{role}_column")]
    passed_over = {name for role in flagged for name in CONTEXT_NAMES[role]}
    if settings.context_column == "none":
        passed_over.update(*ADDED_NAMES.values())
    elif "prompt" in columns:
        for role, names in ADDED_NAMES.items():
            usable = (c for c in named(free, names) if _adds_to(sample, c, role, columns["prompt"]))
            if role not in columns and (column := next(usable, None)):
                found[role] = column
    for column in named(free, [name for name in _MAY_BELONG if name not in passed_over]):
        if column not in found.values() and _adds_text(sample, column, columns.values()):
            log.warning(
                f"{sample[0].where}: the column {column!r} is not part of the prompt. If the model "
                f"should see it, name it in --prompt-template as {{{column}}}, or with "
                "--system-column, --history-column or --context-column."
            )
    return found


def warn_of_answer_parts(sample: Sequence[Row], columns: Mapping[str, str]) -> None:
    """Name any column of reasoning or calls. It may be a rater's, so it is not trained on."""
    for column in named(all_columns(sample), _OF_THE_ANSWER):
        if column not in columns.values() and _adds_text(sample, column, columns.values()):
            log.warning(
                f"{sample[0].where}: the column {column!r} is not part of the answer. To train it, "
                "write the answer as an assistant's message, with 'reasoning_content' or "
                "'tool_calls' beside its 'content'."
            )


def warn_of_corrections(sample: Sequence[Row], columns: Mapping[str, str]) -> None:
    for column in named(all_columns(sample), _MAY_CORRECT):
        if column not in columns.values() and any(" " in str(v) for v in values_of(sample, column)):
            log.warning(
                f"{sample[0].where}: the column {column!r} is not read. If it holds better "
                "answers, name it with --corrected-column."
            )


def with_context(prompt: Prompt, value: Any) -> Prompt:
    """The passage goes before the last question, unless the prompt holds it already."""
    if is_chat(value):
        return with_history(prompt, value)
    passages = [] if is_unscored(value) else value if isinstance(value, list) else [value]
    turns = as_messages(prompt)
    new = [
        one for one in map(text, passages) if not any(one.strip() in t["content"] for t in turns)
    ]
    return _in_question(prompt, lambda question: [*new, question]) if new else prompt


def with_input(prompt: Prompt, value: Any) -> Prompt:
    """What the instruction is to be applied to goes after it."""
    given = "" if value is None else text(value)
    # A prompt may hold it already. A word or two may stand there by chance.
    is_long = len(given.split()) > 2
    if not given or (
        is_long and any(given.strip() in turn["content"] for turn in as_messages(prompt))
    ):
        return prompt
    return _in_question(prompt, lambda question: [question, given])


def with_choices(prompt: Prompt, value: Any) -> Prompt:
    """From a list, a mapping of labels to texts, or ARC's lists under `label` and `text`."""
    choices = structure_or_text(value)
    if isinstance(choices, dict) and choices.keys() == {"label", "text"}:
        choices = dict(zip(choices["label"], choices["text"], strict=False))
    elif isinstance(choices, list):
        labels = ascii_uppercase if len(choices) <= len(ascii_uppercase) else count(1)
        choices = dict(zip(labels, choices, strict=False))
    if isinstance(choices, dict):
        choices = "\n".join(f"{k}. {text(one)}" for k, one in choices.items() if one is not None)
    return with_input(prompt, choices)


JOINS = {"document": with_context, "input": with_input, "choices": with_choices}
"""How each role of `ADDED_NAMES` joins the prompt."""


def _in_question(prompt: Prompt, paragraphs: Callable[[str], list[str]]) -> Prompt:
    if isinstance(prompt, str):
        return "\n\n".join(filter(None, paragraphs(prompt)))
    last = max((n for n, turn in enumerate(prompt) if turn["role"] == "user"), default=None)
    if last is None:
        raise CellError("the prompt has no user turn to put this in. Give --context-column none.")
    joined: Any = {**prompt[last], "content": "\n\n".join(paragraphs(prompt[last]["content"]))}
    return [*prompt[:last], joined, *prompt[last + 1 :]]


def _adds_to(sample: Sequence[Row], column: str, role: str, prompt: str) -> bool:
    """Whether the column can join the prompt in this role, and has text that the prompt lacks."""
    values = [structure_or_text(value) for value in values_of(sample, column)]
    if role == "document" and holds_identifiers(values):
        return False
    if role == "choices" and not all(map(_are_choices, values)):
        return False
    try:
        for value in values_of(sample, column):
            JOINS[role]("", value)
    except CellError:
        return False
    rows = (Row({**row.values, column: _own_text(row.values.get(column))}, "") for row in sample)
    return _adds_text(list(rows), column, [prompt])


def _are_choices(value: Any) -> bool:
    """Other mappings hold options such as a temperature."""
    if not isinstance(value, dict):
        return isinstance(value, list)
    return value.keys() == {"label", "text"} or all(len(str(label)) == 1 for label in value)


def _own_text(value: Any) -> Any:
    """Without the labels of choices, and with numbers as text."""
    value = structure_or_text(value)
    if isinstance(value, dict):
        value = value.get("text", list(value.values()))
    return list(map(_own_text, value)) if isinstance(value, list) else value and str(value)


def with_history(prompt: Prompt, value: Any) -> Prompt:
    """Earlier turns go after any system prompt, unless the prompt begins with them already."""
    if not isinstance(value := structure_or_text(value), list):
        return with_context(prompt, value)
    earlier, turns = _history_turns(value), as_messages(prompt)
    system = turns[:1] if turns and turns[0]["role"] == "system" else []
    turns = turns[len(system) :]
    if earlier and earlier[0]["role"] == "system":
        system, earlier = system or earlier[:1], earlier[1:]
    if turns[: len(earlier)] == earlier:
        return [*system, *turns] if earlier or system else prompt
    # Some logs end the history with the question itself.
    return [*system, *earlier, *(turns if earlier[-len(turns) :] != turns else [])]


def with_system(prompt: Prompt, value: Any) -> Prompt:
    if is_unscored(value) or value == []:
        return prompt
    system, turns = content_text(value), as_messages(prompt)
    if not turns or turns[0]["role"] != "system":
        return [Message(role="system", content=system), *turns]
    if system.strip() not in turns[0]["content"]:
        raise CellError(
            "the messages begin with another system prompt. Remove one, or give "
            "--system-column none."
        )
    return prompt


def _history_turns(history: list[Any]) -> list[Message]:
    """From messages, from pairs of a question and its answer, or from texts in turn."""
    texts: list[Any] = []
    for item in history:
        if isinstance(item, dict) and item.keys() & {"role", "from"}:
            return read_messages(history)
        if isinstance(item, dict):
            sides = [named(item, NAMES["prompt"]), named(item, [*NAMES["completion"], "bot"])]
            item = [item[names[0]] for names in sides if names]
        if isinstance(item, list) and len(item) != 2:
            raise CellError(f"expected a question and its answer, not {quote(item)}.")
        texts += item if isinstance(item, list) else [item]
    roles = (("user", "assistant")[(len(texts) - place) % 2] for place in range(len(texts)))
    return [Message(role=role, content=text(one)) for role, one in zip(roles, texts, strict=True)]


def _fits(role: str, values: Sequence[Any]) -> bool:
    """Whether the values suit the role. A `system` column may name the model that answered."""
    if role == "system" and holds_identifiers(values):
        return False
    join = {"system": with_system, "history": with_history, "context": with_context}[role]
    try:
        for value in values:
            join("", value)
    except CellError:
        return False
    return not any(isinstance(value, int | float) for value in values)


def _placed_by_templates(settings: ReadSettings) -> list[str]:
    prompt, chat = (getattr(settings, f"{kind}_template", None) for kind in ("prompt", "chat"))
    return [*template_columns(prompt or ""), *re.findall(r"\{\{-?\s*(\w+)", chat or "")]


def _adds_text(sample: Sequence[Row], column: str, read: Collection[str]) -> bool:
    """Whether `column` has any text that the columns already `read` lack."""
    for row in sample:
        known = "\n".join(_texts([row.values.get(name) for name in read]))
        if any(one.strip() not in known for one in _texts(row.values.get(column))):
            return True
    return False


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name not in ("role", "from")]
    if isinstance(value, list):
        yield from (one for item in value for one in _texts(item))
    elif isinstance(value, str):
        yield value
