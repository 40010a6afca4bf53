"""Dividing a conversation into a prompt and an answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import xxhash

from upweight.data import cells, chats
from upweight.data.cells import is_unscored
from upweight.data.dialects.reading import read_messages
from upweight.data.dialects.turns import FLAW
from upweight.data.messages import SCORE_FIELDS, is_schema_list, message_text, trainable
from upweight.data.records import Completion, Example, Message, Prompt, as_messages
from upweight.data.rows import CellError, Row
from upweight.data.template_columns import TEMPLATE_COLUMNS, template_inputs, template_value
from upweight.data.tools import as_declared

Reply = str | list[Message] | None
"""An answer: text, the messages that follow the prompt, or none at all."""
Exchange = tuple[Prompt, Reply]


def has_answer(value: Any, is_rated: bool) -> bool:
    """Whether it ends with the assistant or with its calls' results, or has a scored answer."""
    messages = read_messages(value)
    answers = (message for message in messages if message["role"] == "assistant")
    last = next((one for one in reversed(messages) if one["role"] != "tool"), None)
    return any(is_rated or one is last or own_score(one) is not None for one in answers)


def read_prompt(value: Any) -> Prompt:
    if value is None:
        raise CellError("the prompt is null. Fill it in, or remove the row.")
    value = [value] if isinstance(value, dict) and "role" in value else value
    return read_messages(value) if isinstance(value, list) else cells.text(value)


def read_exchange(prompt: Prompt | None, value: Any) -> Exchange:
    """The prompt and the answer, where `value` is text, continues `prompt` or is a whole chat."""
    value = [value] if isinstance(value, dict) else value
    if prompt is None and chats.is_transcript(value):
        return chats.split_texts(value, value)[:2]
    if not chats.is_chat(value):
        return prompt or "", None if value is None else cells.text(value)
    messages = read_messages(value)
    continues = prompt and messages[0]["role"] == "assistant"
    opening = as_messages(prompt) if prompt and continues else []
    if not (answers := trainable(messages)):
        return [*opening, *messages], None
    start = 0 if continues else answers[-1]
    if any("images" in message for message in messages[answers[-1] + 1 :]):
        return [*opening, *messages], None  # a question about an image, yet to be answered
    return _checked([*opening, *messages[:start]], messages[start:])


def rest_of_transcript(answer: str) -> Reply:
    """The answer as messages if it holds turns of both speakers, as when a pair diverges early."""
    turns = chats.transcript_turns(f"\n\nAssistant: {answer}")
    alternating = ["assistant", *["user", "assistant"] * (len(turns) // 2)]
    return turns if len(turns) > 1 and [turn["role"] for turn in turns] == alternating else answer


def with_shared_prompt(exchanges: Sequence[Exchange]) -> Sequence[Exchange]:
    """Where conversations diverge at an earlier answer, make their common start the prompt."""
    if len(exchanges) == 1 or all(prompt == exchanges[0][0] for prompt, _ in exchanges):
        return exchanges
    whole = [[*as_messages(p), *reply] for p, reply in exchanges if isinstance(reply, list)]
    if len(whole) < len(exchanges):
        return exchanges
    shortest = min(len(as_messages(prompt)) for prompt, _ in exchanges)
    agreed = (all(other[n] == whole[0][n] for other in whole) for n in range(shortest))
    cut = next((place for place, agrees in enumerate(agreed) if not agrees), shortest)
    if not cut or any(messages[cut]["role"] != "assistant" for messages in whole):
        return exchanges
    return [_checked(messages[:cut], messages[cut:]) for messages in whole]


def flaw_in(prompt: Prompt, replies: Sequence[Reply]) -> str | None:
    """Why an answer cannot be learned from, as when it was cut off."""
    ends = [prompt[-1:] if reply is None else reply for reply in replies]
    messages: list[Any] = [message for some in ends if isinstance(some, list) for message in some]
    return next((message[FLAW] for message in messages if FLAW in message), None)


def text_and_turns(reply: Reply) -> tuple[str, Sequence[Message]]:
    """An answer as the `text` and `turns` of a `Completion`."""
    if not isinstance(reply, list):
        return reply or "", ()
    text = message_text(reply[trainable(reply)[-1]])
    return text, () if len(reply) == 1 and reply[0].keys() <= {"role", "content"} else reply


def with_template_columns(example: Example, row: Row) -> Example:
    """Check the row's tools and template arguments, and make them part of the example's key."""
    for name in sorted(TEMPLATE_COLUMNS.intersection(example.columns)):
        try:
            template_value(name, example.columns[name])
        except CellError as error:
            raise row.error(name, str(error)) from None
    given = template_inputs(example.columns)
    tools = given["tools"] if is_schema_list(given.get("tools")) else []

    def cleaned(messages: Sequence[Message]) -> list[Message]:
        return [as_declared(message, tools) for message in messages]

    def answer(one: Completion) -> Completion:
        text, turns = text_and_turns(cleaned(one.turns) if one.turns else one.text)
        return replace(one, text=text, turns=turns)

    spelt = json.dumps(given, sort_keys=True, default=str)
    return replace(
        example,
        prompt=example.prompt if isinstance(example.prompt, str) else cleaned(example.prompt),
        completions=list(map(answer, example.completions)),
        context=xxhash.xxh3_128_hexdigest(spelt.encode()) if given else "",
    )


def _checked(prompt: list[Message], reply: list[Message]) -> Exchange:
    if any("images" in message for message in reply):
        raise CellError("the answer holds an image, and only a prompt can. Remove it.")
    return prompt, reply


def own_score(message: Mapping[str, Any]) -> Any:
    return next(
        (message[name] for name in SCORE_FIELDS if not is_unscored(message.get(name))), None
    )
