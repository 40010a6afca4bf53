"""The messages and tools in the body of an API's request, and the answers in its response."""

from typing import Any

from upweight.data.cells import structure_or_text
from upweight.data.dialects.turns import FINISH_KEYS
from upweight.data.dialects.unknown import Fields

Items = list[Any]
"""Messages, in whichever dialect."""

_SYSTEM = ("system", "instructions", "systemInstruction", "system_instruction")
_MESSAGES = ("messages", "contents", "input", "prompt")
_OPTIONS = frozenset(
    {"model", "modelId", "stream", "stream_options", "n", "seed", "user", "metadata", "store"}
    | {"temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "logit_bias"}
    | {"max_tokens", "max_completion_tokens", "max_output_tokens", "stop", "stop_sequences"}
    | {"logprobs", "top_logprobs", "service_tier", "prompt_cache_key", "safety_identifier"}
    | {"tool_choice", "parallel_tool_calls", "reasoning", "reasoning_effort", "thinking"}
    | {"generationConfig", "generation_config", "safetySettings", "safety_settings", "toolConfig"}
    | {"inferenceConfig", "anthropic_version", "options", "keep_alive", "think", "include"}
    | {"previous_response_id", "truncation", "config", "extra_headers", "timeout"}
)
"""They steer sampling or billing, and are no text that the model read."""
_ABOUT = frozenset(
    {*FINISH_KEYS, "id", "index", "model", "type", "status", "usage", "logprobs", "generation_info"}
    | {"created_at", "done", "context", "eval_count", "prompt_eval_count", "total_duration"}
    | {"load_duration", "eval_duration", "prompt_eval_duration"}
    | {"text", "content", "output", "response", "message"}
)
"""What may stand beside an answer that is plain text."""
_ANSWERS = ("choices", "candidates", "generations", "output", "message", "content", "response")


def body_of(payload: Any) -> Any:
    """Logs hold it as JSON text, and batch files and proxies wrap it."""
    payload = structure_or_text(payload)
    return body_of(payload["body"]) if isinstance(payload, dict) and "body" in payload else payload


def is_request(payload: Any) -> bool:
    body = body_of(payload)
    return isinstance(body, dict) and any(body.get(name) for name in _MESSAGES)


def is_response(payload: Any) -> bool:
    body = body_of(payload)
    return isinstance(body, dict) and any(body.get(name) for name in _ANSWERS)


def request_items(payload: Any) -> tuple[Items, Any]:
    """The messages, which are none if it is in no known form, and any tools."""
    if not isinstance(body := body_of(payload), dict) or "role" in body:
        return _items(body, "user"), None
    request = Fields(body, "a request")
    config = request.left.get("config") or {}
    system = request.take(*_SYSTEM) or Fields(config, "a config").take(*_SYSTEM)
    if isinstance(content := structure_or_text(system), dict) and "parts" in content:
        system = content["parts"]
    given = request.take(*_MESSAGES)
    items = _items(structure_or_text(given) if "contents" in body else given, "user")
    tools = request.take("tools", "functions") or config.get("tools")
    tools = tools or (request.left.get("toolConfig") or {}).get("tools")
    request.finish(_OPTIONS)
    opening = [{"role": "system", "content": system}] if system and items else []
    return [*opening, *items], tools


def response_items(payload: Any) -> list[Items]:
    """Each answer that it offers, and none if it is in no known form."""
    body = body_of(payload)
    if not isinstance(body, dict) or body.keys() & {"role", "kwargs"}:
        is_text = isinstance(payload, str) and not _are_messages(
            [body] if isinstance(body, dict) else body
        )
        items = _items(payload if is_text else body, "assistant")
        return [items] if items else []
    if listed := body.get("choices") or body.get("candidates") or body.get("generations"):
        listed = listed[0] if isinstance(listed[0], list) else listed
        return [items for one in listed for items in response_items(one)]
    answer = next((body[name] for name in (*_ANSWERS, "text") if body.get(name) is not None), None)
    is_object = len(body.keys() & {*_ANSWERS, "text"}) > 1 or Fields(body, "a response").unknown(
        _ABOUT
    )
    if isinstance(answer, str) and is_object:
        return []  # These are the fields of an application's own object.
    if isinstance(answer, dict) and "message" in answer:  # Bedrock's
        answer = answer["message"]
    info = {**(body.get("generation_info") or {}), **body}
    reason = next((info[name] for name in (*FINISH_KEYS, "status") if info.get(name)), None)
    if not (items := _items(answer, "assistant")):
        return []
    return [[*items[:-1], {"finish_reason": reason} | items[-1]]]


def _items(value: Any, role: str) -> Items:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    items = [value] if isinstance(value, dict) else value
    if items and isinstance(items, list) and isinstance(items[0], list) and len(items) == 1:
        items = items[0]  # LangChain's batch of one
    if not _are_messages(items):
        return []
    return [one | {"role": one.get("role") or role} if "parts" in one else one for one in items]


def _are_messages(items: Any) -> bool:
    marks = {"role", "from", "parts", "kwargs", "type"}
    return isinstance(items, list) and all(isinstance(i, dict) and marks & i.keys() for i in items)
