"""What the assistant writes in a turn, found in the chat template's own text.

A turn is the conversation rendered with it, less the prompt that it would have been generated
from. Nothing here knows a family of models: how a template ends a turn is found by trying it.
"""

import re
from collections.abc import Collection, Mapping
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from upweight.data.messages import REASONING_FIELDS, THINK_END, THINK_START, split_reasoning
from upweight.data.tokenizing.template import (
    ANSWER,
    CALL,
    QUESTION,
    RESULT,
    ChatTemplate,
    Messages,
    TemplateRefusal,
    Variables,
)

_PLACE = "UPWEIGHT_PLACE"
_INLINE_ADVICE = "move it into the content, between <think> and </think>"
_PIECE = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)
_UNFINISHED = re.compile(rf"\s*{THINK_START}\s*(?!.*{THINK_END})(\S.*)", re.DOTALL)


class Turn(NamedTuple):
    """An assistant's turn as text."""

    context: str
    """The prompt that generation would be given."""
    reply: str = ""
    added_end: int | None = None
    """The token that ends the reply, where the template writes none."""


class TurnWriter:
    """Writes an assistant's turn as the model would have generated it, through its end token."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Any,
        stop_ids: Collection[int],
        eos: int,
        encoder_decoder: bool,
    ) -> None:
        """`stop_ids` are those that the model declares."""
        self._is_target = encoder_decoder
        self._template, self._tokenizer, self._stop_ids = template, tokenizer, stop_ids
        self._controls = {
            token: added.content
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.content.strip() and token != tokenizer.unk_token_id
        }
        prompt, whole = template.probe(QUESTION, prompt=True), template.probe(QUESTION, ANSWER)
        before, found, self._trailer = whole.partition(ANSWER["content"])
        self._writes_answers = bool(found)
        if not found:
            template.warn(
                "Cannot tell how the chat template ends an answer, so answers end with EOS."
            )
        lead = before[len(prompt) :] if found and before.startswith(prompt) else ""
        self._gap = lead if lead == " " else ""
        is_channel = THINK_END not in lead and any(text in lead for text in self._controls.values())
        self._channel = lead.strip() if is_channel else None

        further = template.probe(QUESTION, ANSWER, QUESTION).partition(ANSWER["content"])[2]
        own_end = self._own_end(further)
        self._writes_end = own_end is not None
        if own_end is not None:
            self.end_of_turn = self._end_of_call = own_end
            self._ending = "".join(self._trailer.partition(self._controls[own_end])[:2])
        else:
            # Where a turn runs until the next one's header, a model stops by writing that header.
            self.end_of_turn = self._stop_that_begins(further.removeprefix(self._trailer), eos)
            called = template.probe(QUESTION, CALL)
            result = template.probe(QUESTION, CALL, RESULT).removeprefix(called)
            self._end_of_call = self._stop_that_begins(result, self.end_of_turn)
            is_next_header = prompt.endswith(QUESTION["content"] + self._trailer)
            self._ending = "" if is_next_header else self._trailer.rstrip()
        ends = {eos, self.end_of_turn, *stop_ids} & self._controls.keys()
        self._ends = tuple(self._controls[token] for token in ends)

    def write(self, history: Messages, message: Mapping[str, Any], variables: Variables) -> Turn:
        context = self._template.render(history, variables, prompt=True)
        message = self._without_end(message)
        if self._channel and self._channel in message["content"] and not self._is_target:
            # As the model itself wrote it, control tokens and all.
            return self._ended(context, message["content"] + self._trailer, message)
        message = self._template.controls.escaped(message)
        if self._is_target:  # The tokenizer frames it, and the template has no part in it.
            if split_reasoning(message)[0] not in message["content"]:
                raise cannot_write("an answer's reasoning", _INLINE_ADVICE)
            return Turn(context, message["content"])
        if (thought := _UNFINISHED.match(message["content"])) and self._template.knows_think_tags:
            # It was cut off while it thought, so it has no answer and no end.
            is_open = context.rstrip().endswith(THINK_START)
            return Turn(context, thought[1] if is_open else message["content"])
        if not self._writes_answers:
            reply, opener = message["content"], ""
        else:
            reply, opener = self._after(context, history, message, variables)
        reasoning, content = split_reasoning(message)
        is_open = context.rstrip().endswith(THINK_START)
        if reasoning and not is_open and (opener.strip() or context.rstrip().endswith(THINK_END)):
            raise TemplateRefusal(
                "An answer has reasoning, but the chat template's prompt turns thinking off. Turn "
                "it on, as with --chat-template-kwargs enable_thinking=true, or remove it."
            )
        if reasoning and _count(reasoning, reply) <= _count(reasoning, content):
            if not self._template.knows_think_tags:
                raise cannot_write("an answer's reasoning", _INLINE_ADVICE)
            # The template strips reasoning, which the model nonetheless has to write.
            bare = {k: v for k, v in message.items() if k not in REASONING_FIELDS}
            reply, _ = self._after(context, history, bare | {"content": content}, variables)
            start = "" if is_open else f"{THINK_START}\n"
            reply = f"{start}{reasoning}\n{THINK_END}\n\n{reply.removeprefix(THINK_END).lstrip()}"
        elif is_open and opener.strip() and THINK_END not in reply:
            reply = f"\n{THINK_END}\n\n{reply.lstrip()}"
        return self._ended(context, reply, message)

    def _after(
        self, context: str, history: Messages, message: Mapping[str, Any], variables: Variables
    ) -> tuple[str, str]:
        """The template's text for the turn, and what only the prompt has at the turn's start."""
        whole = self._template.render([*history, message], variables, prompt=False)
        if whole.startswith(context):
            return whole[len(context) :], ""
        # The template rewrote earlier turns, or its prompt opens the turn in another way.
        marked = [*history[:-1], {**history[-1], "content": history[-1]["content"] + _PLACE}]
        _, found, asked = self._template.render(marked, variables, prompt=True).rpartition(_PLACE)
        whole = self._template.render([*marked, message], variables, prompt=False)
        _, found_again, written = whole.rpartition(_PLACE)
        if not found or not found_again:
            raise cannot_write(f"a turn of the role {history[-1]['role']!r} before an answer")
        shared = len("".join(commonprefix([_PIECE.findall(asked), _PIECE.findall(written)])))  # noqa: RUF071
        return written[shared:], asked[shared:]

    def _ended(self, context: str, reply: str, message: Mapping[str, Any]) -> Turn:
        """Cut the reply after its end token, or add one. No model writes what follows it.

        TRL's assistant-only loss also trains the line break after the end token. That is the only
        difference between its mask and ours.
        """
        content = message["content"]
        is_spaced = not content[:1].strip() and "tool_calls" not in message
        if is_spaced and reply.startswith(self._gap + content):
            reply = reply.removeprefix(self._gap)  # A sampled answer brings its own space.
        is_usual, is_call = reply.endswith(self._trailer), "tool_calls" in message
        reply = reply.removesuffix(self._trailer) + self._ending if is_usual else reply.rstrip()
        # A call may end in a way of its own, but an answer that did not end would teach no stop.
        if self._writes_end and (is_usual or is_call or reply.endswith(self._ends)):
            return Turn(context, reply)
        return Turn(context, reply, self._end_of_call if is_call else self.end_of_turn)

    def _without_end(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """A log may have kept the end token, which the template is about to write again."""
        content = message["content"]
        while end := next(filter(content.endswith, self._ends), None):
            content = content.removesuffix(end)
        return {**message, "content": content}

    def _own_end(self, further: str) -> int | None:
        """Of the control tokens that close a turn, the first at which the model stops."""
        ids = self._visible_ids(self._trailer)
        start = next((n for n, token in enumerate(ids) if token in self._controls), len(ids))
        closing = list(takewhile(self._controls.__contains__, ids[start:]))
        # Some templates add EOS to the very last turn, after the token that ends every turn.
        always = commonprefix([closing, self._visible_ids(further)[start:]]) or closing  # noqa: RUF071
        return next((t for t in (*filter(self._stop_ids.__contains__, always), *always)), None)

    def _stop_that_begins(self, text: str, otherwise: int) -> int:
        ids = self._visible_ids(text)
        return ids[0] if ids and ids[0] in self._stop_ids else otherwise

    def _visible_ids(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return [token for token in ids if self._tokenizer.decode(token).strip()]


def cannot_write(what: str, remedy: str = "remove it from the data") -> TemplateRefusal:
    return TemplateRefusal(
        f"The chat template cannot write {what}, and the data has that. Choose a model whose "
        f"template can, give a --chat-template that does, or {remedy}."
    )


def _count(reasoning: str, text: str) -> int:
    """Whitespace aside, since a template may trim or indent the reasoning."""
    return "".join(text.split()).count("".join(reasoning.split()))
