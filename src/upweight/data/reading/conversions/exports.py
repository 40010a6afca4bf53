"""Layouts that certain columns mark: the exports of tools, and well-known data sets.

To add one, write a function from its row to rows with the usual columns, under `@_layout`.
"""

import re
from collections.abc import Callable, Sequence

from upweight.data.cells import structure
from upweight.data.dialects.payloads import request_items
from upweight.data.lookup import has_column
from upweight.data.reading.conversions import apps
from upweight.data.reading.conversions.conversion import (
    Conversion,
    Convert,
    Converted,
    Values,
    without,
)
from upweight.data.rows import Row
from upweight.data.tools import read_tools
from upweight.settings.data import ReadSettings

_HELPSTEER_TURN = re.compile(r"\s*<extra_id_1>(User|Assistant)\n")
_LAYOUTS: dict[tuple[str, ...], Conversion] = {}


def _layout(name: str, *columns: str) -> Callable[[Convert], Convert]:
    """Declare the converter of files that have all these columns. The first that fits is used."""
    return lambda convert: _LAYOUTS.setdefault(columns, Conversion(name, convert)).convert


def find_export(sample: Sequence[Row], settings: ReadSettings) -> Conversion | None:
    for columns, conversion in _LAYOUTS.items():
        may_fit = (row.values for row in sample if columns[0].partition(".")[0] in row.values)
        if any(all(has_column(values, name) for name in columns) for values in may_fit):
            return conversion
    return None


@_layout("OpenAI preference pairs", "preferred_output", "non_preferred_output", "input.messages")
def _openai_preference(row: Values) -> Converted:
    given = structure(row["input"])
    pair = {"chosen": row["preferred_output"], "rejected": row["non_preferred_output"]}
    others = without(row, "input", "preferred_output", "non_preferred_output")
    yield others | without(given, "messages") | {"prompt": given["messages"], **pair}


@_layout("Label Studio tasks", "annotations.result", "data")
def _label_studio(task: Values) -> Converted:
    """A row for each annotation, with a column for each of its controls."""
    annotations = [one for one in task["annotations"] or [] if not one.get("was_cancelled")]
    results = [one["result"] for one in annotations if one["result"]]
    if not results:
        yield "no annotation"
    for controls in results:
        row = without(task, "annotations", "data") | task["data"]
        kinds = [control["type"] for control in controls]
        for kind, control in zip(kinds, controls, strict=True):
            value = control.get("value", {})
            value = value.get({"pairwise": "selected", "textarea": "text"}.get(kind, kind), value)
            usual = {"pairwise": "winner", "rating": "rating"} if kinds.count(kind) == 1 else {}
            name = usual.get(kind) or control.get("from_name", kind)
            row[name] = value[0] if isinstance(value, list) and len(value) == 1 else value
        yield row


_layout("Open WebUI feedback", "snapshot", "meta.message_id", "data.rating")(apps.open_webui)
_layout("LibreChat conversations", "messages.isCreatedByUser")(apps.librechat)
_layout("LibreChat conversations", "messagesTree.messageId")(apps.librechat)


def _summary_prompt(row: Values) -> str:
    info = structure(row["info"])
    parts = [info.get("title"), info.get("post") or info["article"], "TL;DR:"]
    return "\n\n".join(filter(None, parts))


@_layout("compared summaries", "summaries.text", "choice", "info")
def _compared_summaries(row: Values) -> Converted:
    texts, choice = [one["text"] for one in structure(row["summaries"])], int(row["choice"])
    pair = {"chosen": texts[choice], "rejected": texts[1 - choice]}
    yield without(row, "summaries", "choice") | {"prompt": _summary_prompt(row), **pair}


@_layout("rated summaries", "summary.axes.overall", "info")
def _rated_summary(row: Values) -> Converted:
    summary, prompt = structure(row["summary"]), _summary_prompt(row)
    scores = without(summary["axes"], "overall") | {"rating": summary["axes"]["overall"]}
    yield without(row, "summary") | {"prompt": prompt, "completion": summary["text"], **scores}


@_layout("HelpSteer preferences", "preference_strength", "prompt")
@_layout("HelpSteer ratings", "helpfulness", "verbosity", "prompt")
def _helpsteer(row: Values) -> Converted:
    """HelpSteer 2 marks the earlier turns within the prompt's text."""
    parts = _HELPSTEER_TURN.split(row["prompt"]) if isinstance(row.get("prompt"), str) else []
    if len(parts) > 1:
        turns = zip(["user", *parts[1::2]], parts[::2], strict=True)
        row = row | {"prompt": [{"role": who.lower(), "content": text} for who, text in turns]}
    yield row


@_layout("WebGPT comparisons", "question.full_text", "answer_0", "answer_1")
def _webgpt(row: Values) -> Converted:
    yield row | {"question": structure(row["question"])["full_text"]}


@_layout("Gemini conversations", "contents.parts")
def _gemini(row: Values) -> Converted:
    names = ("systemInstruction", "system_instruction")
    tools = {"tools": read_tools(row["tools"])} if row.get("tools") else {}
    asked = {name: row.get(name) for name in (*names, "contents")}
    yield without(row, *asked) | {"messages": request_items(asked)[0], **tools}


@_layout("exchanges of a chat", "conversation.input", "conversation.output")
def _exchanges(row: Values) -> Converted:
    """XTuner's and Capybara's conversations hold an object for each question and its answer."""
    speakers = {"system": "system", "input": "user", "output": "assistant"}
    messages = [
        {"role": role, "content": exchange[key]}
        for exchange in structure(row["conversation"])
        for key, role in speakers.items()
        if exchange.get(key)
    ]
    yield row | {"conversation": messages}


@_layout("pairs with response_j chosen", "response_j", "response_k")
def _stack_exchange(row: Values) -> Converted:
    pair = {"chosen": row["response_j"], "rejected": row["response_k"]}
    yield without(row, "response_j", "response_k") | pair
