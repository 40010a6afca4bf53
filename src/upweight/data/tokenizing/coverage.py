"""Refusing a conversation of which the chat template would leave something out in silence."""

import re
from collections.abc import Mapping
from typing import Any

from upweight.data.tokenizing.template import ChatTemplate, Messages, Variables
from upweight.data.tokenizing.turns import TurnWriter, cannot_write

_ROLES = {"system": "a system prompt", "tool": "tool results"}


class Coverage:
    """Renders each shape of conversation once, with a marker in place of every text."""

    def __init__(self, template: ChatTemplate, writer: TurnWriter) -> None:
        self._template, self._writer = template, writer
        self._passed: set[int] = set()

    def require(
        self, history: Messages, answer: Mapping[str, Any] | None, variables: Variables
    ) -> None:
        messages = [*history, answer] if answer else history
        turns = [(m["role"], bool(m["content"]), len(m.get("tool_calls", ()))) for m in messages]
        shape = hash((*turns, answer is None, "tools" in variables))
        if shape in self._passed:
            return
        markers = _Markers()
        # A template may take the text beside an earlier call for reasoning, and rightly drop it.
        marked = [markers.message(m, needs_text="tool_calls" not in m) for m in history]
        last = markers.message(answer, needs_text=True) if answer else None
        if "tools" in variables:
            variables = {**variables, "tools": list(map(markers.tool, variables["tools"]))}
        if last:
            text = "".join(self._writer.write(marked, last, variables)[:2])
        else:
            text = self._template.render(marked, variables, prompt=True)
        for what in markers.missing_from(text):
            if self._template.is_own or "tool" in what:
                raise cannot_write(what)
            self._template.warn(f"The given --chat-template leaves out {what}.")
        self._passed.add(shape)


class _Markers:
    """Hands out markers, and remembers what each stands for."""

    def __init__(self) -> None:
        self._meanings: dict[str, str | None] = {}

    def message(self, message: Mapping[str, Any], needs_text: bool) -> dict[str, Any]:
        role, calls = message["role"], message.get("tool_calls", ())
        marked = {key: message[key] for key in ("role", "name", "tool_call_id") if key in message}
        if calls:
            marked["tool_calls"] = [self._call(call, place) for place, call in enumerate(calls)]
        what = "text beside a tool call" if calls else _ROLES.get(role, f"every {role} turn")
        marked["content"] = message["content"] and self._new(what if needs_text else None)
        return marked

    def tool(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        if "function" in tool:
            return {**tool, "function": self.tool(tool["function"])}
        return {**tool, "name": self._new("a list of tools")} if "name" in tool else tool

    def missing_from(self, text: str) -> list[str]:
        found = set(re.findall(r"upweight\d+x", text))
        return [what for marker, what in self._meanings.items() if what and marker not in found]

    def _call(self, call: Mapping[str, Any], place: int) -> dict[str, Any]:
        what = "several tool calls in one turn" if place else "tool calls"
        return {**call, "function": {"name": self._new(what), "arguments": {"a": self._new(what)}}}

    def _new(self, meaning: str | None) -> str:
        marker = f"upweight{len(self._meanings)}x"
        self._meanings[marker] = meaning
        return marker
