"""One conversation, written in each dialect."""

import json
from typing import NamedTuple


class Step(NamedTuple):
    """An assistant's turn. Each call is (id, name, arguments, result)."""

    reasoning: str
    text: str
    calls: list


SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}


def each(turns, user, step):
    """`turns` are questions and `Step`s."""
    return [
        item for turn in turns for item in (step(turn) if isinstance(turn, Step) else [user(turn)])
    ]


def said(text):
    return {"role": "user", "content": text}


def functions(names, key="parameters"):
    return [{"name": name, "description": "d", key: SCHEMA} for name in names]


def nested(names):
    return [{"type": "function", "function": one} for one in functions(names)]


def openai(system, turns, names):
    def step(turn):
        made = [
            {"id": i, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
            for i, n, a, _ in turn.calls
        ]
        own = {"content": turn.text or None, "reasoning_content": turn.reasoning or None}
        yield {"role": "assistant", **own, "tool_calls": made or None, "refusal": None}
        for i, _, _, result in reversed(turn.calls):
            yield {"role": "tool", "tool_call_id": i, "content": result}

    messages = [{"role": "system", "content": system}, *each(turns, said, step)]
    return {"messages": messages, "tools": nested(names)}


def responses(system, turns, names):
    def step(turn):
        if turn.reasoning:
            yield {
                "type": "reasoning",
                "summary": [{"type": "summary_text", "text": turn.reasoning}],
            }
        if turn.text:
            part = {"type": "output_text", "text": turn.text, "annotations": []}
            yield {"type": "message", "role": "assistant", "status": "completed", "content": [part]}
        for i, n, a, _ in turn.calls:
            yield {"type": "function_call", "call_id": i, "name": n, "arguments": json.dumps(a)}
        for i, _, _, result in turn.calls:
            yield {"type": "function_call_output", "call_id": i, "output": result}

    tools = [{"type": "function", **one} for one in functions(names)]
    asked, answer = each(turns[:-1], said, step), list(step(turns[-1]))
    return {"instructions": system, "tools": tools, "input": asked, "output": answer}


def anthropic(system, turns, names):
    def step(turn):
        blocks = [{"type": "thinking", "thinking": turn.reasoning, "signature": "s"}] * bool(
            turn.reasoning
        )
        blocks += [{"type": "text", "text": turn.text}] * bool(turn.text)
        blocks += [
            {"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a, _ in turn.calls
        ]
        yield {"role": "assistant", "content": blocks}
        results = [
            {"type": "tool_result", "tool_use_id": i, "content": [{"type": "text", "text": result}]}
            for i, _, _, result in reversed(turn.calls)
        ]
        yield from [said(results)] * bool(results)

    tools = functions(names, "input_schema")
    request = {
        "model": "m",
        "system": system,
        "messages": each(turns[:-1], said, step),
        "tools": tools,
    }
    reply = next(step(turns[-1])) | {"type": "message", "id": "m1", "stop_reason": "end_turn"}
    return {"request": request, "response": reply}


def gemini(system, turns, names):
    def step(turn):
        parts = [{"text": turn.reasoning, "thought": True}] * bool(turn.reasoning)
        parts += [{"text": turn.text}] * bool(turn.text)
        parts += [{"functionCall": {"name": n, "args": a}} for _, n, a, _ in turn.calls]
        yield {"role": "model", "parts": parts}
        results = [
            {"functionResponse": {"name": n, "response": {"output": r}}}
            for _, n, _, r in turn.calls
        ]
        yield from [{"role": "user", "parts": results}] * bool(results)

    declared = json.loads(
        json.dumps(functions(names)).replace("object", "OBJECT").replace("string", "STRING")
    )
    return {
        "systemInstruction": {"parts": [{"text": system}]},
        "contents": each(turns, lambda text: {"role": "user", "parts": [{"text": text}]}, step),
        "tools": [{"functionDeclarations": declared}],
    }


def bedrock(system, turns, names):
    def step(turn):
        thought = {
            "reasoningContent": {"reasoningText": {"text": turn.reasoning, "signature": "s"}}
        }
        blocks = [thought] * bool(turn.reasoning) + [{"text": turn.text}] * bool(turn.text)
        blocks += [
            {"toolUse": {"toolUseId": i, "name": n, "input": a}} for i, n, a, _ in turn.calls
        ]
        yield {"role": "assistant", "content": blocks}
        results = [
            {"toolResult": {"toolUseId": i, "content": [{"text": r}]}} for i, _, _, r in turn.calls
        ]
        yield from [said(results)] * bool(results)

    specs = [{"name": name, "description": "d", "inputSchema": {"json": SCHEMA}} for name in names]
    return {
        "system": [{"text": system}, {"cachePoint": {"type": "default"}}],
        "messages": each(turns, lambda text: said([{"text": text}]), step),
        "toolConfig": {"tools": [{"toolSpec": spec} for spec in specs]},
    }


def langchain(system, turns, names):
    def message(kind, **fields):
        return {
            "lc": 1,
            "type": "constructor",
            "id": ["langchain", f"{kind}Message"],
            "kwargs": fields,
        }

    def step(turn):
        made = [{"name": n, "args": a, "id": i, "type": "tool_call"} for i, n, a, _ in turn.calls]
        extra = {"reasoning_content": turn.reasoning}
        yield message("AI", content=turn.text, tool_calls=made, additional_kwargs=extra)
        for i, _, _, result in turn.calls:
            yield {
                "type": "tool",
                "data": {"content": result, "tool_call_id": i, "status": "success"},
            }

    messages = each(turns, lambda text: {"type": "human", "content": text}, step)
    return {"messages": [message("System", content=system), *messages], "tools": nested(names)}


def _texts(turn):
    parts = {"reasoning": turn.reasoning, "text": turn.text}
    return [{"type": kind, "text": text} for kind, text in parts.items() if text]


def vercel(system, turns, names):
    def step(turn):
        about = [{"toolCallId": i, "toolName": n} for i, n, _, _ in turn.calls]
        pairs = list(zip(about, turn.calls, strict=True))
        made = [{"type": "tool-call", **one, "input": call[2]} for one, call in pairs]
        yield {"role": "assistant", "content": _texts(turn) + made}
        results = [
            {"type": "tool-result", **one, "output": {"type": "text", "value": call[3]}}
            for one, call in pairs
        ]
        yield from [{"role": "tool", "content": results}] * bool(results)

    messages = [{"role": "system", "content": system}, *each(turns, said, step)]
    return {"messages": messages, "tools": functions(names, "inputSchema")}


def vercel_ui(system, turns, names):
    messages = []
    for turn in turns:
        if not isinstance(turn, Step):
            messages.append({"id": "u", "role": "user", "parts": [{"type": "text", "text": turn}]})
            messages.append({"id": "a", "role": "assistant", "parts": []})
            continue
        messages[-1]["parts"] += [{"type": "step-start"}, *_texts(turn)] + [
            {
                "type": f"tool-{n}",
                "toolCallId": i,
                "state": "output-available",
                "input": a,
                "output": r,
            }
            for i, n, a, r in turn.calls
        ]
    return {"system": system, "messages": messages, "tools": functions(names, "inputSchema")}


def sharegpt(system, turns, names):
    def step(turn):
        if turn.text or turn.reasoning:
            yield {"from": "gpt", "value": turn.text, "reasoning_content": turn.reasoning or None}
        for _, n, a, _ in turn.calls:
            yield {"from": "function_call", "value": json.dumps({"name": n, "arguments": a})}
        yield from ({"from": "observation", "value": call[3]} for call in turn.calls)

    messages = each(turns, lambda text: {"from": "human", "value": text}, step)
    return {"system": system, "conversations": messages, "tools": json.dumps(functions(names))}


def otel(system, turns, names):
    def step(turn):
        parts = [{"type": part["type"], "content": part["text"]} for part in _texts(turn)]
        parts += [
            {"type": "tool_call", "id": i, "name": n, "arguments": a} for i, n, a, _ in turn.calls
        ]
        yield {"role": "assistant", "parts": parts}
        for i, _, _, result in turn.calls:
            yield {
                "role": "tool",
                "parts": [{"type": "tool_call_response", "id": i, "response": result}],
            }

    asked = each(
        turns[:-1],
        lambda text: {"role": "user", "parts": [{"type": "text", "content": text}]},
        step,
    )
    attributes = {
        "gen_ai.system_instructions": [{"type": "text", "content": system}],
        "gen_ai.input.messages": asked,
        "gen_ai.output.messages": [next(step(turns[-1])) | {"finish_reason": "stop"}],
        "gen_ai.tool.definitions": [{"type": "function", **one} for one in functions(names)],
    }
    listed = [{"key": k, "value": {"stringValue": json.dumps(v)}} for k, v in attributes.items()]
    span = {"traceId": "t", "spanId": "s", "attributes": listed}
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}


WRITERS = [
    openai,
    responses,
    anthropic,
    gemini,
    bedrock,
    langchain,
    vercel,
    vercel_ui,
    sharegpt,
    otel,
]
