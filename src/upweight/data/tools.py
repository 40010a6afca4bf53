"""Lists of tools in each dialect, as the function schemas that chat templates expect."""

from typing import Any

from upweight.data.cells import structure, structure_or_text
from upweight.data.messages import is_schema_list
from upweight.data.rows import CellError, quote

_PARAMETERS = (
    *("parameters", "input_schema", "inputSchema"),
    *("parametersJsonSchema", "parameters_json_schema"),
)
_TYPES = ("OBJECT", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY")  # as Gemini writes them


def read_tools(value: Any) -> Any:
    """A list of function schemas. A column that holds something else stays as it is."""
    tools = structure(value)
    if isinstance(tools, dict):
        tools = tools["tools"] if isinstance(tools.get("tools"), list) else [tools]
    if isinstance(tools, list):
        tools = list(map(structure, tools))
    if not is_schema_list(tools):
        return value
    return [_schema(one) for tool in tools for one in _declared(_without_nulls(tool))]


def holds_tools(value: Any) -> bool:
    """Whether a cell of any name is a list of functions with their parameters."""
    try:
        tools = read_tools(structure_or_text(value))
    except CellError:
        return False
    functions = [tool.get("function") for tool in tools] if is_schema_list(tools) else []
    named = [one for one in functions if isinstance(one, dict) and "name" in one]
    return named == functions and any("properties" in one.get("parameters", ()) for one in named)


def as_declared(message: Any, tools: list[dict[str, Any]]) -> Any:
    """Undo what a table does to calls: it adds others' arguments as nulls, and makes floats."""
    functions = (tool["function"] for tool in tools if isinstance(tool.get("function"), dict))
    declared = {function.get("name"): function.get("parameters", {}) for function in functions}

    def cleaned(call: dict[str, Any]) -> dict[str, Any]:
        name, given = call["function"]["name"], call["function"]["arguments"]
        own = declared[name].get("properties", {}) if name in declared else given
        arguments = {key: value for key, value in given.items() if value is not None or key in own}
        return {
            **call,
            "function": {"name": name, "arguments": _typed(arguments, declared.get(name))},
        }

    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": list(map(cleaned, message["tool_calls"]))}


def _typed(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict):
        properties = schema.get("properties", {})
        return {key: _typed(item, properties.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item, schema.get("items")) for item in value]
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and "integer" in str(schema.get("type")) else value


def _declared(tool: dict[str, Any]) -> list[dict[str, Any]]:
    """Gemini lists functions within one tool, and Bedrock wraps each."""
    if functions := tool.get("functionDeclarations") or tool.get("function_declarations"):
        return _in_lower_case(functions)
    return [] if "cachePoint" in tool else [tool.get("toolSpec", tool)]


def _in_lower_case(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _in_lower_case(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_in_lower_case, value))
    return value.lower() if key == "type" and value in _TYPES else value


def _schema(tool: dict[str, Any]) -> dict[str, Any]:
    if "name" not in tool and "function" not in tool:
        return tool
    flat = {key: value for key, value in tool.items() if key not in ("type", "cache_control")}
    if not isinstance(function := tool.get("function") or flat, dict):
        raise CellError(f"a tool's function must be an object, not {quote(function)}.")
    function = dict(function)
    for name in function.keys() & _PARAMETERS:
        parameters = structure(function[name] if name == "parameters" else function.pop(name))
        if not isinstance(parameters, dict):
            raise CellError(f"a tool's parameters must be a JSON schema, not {quote(parameters)}.")
        function["parameters"] = parameters.get("json", parameters)
    return {**(tool if "function" in tool else {"type": "function"}), "function": function}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each tool the parameters of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
