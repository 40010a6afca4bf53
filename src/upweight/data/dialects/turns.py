"""The typed form that every dialect is read into, and the `Message`s that it becomes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from upweight.data import cells
from upweight.data.dialects.unknown import Fields, note
from upweight.data.records import Message
from upweight.data.rows import CellError, quote

FLAW = "left_out"
"""The key under which a conversation's last answer says why it cannot be learned from."""
CUT_OFF, FAILED, NO_ANSWER = "an answer that was cut off", "a failed call", "no answer"
FINISH_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_FLAWS = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "incomplete"), CUT_OFF),
    **dict.fromkeys(("model_length", "model_context_window_exceeded", "abort"), CUT_OFF),
    **dict.fromkeys(("content_filter", "content_filtered", "guardrail_intervened"), CUT_OFF),
    **dict.fromkeys(("safety", "recitation", "blocklist", "prohibited_content", "spii"), CUT_OFF),
    **dict.fromkeys(("error", "failed", "malformed_function_call", "cancelled"), FAILED),
}


def flaw_of(reason: Any) -> str:
    """What an API's reason for finishing says against the answer, if anything."""
    return _FLAWS.get(str(reason).strip().lower().replace("-", "_"), "")


@dataclass(frozen=True, slots=True)
class Call:
    """A call of a tool."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None

    @classmethod
    def of(cls, name: Any, arguments: Any, id: Any = None) -> "Call":
        if not isinstance(name, str):
            raise CellError(f"a tool call needs a 'name' and 'arguments', unlike {quote(name)}.")
        if not isinstance(arguments := cells.structure(arguments or {}), dict):
            raise CellError(f"a call's arguments must be a JSON object, not {quote(arguments)}.")
        return cls(name, arguments, id or None)


@dataclass(slots=True)
class Turn:
    """What one speaker says at once."""

    role: str
    text: str | None = None
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    call_id: str | None = None
    """Of the call that a tool's turn answers."""
    is_trained: bool = True
    flaw: str = ""
    others: dict[str, Any] = field(default_factory=dict)
    """What chat templates and rewards may read besides, such as a name or a score."""

    def say(self, text: Any) -> None:
        self.text = (self.text or "") + cells.text(text)

    def think(self, text: Any) -> None:
        self.reasoning = "\n".join(filter(None, [self.reasoning, cells.text(text or "")]))

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.reasoning or self.calls or self.images)


class Transcript:
    """Converters open a turn for each message, and add its parts to `turn`."""

    def __init__(self, add_result: Callable[[Any, "Transcript"], None]) -> None:
        """`add_result` adds a tool's output, which may have parts in turn."""
        self._add_result = add_result
        self._done: list[Turn] = []
        self._results: list[Turn] = []
        self.turn = Turn("")

    def open(self, role: str) -> Turn:
        turn, results = self.turn, self._results
        is_kept = turn.role and not (results and turn.is_empty)
        own = [turn] if is_kept else []
        self._done += [*own, *results] if turn.role == "assistant" else [*results, *own]
        self.turn, self._results = Turn(role), []
        return self.turn

    def assistant(self) -> Turn:
        """For dialects that log one turn in pieces."""
        is_open = self.turn.role == "assistant" and not self._results
        return self.turn if is_open else self.open("assistant")

    def speaking(self) -> Turn:
        """The turn for new text. After results, the assistant's begins anew."""
        return self.assistant() if self.turn.role == "assistant" else self.turn

    def result(self, call_id: Any, name: Any, output: Any) -> None:
        """A tool's result, which is a part of the open message."""
        others = {"name": name} if name else {}
        outer, self.turn = self.turn, Turn("tool", call_id=call_id or None, others=others)
        self._add_result(output, self)
        self._results.append(self.turn)
        self.turn = outer

    def messages(self) -> list[Message]:
        """In OpenAI's chat form, which chat templates read."""
        self.open("")
        last = next((turn for turn in reversed(self._done) if turn.role == "assistant"), None)
        messages: list[dict[str, Any]] = []
        unanswered: dict[int, Call] = {}
        order: list[tuple[int, int]] = []
        count = 0
        for turn in self._done:
            message = _message(turn, turn is last)
            number = 0
            if turn.calls:
                # Some templates insist on ids, and on ids of nine letters or digits.
                numbered = enumerate(turn.calls, count + 1)
                unanswered = {
                    n: Call(c.name, c.arguments, c.id or f"call{n:05}") for n, c in numbered
                }
                message["tool_calls"] = list(map(_spelt, unanswered.values()))
                count += len(turn.calls)
            elif turn.role == "tool" and (number := _answered(turn, unanswered)):
                call = unanswered.pop(number)
                message |= {"tool_call_id": call.id, "name": message.get("name", call.name)}
            # Many templates write no ids, so results must come in the order of their calls.
            is_next_result = number and order and order[-1][1]
            order.append((order[-1][0] if is_next_result else len(order), number))
            messages.append(message)
        return [
            cast(Message, messages[n]) for n in sorted(range(len(order)), key=order.__getitem__)
        ]


PartReader = Callable[[Fields, Transcript], object]
"""Takes the keys that it knows from a part of a message, and adds it to the transcript."""


def skip(part: Fields, transcript: Transcript) -> None:
    """For a part that holds nothing for a model to learn."""
    part.left.clear()


def as_text(output: Any) -> str:
    if isinstance(output, dict | list | bool):
        return json.dumps(output, ensure_ascii=False, default=str)
    return "" if output is None else cells.text(output)


def _answered(result: Turn, calls: dict[int, Call]) -> int:
    """A result without an id answers the earliest open call, of its tool if it names one."""
    fitting: Sequence[int] = [n for n, call in calls.items() if result.call_id in (None, call.id)]
    if result.call_id and not fitting:
        note("a tool's result names no call of the turn before it")
    named = [n for n in fitting if calls[n].name == result.others.get("name")]
    return next(iter(named or fitting), 0)


def _message(turn: Turn, is_last_answer: bool) -> dict[str, Any]:
    message = {"role": turn.role, "content": turn.text or "", **turn.others}
    optional = {
        "reasoning_content": turn.reasoning,
        "images": turn.images,
        "tool_call_id": turn.call_id,
    }
    message |= {key: value for key, value in optional.items() if value}
    if turn.role != "assistant":
        return message
    if (
        flaw := turn.flaw or (NO_ANSWER if turn.text is None and turn.is_empty else "")
    ) and is_last_answer:
        message[FLAW] = flaw
    elif flaw:
        note(f"an earlier turn is not trained: {flaw}")
    # Only a weight of 0 is kept, so that spelling out the default makes no other prompt.
    return message | {"weight": 0} if flaw or not turn.is_trained else message


def _spelt(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
