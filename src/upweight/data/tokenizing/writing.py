"""A conversation's trained turns as text, in time that grows only as fast as their number.

Each turn is found by rendering all that came before it, which is quadratic. So in a long
conversation a turn is rendered after its nearest neighbours alone, and one rendering of the whole
then confirms that the pieces add up to the template's own text.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from upweight.data.messages import INSTRUCTING
from upweight.data.tokenizing.template import ChatTemplate, Messages, TemplateRefusal, Variables
from upweight.data.tokenizing.turns import Turn, TurnWriter, cannot_write

FEW_TURNS = 8
"""Up to this many trained turns are each rendered with their whole history."""
_ROLES = {"system": "a system prompt", "tool": "tool results"}
_TOOL_LIST = "a list of tools"
_CANNOT_LIST_GIVEN_TOOLS = (
    "The chat template cannot write a list of tools, so the model would never learn of those that "
    "--tools or --environment gives. Choose a model whose template can, or give a --chat-template "
    "that does. An environment's public methods are its tools: if one is only a helper, begin its "
    "name with an underscore."
)


class Written(NamedTuple):
    """A turn, and how it joins the one before. After a gap, its context may lack older turns."""

    turn: Turn
    gap: str | None
    """The text between the two, or None where a sequence begins."""


class ConversationWriter:
    """Joins turns in one sequence for as long as each prompt extends the last."""

    def __init__(
        self,
        template: ChatTemplate,
        writer: TurnWriter,
        spell: Callable[[int], str],
        can_continue: Callable[[str], bool],
    ) -> None:
        """`spell` gives a token's text."""
        self._template, self._writer = template, writer
        self._spell, self._can_continue = spell, can_continue
        self._coverage = Coverage(template, writer)

    def write(
        self, messages: Messages, trained: Sequence[int], variables: Variables, roughly: bool
    ) -> list[Written]:
        """`roughly` is enough for lengths: an early sequence may then lack its older turns."""
        nearby = dict(self._nearby(messages, trained, variables)) if trained[FEW_TURNS:] else {}
        written: list[Written] = []

        def add_in_full(places: Sequence[int]) -> None:
            for place in places:
                if turn := self._in_full(messages, place, variables, place == trained[-1]):
                    written.append(
                        Written(turn, self._gap(written[-1].turn, turn) if written else None)
                    )

        for first, *rest in _runs(trained, nearby):
            if len(rest) < FEW_TURNS:
                if roughly and first in nearby and first < trained[-FEW_TURNS]:
                    written += (nearby[place] for place in (first, *rest))
                else:
                    add_in_full([first, *rest])
                continue
            add_in_full([first])
            *middle, last = (nearby[place] for place in rest)
            whole = self._in_full(messages, rest[-1], variables, is_last=True)
            pieces = (f"{gap}{self._said(turn)}" for turn, gap in middle)
            start = written[-1].turn
            joined = "".join([start.context, self._said(start), *pieces, last.gap or ""])
            if whole and whole.context == joined:
                written += [*middle, Written(whole, last.gap)]
            else:  # The template looks further back, as when it numbers the turns.
                add_in_full(rest)
        return written

    def _nearby(
        self, messages: Messages, trained: Sequence[int], variables: Variables
    ) -> Iterator[tuple[int, Written]]:
        """Each turn after only the instructions, a question, and the trained turn before it."""
        head = list(takewhile(lambda message: message["role"] in INSTRUCTING, messages))
        question, seen = None, 0
        for earlier, place in pairwise(trained):
            asked = (one for one in reversed(messages[seen:earlier]) if one["role"] == "user")
            question, seen = next(asked, question), earlier
            if question is None:
                continue
            window = [*head, question, *messages[earlier : place + 1]]
            with suppress(TemplateRefusal):  # It is then rendered in full.
                before = self._turn(window, len(head) + 1, variables)
                turn = self._turn(window, len(window) - 1, variables)
                yield place, Written(turn, self._gap(before, turn))

    def _in_full(
        self, messages: Messages, place: int, variables: Variables, is_last: bool
    ) -> Turn | None:
        """The turn after its whole history. None for an opening greeting that has no prompt."""
        try:
            return self._turn(messages, place, variables)
        except TemplateRefusal as error:
            asked = [turn["content"] for turn in messages[:place] if turn["role"] == "user"]
            if asked or is_last:
                where = f" The conversation begins {asked[0][:60]!r}." if asked else ""
                raise TemplateRefusal(f"{error}{where}") from error
            return None

    def _turn(self, messages: Messages, place: int, variables: Variables) -> Turn:
        history, answer = messages[:place], messages[place] if place < len(messages) else None
        if answer:
            turn = self._writer.write(history, answer, variables)
        else:
            turn = Turn(self._template.render(history, variables, prompt=True))
        self._coverage.require(history, answer, variables)
        return turn

    def _gap(self, before: Turn, turn: Turn) -> str | None:
        so_far = before.context + self._said(before)
        if not (so_far and turn.context.startswith(so_far)):
            return None
        gap = turn.context[len(so_far) :]
        return gap if self._can_continue(gap) else None

    def _said(self, turn: Turn) -> str:
        return turn.reply + ("" if turn.added_end is None else self._spell(turn.added_end))


def _runs(trained: Sequence[int], nearby: dict[int, Written]) -> list[list[int]]:
    """The places of the turns that seem to share a sequence."""
    runs: list[list[int]] = []
    for place in trained:
        if place not in nearby or nearby[place].gap is None:
            runs.append([])
        runs[-1].append(place)
    return runs


class Coverage:
    """Refuses a conversation of which the chat template would leave something out in silence.

    Each shape of conversation is rendered once, with a marker in place of every text.
    """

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
            if what == _TOOL_LIST and self._template.is_for_episodes:
                raise TemplateRefusal(_CANNOT_LIST_GIVEN_TOOLS)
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
        return {**tool, "name": self._new(_TOOL_LIST)} if "name" in tool else tool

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
