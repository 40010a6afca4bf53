"""Long texts, long conversations and many answers, with the work counted and never timed."""

import json
import random

import chatting
import numpy as np
import pytest
from chatting import assistant, user
from data.test_chat_templates import CONTROLS, STOPS, TEMPLATES, conversation

import upweight
from upweight.data import long_texts
from upweight.data.records import Completion, Example
from upweight.data.tokenizing import writing
from upweight.data.tokenizing.codec import TextCodec
from upweight.data.tokenizing.template import ChatTemplate
from upweight.errors import UserError
from upweight.planning.lengths import text_lengths
from upweight.rewards.encoding import encode_pair, encode_text
from upweight.settings.prompts import PromptSettings

LIMIT = long_texts.MAX_TEXT_CHARS
NUMBERED = chatting.PLAIN.replace("{{ m.content }}", "{{ loop.index }}{{ m.content }}")
FAMILIES = ("qwen3", "qwen2_5", "llama3_1", "gemma3", "mistral", "gptoss", "deepseekv3", "glm4moe")


def talk(exchanges, **fields):
    return [
        m for n in range(exchanges) for m in (user(f"q{n:05}"), assistant(f"a{n:05}", **fields))
    ]


def agent(calls):
    function = {"name": "f", "arguments": {}}
    step = assistant(tool_calls=[{"id": "call00001", "type": "function", "function": function}])
    steps = (m for _ in range(calls) for m in ({**step}, {"role": "tool", "content": "r"}))
    return [user("q"), *steps, assistant("a")]


def whole(messages, columns=None):
    first = next(place for place, turn in enumerate(messages) if turn["role"] == "assistant")
    answer = Completion(messages[-1]["content"], turns=messages[first:], columns=columns or {})
    return Example(messages[:first], [answer], columns or {})


def saved(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


@pytest.mark.parametrize(
    ("template", "messages", "limit"),
    [
        (chatting.PLAIN, talk, 10**6),
        (chatting.PLAIN, talk, 200),
        (chatting.WITH_TOOLS, agent, 10**6),
        (chatting.THINKING, talk, 200),
    ],
)
def test_ten_times_the_turns_render_about_ten_times_the_messages(template, messages, limit, spy):
    codec, renders = chatting.codec(template, max_prompt_tokens=limit), spy(ChatTemplate, "render")
    work = []
    for turns in (30, 300):
        renders.clear()
        codec.lengths([whole(messages(turns))])
        codec.encode([whole(messages(turns))])
        work.append(sum(len(call.args[1]) for call in renders))
    assert work[1] <= 12 * work[0]


def assert_as_in_full(codec, example, monkeypatch):
    def results():
        try:
            return codec.encode([example])[0].group, codec.lengths([example])
        except UserError as error:
            return str(error)

    quick = results()
    with monkeypatch.context() as patch:
        patch.setattr(writing.ConversationWriter, "_nearby", lambda *_: ())
        assert quick == results()


@pytest.mark.parametrize("path", [t for t in TEMPLATES if t.stem in FAMILIES], ids=lambda t: t.stem)
@pytest.mark.parametrize("calls", [False, True])
def test_a_long_conversation_has_the_tokens_of_rendering_each_turn_in_full(
    path, calls, monkeypatch
):
    tokenizer = chatting.characters(path.read_text(), CONTROLS)
    settings = PromptSettings(max_prompt_tokens=10**5)
    stops = tokenizer.convert_tokens_to_ids(STOPS)
    codec = TextCodec(tokenizer, settings, encoder_decoder=False, stop_ids=stops)
    example = whole(*conversation(random.Random(0), 11, True, None, calls))
    assert_as_in_full(codec, example, monkeypatch)


def test_a_template_that_numbers_its_turns_keeps_their_numbers():
    [text] = chatting.trained(chatting.codec(NUMBERED, max_prompt_tokens=10**4), [whole(talk(20))])
    assert all(f"<user>{2 * n + 1}q{n:05}" in text for n in range(20))


def test_scored_turns_keep_their_instructions_and_a_bounded_context(tmp_path, caplog):
    system = {"role": "system", "content": "Be brief."}
    examples = upweight.read(saved(tmp_path, [{"messages": [system, *talk(300, rating=5)]}]))
    assert len(examples) == 300 and max(len(one.prompt) for one in examples) <= 202
    for n, one in enumerate(examples):
        assert one.prompt[0] == system and one.prompt[-1] == user(f"q{n:05}")
        assert [turn["role"] for turn in one.prompt[1::2]] == ["user"] * (len(one.prompt) // 2)
    assert "The context of 200 scored turns is cut" in caplog.text


def test_a_first_scored_turn_joins_the_other_answers_to_its_prompt(tmp_path):
    rows = [{"messages": talk(2, rating=5)}, {"messages": [user("q00000"), assistant("b")]}]
    assert [len(one.completions) for one in upweight.read(saved(tmp_path, rows))] == [2, 1]


def test_reading_cuts_each_kind_of_text_and_says_so(tmp_path, caplog):
    text = "S" + "x" * LIMIT + "E"
    call, result = agent(1)[1], {"role": "tool", "content": text}
    turns = [user(text), call, result, assistant(text)]
    [chat] = upweight.read(saved(tmp_path, [{"messages": turns}]))
    [plain] = upweight.read(saved(tmp_path, [{"prompt": text, "completion": text}]))
    assert chat.prompt[0]["content"] == chat.prompt[2]["content"] == plain.prompt == text[2:]
    assert chat.gold == plain.gold == [text[:-2]]
    assert caplog.text.count("to the limit of 1,000,000 characters in 1 row") == 2


def test_no_tokenizer_gets_much_more_than_the_limit_at_once(monkeypatch, spy):
    monkeypatch.setattr(long_texts, "MAX_TEXT_CHARS", 1000)
    monkeypatch.setattr("upweight.data.tokenizing.codec._TEMPLATE_CHARS", 100)
    codec, text = chatting.codec(max_prompt_tokens=20, max_completion_tokens=5), "x" * 50_000
    calls = spy(type(codec.tokenizer), "__call__")
    plain, chat = (Example(p, [Completion("S" + text)]) for p in (text + "E", [user(text + "E")]))
    first, second, *_ = chatting.trained(codec, [plain, chat] * 3)
    assert first == "x" * 19 + "E«Sxxxx»" and second.endswith("xE<end>\n<assistant>«Sxxxx»")
    assert second.startswith("<user>")
    text_lengths(codec.tokenizer, [text] * 5)
    encode_text(codec.tokenizer, text, 8)
    encode_pair(codec.tokenizer, text, text, 8)
    batches = (call.result["input_ids"] for call in calls)
    assert max(sum(map(np.size, ids)) for ids in batches) <= 2200
