"""Tool lists, calls and results in their usual spellings, as chat templates expect them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from upweight.data.cells import structure
from upweight.data.messages import is_schema_list
from upweight.data.rows import CellError, quote

_CALL_ROLES = ("function_call", "tool_call")
_RESULT_ROLES = ("tool", "function", "observation", "tool_response", "function_response", "ipython")


def read_tools(value: Any) -> Any:
    """A list of function schemas. A column that holds something else stays as it is."""
    tools = structure(value)
    tools = [tools] if isinstance(tools, dict) else tools
    if isinstance(tools, list):
        tools = list(map(structure, tools))
    if not is_schema_list(tools):
        return value
    return [_schema(_without_nulls(tool)) for tool in tools]


def with_tool_use(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Calls go in an assistant's `tool_calls`, and each result in a turn of the role `tool`."""
    standard: list[dict[str, Any]] = []
    unanswered: list[dict[str, Any]] = []
    count = 0
    for message in (one for given in messages for one in _separated(given)):
        if message["role"] in _RESULT_ROLES:
            standard.append(_result(message, unanswered))
            continue
        if calls := _calls(message):
            # Some templates insist on ids, and on ids of nine letters or digits.
            calls = [{"id": f"call{count + n:05}", **call} for n, call in enumerate(calls, 1)]
            unanswered, count = list(calls), count + len(calls)
            if message["role"] in _CALL_ROLES:
                message = {**message, "role": "assistant", "content": ""}
                if standard and standard[-1]["role"] == "assistant":  # one turn, logged in pieces
                    message = standard.pop()
                    calls = unanswered = [*message.get("tool_calls", ()), *calls]
            message = {**message, "tool_calls": list(calls)}
        elif "tool_calls" in message:
            message = {**message, "tool_calls": None}
        standard.append({key: value for key, value in message.items() if key != "function_call"})
    return standard


def without_undeclared_nulls(message: Any, tools: list[dict[str, Any]]) -> Any:
    """Remove the null arguments that Parquet adds to a call from the other tools' calls."""
    functions = (tool["function"] for tool in tools if isinstance(tool.get("function"), dict))
    declared = {f.get("name"): f.get("parameters", {}).get("properties", {}) for f in functions}

    def cleaned(call: dict[str, Any]) -> dict[str, Any]:
        name, given = call["function"]["name"], call["function"]["arguments"]
        own = declared.get(name, given)
        arguments = {key: value for key, value in given.items() if value is not None or key in own}
        return {**call, "function": {"name": name, "arguments": arguments}}

    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": list(map(cleaned, message["tool_calls"]))}


def _schema(tool: dict[str, Any]) -> dict[str, Any]:
    if "name" not in tool and "function" not in tool:
        return tool
    function = dict(tool.get("function") or {k: v for k, v in tool.items() if k != "type"})
    for name in function.keys() & {"parameters", "input_schema"}:
        parameters = structure(function[name] if name == "parameters" else function.pop(name))
        if not isinstance(parameters, dict):
            raise CellError(f"a tool's parameters must be a JSON schema, not {quote(parameters)}.")
        function["parameters"] = parameters
    return {**(tool if "function" in tool else {"type": "function"}), "function": function}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each tool the parameters of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _separated(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Anthropic's format keeps reasoning, calls and results among the parts of the content."""
    if not isinstance(parts := message.get("content"), list) or message["role"] in _RESULT_ROLES:
        yield message
        return
    fields, rest = dict(message), []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_result":
            call_id = part.get("tool_use_id")
            yield {"role": "tool", "tool_call_id": call_id, "content": part.get("content")}
        elif kind == "tool_use":
            call = {"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")}
            fields["tool_calls"] = [*(fields.get("tool_calls") or ()), call]
        elif kind in ("thinking", "reasoning") and (thought := part.get(kind) or part.get("text")):
            fields["reasoning_content"] = f"{fields.get('reasoning_content') or ''}{thought}"
        else:
            rest.append(part)
    if rest or not parts or message["role"] == "assistant":
        yield {**fields, "content": rest}


def _calls(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    given = message.get("tool_calls") or message.get("function_call")
    given = structure(message.get("content") if message["role"] in _CALL_ROLES else given)
    if not given and message["role"] not in _CALL_ROLES:
        return []
    return [_call(structure(call)) for call in (given if isinstance(given, list) else [given])]


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise CellError(f"a tool call needs a 'name' and 'arguments', unlike {quote(call)}.")
    arguments = structure(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise CellError(f"a call's arguments must be a JSON object, not {quote(arguments)}.")
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _result(message: dict[str, Any], unanswered: list[dict[str, Any]]) -> dict[str, Any]:
    """A result that names no call answers the earliest one that is still open."""
    content = message.get("content")
    is_parts = is_schema_list(content) and content and all(map(_is_part, content))
    if isinstance(content, dict | list) and not is_parts:
        content = json.dumps(content, ensure_ascii=False, default=str)
    result = {**message, "role": "tool", "content": content}
    given = message.get("tool_call_id")
    if call := next((call for call in unanswered if given in (None, call["id"])), None):
        unanswered.remove(call)
        result["tool_call_id"] = call["id"]
        result["name"] = message.get("name") or call["function"]["name"]
    return result


def _is_part(item: Mapping[str, Any]) -> bool:
    return item.get("type") in ("text", "input_text", "output_text", "image", "image_url")
