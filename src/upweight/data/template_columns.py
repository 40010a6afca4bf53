"""The columns that reach a model through its chat template, in the form that a template takes.

The row itself keeps them as the file has them, for rewards and for the rows that are written.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from upweight.data.cells import is_unscored, structure
from upweight.data.messages import is_schema_list
from upweight.data.records import Prompt, as_messages
from upweight.data.rows import CellError, quote
from upweight.data.tools import read_tools

TEMPLATE_COLUMNS = frozenset(
    {"tools", "functions", "documents", "chat_template_kwargs", "enable_thinking"}
)
"""They are part of a prompt's identity."""

_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']+)""")
_WORD = re.compile(r"\w+", re.ASCII)
_BEGINS_OBJECTS = re.compile(r"""[\s["']*(\{|\]\s*\Z)""")


def template_value(name: str, value: Any) -> Any:
    """None where the cell holds nothing for a template."""
    if is_unscored(value):
        return None
    if name == "tools":
        is_prose = isinstance(value, str) and not _BEGINS_OBJECTS.match(value)
        return value if is_prose else read_tools(value) or None
    if name == "functions":  # OpenAI's older name for tools, which may also mean something else
        with suppress(CellError):
            if is_schema_list(tools := read_tools(value)) and all("function" in t for t in tools):
                return tools or None
        return None
    if name == "chat_template_kwargs":
        if not isinstance(arguments := structure(value), dict):
            raise CellError(f'expected a mapping such as {{"a": false}}, not {quote(value)}.')
        return {key: item for key, item in arguments.items() if item is not None} or None
    return None if value == [] else value


def template_inputs(columns: Mapping[str, Any], prompt: Prompt = "") -> dict[str, Any]:
    """Those of the `TEMPLATE_COLUMNS` that hold something, with functions under `tools`.

    Tools that the `prompt` spells out already are left out, so that the model reads them once.
    """
    if TEMPLATE_COLUMNS.isdisjoint(columns):
        return {}
    read = {name: template_value(name, columns[name]) for name in TEMPLATE_COLUMNS & columns.keys()}
    read["tools"] = read.get("tools") or read.get("functions")
    if prompt and is_schema_list(read["tools"]) and _are_spelt_out(read["tools"], prompt):
        del read["tools"]
    return {
        name: value for name, value in read.items() if value is not None and name != "functions"
    }


def _are_spelt_out(tools: Sequence[Mapping[str, Any]], prompt: Prompt) -> bool:
    """As JSON or as Python prints them. Merely to mention a tool is not enough."""
    turns = as_messages(prompt)
    text = "\n".join(turn["content"] for turn in turns if turn["role"] not in ("assistant", "tool"))
    names = {found[1] for found in _NAME.finditer(text)}
    functions = [tool.get("function", {}) for tool in tools]
    words = (word for one in functions for word in _WORD.findall(str(one.get("description", ""))))
    return all(one.get("name") in names for one in functions) and all(w in text for w in words)
