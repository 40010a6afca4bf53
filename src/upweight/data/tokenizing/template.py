"""A chat template: the model's own, the user's, or a plain one for a model that has none."""

import inspect
import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import date
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from upweight.data.messages import THINK_END, THINK_START, is_schema_list, split_reasoning
from upweight.data.prompt_templates import IMAGE_MARK
from upweight.data.records import Prompt
from upweight.data.template_columns import TEMPLATE_COLUMNS, template_inputs
from upweight.data.tokenizing.controls import Controls
from upweight.errors import UserError
from upweight.settings.episodes import EpisodeSettings
from upweight.settings.prompts import PromptSettings

Messages = Sequence[Mapping[str, Any]]
Variables = Mapping[str, Any]

# Probes: what a template does with these short conversations tells how it is to be used.
QUESTION = {"role": "user", "content": "UPWEIGHT_QUESTION"}
ANSWER = {"role": "assistant", "content": "UPWEIGHT_ANSWER"}
_THOUGHT = {**ANSWER, "reasoning_content": "UPWEIGHT_IDEA"}
_FUNCTION = {"name": "f", "arguments": {"UPWEIGHT_KEY": "a"}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "f", "content": "a"}

_HUMAN_AND_ASSISTANT = (
    "{% for turn in messages %}"
    "{{ 'Human' if turn.role == 'user' else turn.role.capitalize() }}: {{ turn.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_FAULTS = (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError)
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

log = logging.getLogger(__name__)


class TemplateRefusal(UserError):
    """The template is valid Jinja, but cannot write this conversation."""


class ChatTemplate:
    """Renders conversations, with each message in the form that this template reads."""

    def __init__(self, tokenizer: Any, settings: PromptSettings, parts: bool = False) -> None:
        """With `parts`, each turn goes in as a list of texts and images."""
        self._tokenizer, self._settings, self._parts = tokenizer, settings, parts
        self.is_own = bool(tokenizer.chat_template) and not settings.chat_template
        self.exists = bool(tokenizer.chat_template or settings.chat_template)
        self._source = None if self.is_own else settings.chat_template or _HUMAN_AND_ASSISTANT
        self._date = settings.chat_template_date or date.today()
        self._text = self._source or str(tokenizer.chat_template)  # It may have several, by name.
        self._words = set(re.findall(r"\w+", self._source or _sources(tokenizer.chat_template)))
        self._reserved = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
            *("messages", "conversations", "self"),
        } - {"tools", "documents"}
        self.is_for_episodes = isinstance(settings, EpisodeSettings) and settings.has_episodes
        """If so, a row's list of tools is the one that --tools and --environment put there."""
        self._warned: set[str] = set()
        self.stop_ids: Collection[int] = ()
        """Those that the model declares."""

    @property
    def writes_date(self) -> bool:
        return bool(_NOW.search(self._text))

    @property
    def knows_think_tags(self) -> bool:
        return THINK_END in self._text or THINK_START in self._text

    @cached_property
    def controls(self) -> Controls:
        return Controls(
            self._tokenizer, self._text, self._as_it_is(QUESTION, ANSWER), self.stop_ids
        )

    def thinks(self, columns: Mapping[str, Any]) -> bool:
        """Whether the model is expected to reason before it answers a row with these columns."""
        variables = self.variables(columns)
        try:
            prompt = self.render([QUESTION], variables, prompt=True)
            whole = self.render([QUESTION, _THOUGHT], variables, prompt=False)
        except TemplateRefusal:
            return False
        has_reasoning = whole.startswith(prompt) and _THOUGHT["reasoning_content"] in whole
        return has_reasoning or prompt.rstrip().endswith(THINK_START)

    def variables(self, columns: Mapping[str, Any], prompt: Prompt = "") -> dict[str, Any]:
        """Those of a row's columns that the template names, and its template arguments."""
        given = template_inputs(columns, prompt)
        own = given.pop("chat_template_kwargs", {})
        if "function" not in self._words and columns.get("tools"):
            # This template was written for tools in the data's own form.
            given |= {"tools": columns["tools"]} if is_schema_list(columns["tools"]) else {}
        columns = {k: v for k, v in columns.items() if k not in TEMPLATE_COLUMNS} | given
        named = (name for name in columns if name in self._words and name not in self._reserved)
        variables = {name: columns[name] for name in named}
        for name in columns.keys() & {"tools", "documents"}:
            variables.pop(name, None)
            if is_schema_list(columns[name]):
                variables[name] = columns[name]
            elif columns[name]:
                self.warn(f"The column {name!r} is no list of JSON objects, so it is not used.")
        if variables.get("documents") and "documents" not in self._words:
            self.warn("The chat template writes no documents, so the model never sees that column.")
        return (
            self._arguments(self._settings.chat_template_kwargs) | variables | self._arguments(own)
        )

    def render(self, messages: Messages, variables: Variables, *, prompt: bool) -> str:
        """With `prompt`, the text ends with the header of the assistant's next turn."""
        return self._apply(list(map(self._adapted, messages)), variables, prompt)

    def probe(self, *messages: Mapping[str, Any], prompt: bool = False) -> str:
        """The text for a conversation of our own, or nothing if the template refuses it."""
        return self._attempt(self.render, messages, prompt)

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    def _arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        for name in given:
            if name in self._reserved:
                raise UserError(f"chat_template_kwargs cannot set {name!r}. Remove it.")
            if name not in self._words:
                self.warn(f"The chat template never reads {name!r}, so setting it does nothing.")
        return dict(given)

    def _adapted(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        message = self.controls.escaped(message)
        if message["role"] == "developer" and not self._writes_developer:
            message = {**message, "role": "system"}  # OpenAI's newer name for the same
        if "tool_calls" in message and self._takes_arguments_as_text:
            message = _with_arguments_as_text(message)
        is_inline = message["role"] == "assistant" and THINK_END in message["content"]
        if is_inline and self._takes_reasoning_as_field:
            reasoning, content = split_reasoning(message)
            message = {**message, "reasoning_content": reasoning, "content": content}
        return _in_parts(message) if self._takes_parts else message

    @cached_property
    def _takes_parts(self) -> bool:
        def writes_answer(*messages: Mapping[str, Any]) -> bool:
            return ANSWER["content"] in self._attempt(self._apply, messages)

        return self._parts or (
            not writes_answer(QUESTION, ANSWER)
            and writes_answer(*map(_in_parts, [QUESTION, ANSWER]))
        )

    @cached_property
    def _writes_developer(self) -> bool:
        instruction = {"role": "developer", "content": "UPWEIGHT_INSTRUCTION"}
        return instruction["content"] in self._as_it_is(instruction, QUESTION, ANSWER)

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Some templates paste them in as they are, and fail on a mapping or print Python's."""
        text = self._as_it_is(QUESTION, CALL)
        return not text or str(_FUNCTION["arguments"]) in text

    @cached_property
    def _takes_reasoning_as_field(self) -> bool:
        """Whether it writes reasoning in its own way, or beside a block in the content."""
        if not self.knows_think_tags and _THOUGHT["reasoning_content"] in self._as_it_is(
            QUESTION, _THOUGHT
        ):
            return True
        inline = {**ANSWER, "content": f"{THINK_START}a{THINK_END}b"}
        return (
            self._as_it_is(QUESTION, inline).partition(QUESTION["content"])[2].count(THINK_END) > 1
        )

    def _as_it_is(self, *messages: Mapping[str, Any]) -> str:
        return self._attempt(
            self._apply, [*map(_in_parts, messages)] if self._takes_parts else messages
        )

    def _attempt(self, render: Callable[..., str], messages: Messages, prompt: bool = False) -> str:
        try:
            return render(messages, self.variables({}), prompt=prompt)
        except TemplateRefusal:
            return ""

    def _apply(self, messages: Messages, variables: Variables, prompt: bool) -> str:
        try:
            source = self._tokenizer.get_chat_template(self._source, variables.get("tools"))
            return self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=_dated(source, self._date),
                tokenize=False,
                add_generation_prompt=prompt,
                **variables,
            )
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Mend it and pass it as --chat-template."
            ) from error
        except (*_FAULTS, MemoryError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise TemplateRefusal(
                f"The chat template failed on a conversation with the turns [{roles}]: {error}. "
                "Mend the data, or give a --chat-template that accepts it."
            ) from error


def _sources(templates: str | Mapping[str, str]) -> str:
    return templates if isinstance(templates, str) else " ".join(templates.values())


@cache
def _dated(source: str, day: date) -> str:
    """With the day written in, since transformers passes no function on to a template."""
    return _NOW.sub(lambda call: json.dumps(day.strftime(call[2])), source)


def _with_arguments_as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    def spelt(function: Mapping[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [{**call, "function": spelt(call["function"])} for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    pieces = [piece for piece in re.split(f"({IMAGE_MARK})", message["content"]) if piece] or [""]
    parts = [{"type": "image"} if p == IMAGE_MARK else {"type": "text", "text": p} for p in pieces]
    return {**message, "content": parts}
