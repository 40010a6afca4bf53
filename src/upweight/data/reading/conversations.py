"""How a conversation divides into a prompt and an answer, with all that its turns hold."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xxhash

from upweight.data.messages import is_schema_list, message_text, trainable
from upweight.data.reading import chats
from upweight.data.reading.cells import ScoreReader, is_unscored, structure, verdict
from upweight.data.reading.rows import CellError, Row, quote
from upweight.data.reading.tool_use import read_tools, with_tool_use, without_undeclared_nulls
from upweight.data.records import Completion, Example, Message, Prompt, as_messages

Reply = str | list[Message] | None
"""An answer: text, the messages that follow the prompt, or none at all."""
Exchange = tuple[Prompt, Reply]

TEMPLATE_COLUMNS = frozenset(
    {"tools", "functions", "documents", "chat_template_kwargs", "enable_thinking"}
)
"""They reach the model through its chat template, so they are part of a prompt's identity."""

_WEIGHTS = ("weight", "loss_weight", "train", "training", "loss")
_SCORES = ("reward", "score", "rating")
_PLAIN = ({"role", "content"}, {"from", "value"})


def read_messages(value: list[Any]) -> list[Message]:
    if all(map(_is_plain, value)):  # as most are
        return list(map(chats.read_message, value))
    return [_weighted(chats.read_message(item)) for item in with_tool_use([*map(_named, value)])]


def has_answer(value: Any, at_end: bool) -> bool:
    """Whether the assistant speaks in this conversation: last, or else anywhere."""
    roles = [message["role"] for message in read_messages(value)]
    return "assistant" in (roles[-1:] if at_end else roles)


def read_prompt(value: Any) -> Prompt:
    return read_messages(value) if isinstance(value, list) else chats.read_prompt(value)


def read_exchange(prompt: Prompt | None, value: Any) -> Exchange:
    """The prompt and the answer, where `value` is text, continues `prompt` or is a whole chat."""
    value = [value] if isinstance(value, dict) else value
    if not chats.is_chat(value):
        return chats.read_exchange(prompt, value)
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
    """Where two transcripts part before their last turn, what follows is turns of both speakers."""
    turns = chats.transcript_turns(f"\n\nAssistant: {answer}")
    alternating = ["assistant", *["user", "assistant"] * (len(turns) // 2)]
    return turns if len(turns) > 1 and [turn["role"] for turn in turns] == alternating else answer


def with_shared_prompt(exchanges: Sequence[Exchange]) -> Sequence[Exchange]:
    """Conversations that part at an earlier answer have what comes before it as their prompt."""
    if all(prompt == exchanges[0][0] for prompt, _ in exchanges[1:]):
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


def text_and_turns(reply: Reply) -> tuple[str, Sequence[Message]]:
    """What a `Completion` keeps of an answer."""
    if not isinstance(reply, list):
        return reply or "", ()
    text = message_text(reply[trainable(reply)[-1]])
    return text, () if len(reply) == 1 and reply[0].keys() <= {"role", "content"} else reply


def with_template_columns(example: Example, row: Row) -> Example:
    """Tools and template arguments as a template takes them, also where a table holds text."""
    read = {}
    for name in sorted(TEMPLATE_COLUMNS.intersection(example.columns)):
        try:
            read[name] = _template_value(name, example.columns[name])
        except CellError as error:
            raise row.error(name, str(error)) from None
    if is_schema_list(functions := read.get("functions")) and not read.get("tools"):
        read["tools"] = functions  # OpenAI's older name
    columns = {**example.columns, **read}
    tools = read["tools"] if is_schema_list(read.get("tools")) else []

    def cleaned(messages: Sequence[Message]) -> list[Message]:
        return [without_undeclared_nulls(message, tools) for message in messages]

    def answer(one: Completion) -> Completion:
        text, turns = text_and_turns(cleaned(one.turns) if one.turns else one.text)
        return replace(one, text=text, turns=turns, columns=columns)

    given = {name: value for name, value in read.items() if value not in (None, "", [], {})}
    spelt = json.dumps(given, sort_keys=True, default=str)
    return replace(
        example,
        prompt=example.prompt if isinstance(example.prompt, str) else cleaned(example.prompt),
        completions=list(map(answer, example.completions)),
        columns=columns,
        context=xxhash.xxh3_128_hexdigest(spelt.encode()) if given else "",
    )


def by_scored_turn(example: Example, score: ScoreReader) -> Iterator[Example]:
    """An example for each of a conversation's turns that has a score of its own, if any has.

    The row's own score then counts for the last answer, unless that has one too.
    """
    for completion in example.completions:
        messages: list[Any] = [*as_messages(example.prompt), *completion.turns]
        if all(_own_score(messages[place]) is None for place in trainable(messages)):
            return
        if not completion.turns:
            messages.append(Message(role="assistant", content=completion.text))
        bare = [{k: v for k, v in message.items() if k not in _SCORES} for message in messages]
        # Each turn is trained once, with its own score, whatever --turns says.
        context: list[Any] = [m | {"weight": 0} if m["role"] == "assistant" else m for m in bare]
        *_, last = answers = trainable(messages)
        for place in filter(None, answers):
            reward = score(_own_score(messages[place]))
            reward = completion.reward if reward is None and place == last else reward
            if reward is not None:
                turn: Any = bare[place]
                text, turns = text_and_turns([turn])
                own = Completion(text, reward, columns=completion.columns, turns=turns)
                later = sum(message.get("image_count", 0) for message in messages[place:])
                images = example.images[: len(example.images) - later]
                yield replace(example, prompt=context[:place], completions=[own], images=images)


def _is_plain(item: Any) -> bool:
    if not isinstance(item, dict) or item.keys() not in _PLAIN:
        return False
    speaker, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
    return speaker in ("system", "user", "human", "assistant", "gpt") and isinstance(content, str)


def _named(item: Any) -> dict[str, Any]:
    """With its speaker under `role` and its text under `content`, whatever they were called."""
    fields = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    said = {"content", "value", "tool_calls", "function_call"}
    if not isinstance(speaker, str) or said.isdisjoint(item):
        raise CellError(f"a chat message needs a 'role' and a 'content', unlike {quote(item)}.")
    content = fields.pop("content" if "content" in fields else "value", None)
    return {"role": chats.standard_role(speaker), "content": content, **fields}


def _weighted(message: Any) -> Message:
    """Only a weight of 0 is kept, so that spelling out the default makes no other prompt."""
    for name in message.keys() & _WEIGHTS:
        weight = message.pop(name)
        if message["role"] == "assistant" and verdict(weight) is None:
            raise CellError(
                f"a turn's {name!r} must be 0 or 1, not {quote(weight)}. "
                "To rate a turn, give it a 'reward'."
            )
        if message["role"] == "assistant" and not verdict(weight):
            message = {**message, "weight": 0}
    return message


def _checked(prompt: list[Message], reply: list[Message]) -> Exchange:
    if any("images" in message for message in reply):
        raise CellError("the answer holds an image, and only a prompt can. Remove it.")
    return prompt, reply


def _template_value(name: str, value: Any) -> Any:
    if name in ("tools", "functions"):
        return read_tools(value)
    if name != "chat_template_kwargs" or is_unscored(value):
        return value
    if not isinstance(arguments := structure(value), dict):
        raise CellError(f'expected a mapping such as {{"a": false}}, not {quote(value)}.')
    return {key: item for key, item in arguments.items() if item is not None}


def _own_score(message: Mapping[str, Any]) -> Any:
    return next((message[name] for name in _SCORES if not is_unscored(message.get(name))), None)
