"""ShareGPT's `from` and `value`, and the roles that its tuning tools give to calls and results."""

from upweight.data import cells
from upweight.data.chats import standard_role
from upweight.data.dialects import openai
from upweight.data.dialects.openai import HARMLESS, AddContent
from upweight.data.dialects.turns import Transcript
from upweight.data.dialects.unknown import Fields

_CALL_ROLES = ("function_call", "tool_call")


def matches(item: Fields) -> bool:
    return "from" in item or "value" in item or item.left.get("role") in _CALL_ROLES


def read(item: Fields, transcript: Transcript, add: AddContent) -> None:
    role, content = standard_role(item.take("role", "from")), item.take("content", "value")
    if role not in _CALL_ROLES:
        item.left |= {"role": role, "content": content}
        openai.read(item, transcript, add)
        return
    turn = transcript.assistant()
    turn.calls += openai.read_calls(cells.structure(content))
    openai.read_marks(item, turn)
    item.finish(HARMLESS)
