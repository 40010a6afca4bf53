"""The exports of chat and rating apps."""

import html
import re
from collections.abc import Sequence
from statistics import StatisticsError, fmean
from typing import Any

from upweight.data.cells import ScoreReader, structure
from upweight.data.columns import all_columns
from upweight.data.lookup import lookup
from upweight.data.reading.conversions.conversion import (
    Conversion,
    Converted,
    Values,
    without,
)
from upweight.data.rows import CellError, Row
from upweight.settings.data import ReadSettings

_FOLDED = re.compile(
    r'<details type="reasoning"[^>]*>\s*(?:<summary>.*?</summary>)?(.*?)</details>', re.DOTALL
)


def open_webui(feedback: Values) -> Converted:
    """A chat is a tree of messages. The rated one's ancestors are its conversation."""
    tree = lookup(feedback, "snapshot.chat.chat.history.messages") or {}
    key, branch = lookup(feedback, "meta.message_id"), {}
    while key in tree and key not in branch:
        branch[key] = {"role": tree[key]["role"], "content": tree[key]["content"]}
        if tree[key]["role"] == "assistant":
            branch[key] |= _without_markup(tree[key]["content"])
        if any(file.get("type") == "image" for file in tree[key].get("files") or []):
            branch[key]["images"] = [f["url"] for f in tree[key]["files"] if f["type"] == "image"]
        key = tree[key].get("parentId")
    if not branch or key is not None:
        yield "no snapshot of the chat"
        return
    if any('<details type="' in str(turn["content"]) for turn in branch.values()):
        yield "tool calls or code in Open WebUI's markup"
        return
    row = {"messages": [*reversed(branch.values())], "rating": feedback["data"].get("rating")}
    system = lookup(feedback, "snapshot.chat.chat.params.system")
    yield without(feedback, "snapshot") | row | ({"system": system} if system else {})


def _without_markup(content: Any) -> Values:
    """Open WebUI shows reasoning as a quotation that can be folded away."""
    if not (quoted := _FOLDED.findall(content or "")):
        return {}
    thoughts = [html.unescape(re.sub(r"(?m)^(>|&gt;) ?", "", one.strip())) for one in quoted]
    return {"content": _FOLDED.sub("", content).lstrip(), "reasoning": thoughts}


def librechat(chat: Values) -> Converted:
    """A row for each rated answer, and for each unrated one that ends a branch."""
    waiting, tree = list(chat.get("messages") or chat["messagesTree"]), {}
    for message in waiting:
        tree[message["messageId"]] = message
        waiting += message.get("children") or []
    parents = {message.get("parentMessageId") for message in tree.values()}
    others = without(chat, "messages", "messagesTree")
    system = lookup(chat, "options.promptPrefix")
    for key, message in tree.items():
        rating = lookup(message, "feedback.rating")
        if message.get("isCreatedByUser") or (rating is None and key in parents):
            continue
        branch = {}
        while key in tree and key not in branch:
            branch[key], key = _librechat_turn(tree[key]), tree[key].get("parentMessageId")
        if None in branch.values():
            yield "files or tool calls in LibreChat's own form"
        else:
            row = {"messages": [*reversed(branch.values())], "rating": rating}
            yield others | row | ({"system": system} if system else {})


def _librechat_turn(message: Values) -> Values | None:
    parts = [part for part in message.get("content") or [] if part]
    if message.get("files") or any(part["type"] not in ("text", "think") for part in parts):
        return None
    turn = {"role": "user" if message.get("isCreatedByUser") else "assistant"}
    thoughts = [part["think"] for part in parts if part["type"] == "think"]
    texts = [part["text"] for part in parts if part["type"] == "text"]
    reason = "error" if message.get("error") else "length" if message.get("unfinished") else None
    said = {"content": texts or message.get("text"), "reasoning": thoughts}
    return turn | said | {"finish_reason": reason or message.get("finish_reason")}


def find_argilla(sample: Sequence[Row], settings: ReadSettings) -> Conversion | None:
    """Each question has a list of responses. The submitted ones' mean becomes its column."""
    ending = ".responses.status"
    questions = [name.removesuffix(ending) for name in all_columns(sample) if name.endswith(ending)]
    flagged = (settings.reward_column or "").removesuffix(".responses")

    def convert(row: Values) -> Converted:
        found = without(row, *(c for c in row for q in questions if c.startswith(f"{q}.")))
        for question in questions:
            lists = (structure(row.get(question + end)) or [] for end in (".responses", ending))
            given = [one for one, state in zip(*lists, strict=True) if state == "submitted"]
            found["reward" if question == flagged else question] = _agreed(given)
        yield found

    return (
        Conversion("Argilla records", convert, uses=flagged * (flagged in questions))
        if questions
        else None
    )


def _agreed(responses: list[Any]) -> Any:
    """The mean of scores, or else the commonest response."""
    try:
        return fmean(score for score in map(ScoreReader(), responses) if score is not None)
    except (CellError, StatisticsError):
        return max(responses, key=responses.count, default=None)
