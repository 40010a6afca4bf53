"""Converting between an episode's ids and its messages. Sampled ids are never re-tokenized."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from upweight.data.messages import REASONING_FIELDS, THINK_END, reasoning_field
from upweight.data.tokenizing import call_format
from upweight.data.tokenizing.codec import TextCodec
from upweight.data.tokenizing.template import (
    ANSWER,
    CALL,
    QUESTION,
    RESULT,
    Messages,
    TemplateRefusal,
    Variables,
)
from upweight.errors import UserError

_MARK = "UPWEIGHT_MARK"
_PROMPT_END = 64
"""How many of a prompt's last tokens the parser gets: enough for the turn's header."""
_PIECE = re.compile(r"<[^<>\s]*>|.", re.DOTALL)
_PROBED_TOOL = {
    "name": call_format.NAME,
    "parameters": {"properties": {"count": {"type": "integer"}}},
}
_REMEDY = (
    "Choose a model whose template can, or give a --chat-template that does, and teach it to the "
    "model with --method sft."
)
_PARSE_ERRORS = (ValueError, TypeError, LookupError, RecursionError)


class ParsedTurn(NamedTuple):
    """A sampled turn as a message. With a `fault` it holds a malformed call, as plain content."""

    message: dict[str, Any]
    fault: str = ""


class Dialogue:
    """Parses the model's turns, and writes what is said between them as the template would."""

    def __init__(
        self, codec: TextCodec, tools: Sequence[Mapping[str, Any]], response_template: Any = None
    ) -> None:
        """Refuses a template that cannot hold such episodes."""
        if codec.encoder_decoder:
            raise UserError("Episodes need a causal model. Choose another --model.")
        self._codec, self._writer, self._tools = codec, codec.turn_writer, list(tools)
        self._template, self._tokenizer = codec.template, codec.tokenizer
        self._ends = sorted(self._tokenizer.convert_ids_to_tokens([*codec.stop_ids]), key=len)[::-1]
        self._variables = self._template.variables({"tools": self._tools} if tools else {})
        self._opening = call_format.call_opening(self._write_calls) if tools else ""
        self._writes_several = self._write_calls([{}, {}]).count(call_format.NAME) > 1
        self._format = self._response_template(response_template)
        result = {**RESULT, "content": _MARK}
        if tools and _MARK not in self._template.probe(QUESTION, CALL, result, prompt=True):
            raise UserError(f"The chat template cannot write tool results. {_REMEDY}")
        writes_lone_result = _MARK in self._template.probe(QUESTION, ANSWER, result, prompt=True)
        self.fault_role = "tool" if writes_lone_result else "user"
        """Who reports a malformed call. Some templates write a result only after a call."""

    def parse(self, prompt: Sequence[int], ids: Sequence[int]) -> ParsedTurn:
        """The turn that was sampled after `prompt`."""
        try:
            message = self._parsed(prompt, ids, self._format, self._tools)
            if self._opening and self._opening in message["content"]:
                raise ValueError("it is not in the form of a call")
            if len(message.get("tool_calls", ())) > 1 and not self._writes_several:
                raise ValueError("a turn may hold only one call")
        except _PARSE_ERRORS as error:
            reason = error.__cause__ or error
            return ParsedTurn(self.as_text(ids), str(reason).partition("\n")[0])
        return ParsedTurn(message)

    def as_text(self, ids: Sequence[int]) -> dict[str, Any]:
        return {"role": "assistant", "content": self._codec.decode(ids)}

    @staticmethod
    def as_data(text: str) -> str:
        """Outside text may hold half a character, which no tokenizer or file takes."""
        return text.encode(errors="replace").decode()

    def gap(
        self, last: int, message: Mapping[str, Any], replies: Messages, variables: Variables
    ) -> list[int]:
        """The ids from a turn's `last` token through the next turn's header."""
        # A stand-in, since a template may rewrite a real turn once another follows it.
        stand_in: dict[str, Any] = {**ANSWER, "content": _MARK}
        if calls := copy.deepcopy(message.get("tool_calls")):
            for call in calls:
                call["function"]["arguments"] = {"a": _MARK} if call is calls[-1] else {}
            stand_in |= {"content": "", "tool_calls": calls}
        turn = self._writer.write([QUESTION], stand_in, variables)
        ending = _PIECE.findall(turn.reply.partition(_MARK)[2] + self._token(turn.added_end))
        whole = self._template.render([QUESTION, stand_in, *replies], variables, prompt=True)
        after = _PIECE.findall(whole.partition(_MARK)[2])
        shared = len(commonprefix([ending, after]))  # noqa: RUF071
        if shared < len(ending) and after[shared : shared + 1] in ([end] for end in self._ends):
            shared += 1  # Earlier turns end with another token than the last does.
        if last in self._codec.stop_ids:
            return self._codec.encode_after([self._token(last)], ["".join(after[shared:])])[0]
        # A stop string ended the turn, so its end token is yet to come.
        return self._codec.encode_after([""], ["".join([*ending[-1:], *after[shared:]])])[0]

    def _parsed(
        self, prompt: Sequence[int], ids: Sequence[int], form: Any, tools: Sequence[Any]
    ) -> dict[str, Any]:
        prefix = [token for token in prompt[-_PROMPT_END:] if token >= 0]
        found = self._tokenizer.parse_response(list(ids), form, prefix=prefix, tools=tools)
        content = found.get("content") or ""
        for end in self._ends:
            content = content.removesuffix(end)
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning := reasoning_field(found):
            message[self._reasoning_name] = reasoning
        if calls := list(map(_checked, found.get("tool_calls") or ())):
            message["tool_calls"] = calls
        if calls or reasoning or THINK_END in self._codec.decode(ids):
            message["content"] = content.strip()
        return message

    @cached_property
    def _reasoning_name(self) -> str:
        """The message field from which this template reads reasoning."""
        written = (
            name
            for name in REASONING_FIELDS
            if _MARK in self._template.probe(QUESTION, {**ANSWER, name: _MARK})
        )
        return next(written, REASONING_FIELDS[0])

    def _response_template(self, given: Any) -> Any:
        """The first response template that parses what the chat template writes."""
        own, thinks = self._tokenizer.response_template, self._template.knows_think_tags
        if not self._tools:
            return given or call_format.response_template(None, thinks)
        if call_format.NAME not in self._write_calls([call_format.ARGUMENTS]):
            raise UserError(f"The chat template cannot write a tool call. {_REMEDY}")
        calls = call_format.calls_field(self._write_calls, self._ends)
        inferred = call_format.response_template(calls, thinks)
        for form in [given] if given else filter(None, [own, inferred]):
            if not (fault := self._misreads(form)):
                return form
            if given:
                raise UserError(f"--response-template does not fit the chat template: {fault}.")
        raise UserError(
            "Cannot tell how to parse this chat template's tool calls, and the tokenizer has no "
            "response template for them. Give one as --response-template FILE.json."
        )

    def _misreads(self, form: Any) -> str:
        messages: Messages = [_calling([{**call_format.ARGUMENTS, "count": 3}]), ANSWER]
        for message in messages:
            context, reply, end = self._writer.write([QUESTION], message, self._variables)
            prompt = self._tokenizer.encode(context, add_special_tokens=False)
            [ids] = self._codec.encode_after([context], [reply + self._token(end)])
            try:
                found = self._parsed(prompt, ids, form, [_PROBED_TOOL])
            except _PARSE_ERRORS as error:
                return str(error).partition("\n")[0]
            calls = [[c["function"] for c in m.get("tool_calls", ())] for m in (found, message)]
            if calls[0] != calls[1] or found["content"].strip() != message["content"]:
                return f"it reads {reply!r} as {found}"
        return ""

    def _write_calls(self, arguments: Sequence[Mapping[str, Any]]) -> str:
        try:
            reply = self._writer.write([QUESTION], _calling(arguments), self._variables).reply
        except TemplateRefusal:
            return ""
        end = next(filter(reply.endswith, self._ends), "")
        return reply.removesuffix(end).rpartition(THINK_END)[2]

    def _token(self, token: int | None) -> str:
        return "" if token is None else self._tokenizer.convert_ids_to_tokens(token)


def _calling(arguments: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    functions = ({"name": call_format.NAME, "arguments": dict(one)} for one in arguments)
    calls = [
        {"id": f"call{number:05}", "type": "function", "function": function}
        for number, function in enumerate(functions, 1)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _checked(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("it names no tool")
    if not isinstance(arguments := function.get("arguments", {}), dict):
        raise ValueError("its arguments are not a JSON object")
    function = {"name": function["name"], "arguments": arguments}
    json.dumps(function, ensure_ascii=False, allow_nan=False).encode()  # It has to be saved.
    return {"type": "function", "function": function}
