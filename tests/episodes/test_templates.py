"""Calls and results in the chat templates that TRL ships, read where it is installed."""

import re
from pathlib import Path

import chatting
import playing
import pytest
from chatting import assistant, user
from data.test_chat_templates import TEMPLATES, codec_for
from trl import chat_template_utils

from upweight.data.records import Example
from upweight.data.tokenizing.dialogue import Dialogue
from upweight.errors import UserError

PROPERTIES = {
    "key": {"type": "string", "description": "A key"},
    "n": {"type": "integer", "description": "A count"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["key"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "find", "description": "Looks", "parameters": PARAMETERS},
    }
]
FAMILIES = [path for path in TEMPLATES if "training" not in path.stem]


def calling(*keys):
    functions = [{"name": "find", "arguments": {"key": key, "n": 3}} for key in keys]
    calls = [
        {"id": f"call0000{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    return assistant(tool_calls=calls)


def sampled(codec, message, **variables):
    """The prompt and the turn, as a model that had learnt its template would write it."""
    variables = codec.template.variables({"tools": TOOLS}) | variables
    context, reply, end = codec.turn_writer.write([user("hi")], message, variables)
    [ids] = codec.encode_after([context], [reply])
    return codec.tokenizer.encode(context), ids + [end] * (end is not None)


def functions(message):
    return [call["function"] for call in message.get("tool_calls", ())]


def test_calls_are_read_back_and_results_written_as_each_template_does():
    unparsed, passed = set(), 0
    for path in FAMILIES:
        codec = codec_for(path)
        try:
            codec.prompt_ids(Example([user("hi")], (), {"tools": TOOLS}))
            dialogue = Dialogue(codec, TOOLS)
        except UserError as error:
            unparsed |= {path.stem} if "--response-template" in str(error) else set()
            continue
        variables = codec.template.variables({"tools": TOOLS})
        message = calling("a } b") if "llama3" in path.stem else calling("a } b", "12")
        prompt, ids = sampled(codec, message)
        found, fault = dialogue.parse(prompt, ids)
        assert (functions(found), found["content"], fault) == (functions(message), "", ""), path
        about = [{"tool_call_id": call["id"], "name": "find"} for call in message["tool_calls"]]
        results = [{"role": "tool", "content": "found", **one} for one in about]
        gap = codec.tokenizer.decode(ids[-3:] + dialogue.gap(ids[-1], message, results, variables))
        whole = codec.template.render([user("hi"), message, *results], variables, prompt=True)
        assert whole.endswith(gap) and gap.count("found") == len(results), path
        passed += 1
    page = (Path(__file__).parents[2] / "docs" / "agents.md").read_text(encoding="utf-8")
    listed = re.search(r"These need one: (.*)", page)[1]
    assert unparsed == set(re.findall(r"`(\w+)`", listed))
    assert re.search(r"serves (.*?) templates", page)[1] == f"{passed} of the {len(FAMILIES)}"


def named(stem):
    return codec_for(next(path for path in TEMPLATES if path.stem == stem))


@pytest.mark.parametrize("stem", ["qwen3", "qwen3_5_think"])
def test_a_call_within_thinking_is_not_made(stem):
    codec = named(stem)
    prompt, ids = sampled(codec, calling("a"))
    thought = codec.decode(ids).rpartition("</think>")[2].strip()
    opening = "" if "think" in stem else "<think>"
    turn = codec.tokenizer.encode(f"{opening}{thought}</think>\n\nNo need.<|im_end|>")
    assert Dialogue(codec, TOOLS).parse(prompt, turn) == (
        assistant("No need.", reasoning_content=thought),
        "",
    )


def test_a_value_between_tags_keeps_its_indentation():
    codec, message = named("qwen3_coder"), calling("    pass\n")
    assert functions(Dialogue(codec, TOOLS).parse(*sampled(codec, message)).message) == functions(
        message
    )


def test_a_second_call_is_malformed_where_the_template_could_not_write_it():
    codec = named("llama3_1")
    prompt, ids = sampled(codec, calling("a"))
    assert Dialogue(codec, TOOLS).parse(prompt, ids[:-1] + ids).fault


def test_the_tokenizers_own_response_template_is_used(monkeypatch):
    codec, message = named("gptoss"), calling("a")
    given = chat_template_utils.gptoss_template
    by_flag = Dialogue(codec, TOOLS, given)
    monkeypatch.setattr(codec.tokenizer, "response_template", given)
    for dialogue in (by_flag, Dialogue(codec, TOOLS)):
        assert functions(dialogue.parse(*sampled(codec, message)).message) == functions(message)
        assert dialogue.parse(*sampled(codec, assistant("Hi."))).message == assistant("Hi.")


def test_a_template_that_drops_results_is_refused():
    template = playing.TEMPLATE.replace(
        "for m in messages", "for m in messages if m.role != 'tool'"
    )
    with pytest.raises(UserError, match="cannot write tool results"):
        Dialogue(chatting.codec(template), TOOLS)
