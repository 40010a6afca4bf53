"""Control tokens that are typed inside a message stay text.

A mark goes inside each before the chat template sees it. Tokenizing cuts the text at the marks, so
no such token can form, and the pieces still spell what was typed.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from upweight.data.messages import REASONING_FIELDS, THINK_END, THINK_START, reasoning_field
from upweight.data.prompt_templates import IMAGE_MARK
from upweight.data.thinking import is_marker

BREAK = "\ufdd0"
"""A noncharacter, which Unicode sets aside for a program's own use."""


class Controls:
    """Which tokens each speaker cannot write."""

    def __init__(
        self, tokenizer: Any, source: str, exchange: str, stop_ids: Collection[int]
    ) -> None:
        """`source` is the chat template, and `exchange` its text for a question and an answer."""
        added = {one.content: one.special for one in tokenizer.added_tokens_decoder.values()}
        added.pop(tokenizer.unk_token, None)
        ends = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token}
        ends.update(tokenizer.convert_ids_to_tokens(list(stop_ids)))
        frame = {token for token in added if token in exchange and not is_marker(token)} | ends
        special = frame | {token for token, is_special in added.items() if is_special}
        # A prompt may ask for tags such as <tool_call>, and the assistant writes them.
        self._assistant, self._user = _any_of(frame & added.keys()), _any_of(special & added.keys())
        self._tool = _any_of(token for token in added if token in special or token in source)

    def escaped(self, message: Mapping[str, Any], gap: str = BREAK) -> Mapping[str, Any]:
        role = message["role"]
        tokens = (
            self._assistant if role == "assistant" else self._tool if role == "tool" else self._user
        )
        if len(message) == 2 and not tokens.search(message["content"]) and role != "assistant":
            return message
        texts = {k: _broken(message[k], tokens, gap) for k in _TEXTS if k in message}
        if role == "assistant" and THINK_END in (content := texts["content"]):
            # Only the first tag ends the reasoning, and none if that has a field of its own.
            start = 0 if reasoning_field(message) else content.index(THINK_END) + len(THINK_END)
            texts["content"] = content[:start] + _broken(content[start:], _THINK_TAGS, gap)
        return {**message, **texts}


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Whitespace and plain words are added tokens in some vocabularies, and control nothing."""
    usable = (t for t in tokens if len(t.strip()) > 1 and not t.isalnum() and t != IMAGE_MARK)
    return re.compile("|".join(map(re.escape, sorted(usable, key=len, reverse=True))) or "(?!)")


def _broken(value: Any, tokens: re.Pattern[str], gap: str) -> Any:
    if isinstance(value, str):
        return tokens.sub(lambda token: token[0][0] + gap + token[0][1:], value)
    if isinstance(value, dict):
        return {_broken(k, tokens, gap): _broken(v, tokens, gap) for k, v in value.items()}
    return [_broken(item, tokens, gap) for item in value] if isinstance(value, list) else value


_TEXTS = ("content", "name", "tool_calls", *REASONING_FIELDS)
_THINK_TAGS = _any_of([THINK_START, THINK_END])
