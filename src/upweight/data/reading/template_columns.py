"""The columns that reach a model through its chat template, in the form that a template takes.

The row itself keeps them as the file has them, for rewards and for the rows that are written.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from upweight.data.messages import is_schema_list
from upweight.data.reading.cells import is_unscored, structure
from upweight.data.reading.rows import CellError, quote
from upweight.data.reading.tool_use import read_tools

TEMPLATE_COLUMNS = frozenset(
    {"tools", "functions", "documents", "chat_template_kwargs", "enable_thinking"}
)
"""They are part of a prompt's identity."""


def template_value(name: str, value: Any) -> Any:
    """None where the cell holds nothing for a template."""
    if is_unscored(value):
        return None
    if name == "tools":
        return read_tools(value) or None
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


def template_inputs(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `TEMPLATE_COLUMNS` that hold something, with functions under `tools`."""
    if TEMPLATE_COLUMNS.isdisjoint(columns):
        return {}
    read = {name: template_value(name, columns[name]) for name in TEMPLATE_COLUMNS & columns.keys()}
    read["tools"] = read.get("tools") or read.get("functions")
    return {
        name: value for name, value in read.items() if value is not None and name != "functions"
    }
