"""From rows that hold conversations to the tokens that are trained."""

import json
from datetime import date

import chatting
import datasets
import pytest
from chatting import PLAIN, THINKING, WITH_TOOLS, assistant, user

import upweight
from upweight.data.template_columns import template_inputs
from upweight.data.tokenizing.alignment import sentence_lengths
from upweight.data.tokenizing.codec import tokenize
from upweight.errors import UserError

SYSTEM = {"role": "system", "content": "S"}
TWO = [user("a"), assistant("b"), user("c"), assistant("d")]
ALL = "<user>a<end>\n<assistant>«b<end>»\n<user>c<end>\n<assistant>«d<end>»"
LAST = "<user>a<end>\n<assistant>b<end>\n<user>c<end>\n<assistant>«d<end>»"
FIRST = "<user>a<end>\n<assistant>«b<end>»"
MAP = {"name": "map", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": MAP}]
ASKS = "[map]<user>a<end>\n<assistant>"
CALLS = 'map{"city": "Oslo"}<end>'
USES_MAP = f'{ASKS}«{CALLS}»\n<tool>{{"km": 3}}<end>\n<assistant>«b<end>»'


def call(arguments=None, name="map"):
    function = {"name": name, "arguments": arguments or {"city": "Oslo"}}
    return {"type": "function", "function": function}


def trained(rows, template=PLAIN, **settings):
    examples = upweight.read(rows)
    return chatting.trained(chatting.codec(template, **settings), examples)


def chat(*messages, **columns):
    return [{"messages": list(messages), **columns}]


@pytest.mark.parametrize(
    ("row", "turns", "expected"),
    [
        ({"messages": TWO}, None, ALL),
        ({"messages": TWO}, "last", LAST),
        ({"messages": TWO, "rating": 4}, None, LAST),
        ({"messages": TWO, "rating": 4}, "all", ALL),
        ({"messages": [*TWO, user("Thanks")], "rating": 4}, None, LAST),
        ({"prompt": TWO[:3], "completion": "d"}, None, LAST),
        ({"prompt": TWO[:3], "completion": "d"}, "all", ALL),
        ({"prompt": "a", "completion": TWO[1:]}, None, ALL),
        ({"prompt": "a", "completion": TWO[1:], "reward": 1}, None, ALL),
        ({"prompt": "a", "completion": TWO[1:], "reward": 1}, "last", LAST),
        ({"messages": [TWO[0], assistant("b", weight=0), *TWO[2:]]}, "all", LAST),
        ({"messages": [TWO[0], assistant("b", train=False), *TWO[2:]]}, None, LAST),
        ({"messages": [*TWO[:3], assistant("d", weight=0.0)]}, "last", FIRST),
        ({"messages": [assistant("Hi"), *TWO[:2]]}, "all", "<assistant>Hi<end>\n" + FIRST),
    ],
)
def test_which_turns_are_trained(row, turns, expected):
    assert trained([row], turns=turns) == [expected]


def test_a_row_with_no_turn_to_train_is_counted_aloud(caplog):
    rows = chat(user("a"), assistant("x", weight=0)) + chat(*TWO[:2])
    assert trained(rows) == [FIRST]
    assert "Left out 1 row with no answer" in caplog.text


def test_unrated_conversations_that_all_end_with_the_user_are_prompts():
    [example] = upweight.read(chat(*TWO[:3]))
    assert (example.prompt, list(example.completions)) == (TWO[:3], [])


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": TWO, "rejected": [TWO[0], assistant("x"), user("y"), assistant("z")]},
        {"prompt": "a", "chosen": TWO[1:], "rejected": [assistant("x"), user("y"), assistant("z")]},
        {
            "chosen": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: d",
            "rejected": "\n\nHuman: a\n\nAssistant: x\n\nHuman: y\n\nAssistant: z",
        },
    ],
)
def test_a_pair_trains_every_turn_from_where_its_answers_part(row):
    assert trained([row]) == [
        ALL,
        ALL.translate(str.maketrans({"b": "x", "c": "y"})).replace("«d", "«z"),
    ]
    [example] = upweight.read([row])
    assert (example.answers[0].prompt, example.answers[0].text) == (TWO[:3], "d")


def test_what_a_pair_shares_is_its_prompt():
    rows = [{"chosen": TWO, "rejected": [*TWO[:3], assistant("z")]}]
    assert trained(rows) == [LAST, LAST.replace("«d", "«z")]


@pytest.mark.parametrize("turns", [None, "all"])
def test_turns_with_scores_of_their_own_are_each_trained_once(turns):
    rows = chat(TWO[0], assistant("b", reward=0.25), *TWO[2:], rating=0.75)
    rows += chat(TWO[0], assistant("x", score="1"))
    examples = upweight.read(rows)
    assert [[one.reward for one in e.completions] for e in examples] == [[0.25, 1], [0.75]]
    assert trained(rows, turns=turns) == [FIRST, FIRST.replace("«b", "«x"), LAST]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                user("a"),
                assistant(None, tool_calls=[call('{"city": "Oslo"}')]),
                {"role": "tool", "content": {"km": 3}},
                assistant("b"),
            ],
            "tools": json.dumps(TOOLS),
        },
        {
            "conversations": [
                {"from": "human", "value": "a"},
                {"from": "function_call", "value": json.dumps(call()["function"])},
                {"from": "observation", "value": '{"km": 3}'},
                {"from": "gpt", "value": "b"},
            ],
            "tools": json.dumps([MAP]),
        },
        {
            "messages": [
                user("a"),
                {"role": "assistant", "function_call": call('{"city":"Oslo"}')["function"]},
                {"role": "function", "name": "map", "content": '{"km": 3}'},
                assistant("b"),
            ],
            "functions": [MAP],
        },
        {
            "messages": [
                user("a"),
                assistant(
                    [{"type": "tool_use", "id": "1", "name": "map", "input": {"city": "Oslo"}}]
                ),
                user([{"type": "tool_result", "tool_use_id": "1", "content": '{"km": 3}'}]),
                assistant([{"type": "text", "text": "b"}]),
            ],
            "tools": [{"name": "map", "input_schema": MAP["parameters"]}],
        },
    ],
)
def test_tools_calls_and_results_reach_the_model_however_they_are_spelt(row):
    assert trained([row], WITH_TOOLS) == [USES_MAP]
    columns = upweight.read([row])[0].columns
    assert template_inputs(columns) == {"tools": TOOLS}
    assert columns == row  # as rewards get them


def test_a_scored_turn_counts_where_every_conversation_ends_with_the_user():
    assert trained(chat(user("a"), assistant("b", rating=5, loss=0.3), user("Thanks"))) == [FIRST]


def test_a_column_of_other_functions_is_only_a_column():
    rows = [{"prompt": "a", "completion": "b", "functions": "{ return 1; }"}]
    assert trained(rows) == ["a«b<eos>»"]


def test_a_call_is_an_answer_and_rewards_read_it():
    rows = [{"prompt": "a", "chosen": assistant(tool_calls=[call()]), "rejected": [assistant("b")]}]
    rows[0]["tools"] = TOOLS
    assert trained(rows, WITH_TOOLS) == [f"{ASKS}«{CALLS}»", f"{ASKS}«b<end>»"]
    texts = [answer.text for answer in upweight.read(rows)[0].answers]
    assert texts == ['{"name": "map", "arguments": {"city": "Oslo"}}', "b"]


def test_a_plain_prompt_with_tools_is_a_chat():
    rows = [{"prompt": "a", "completion": "b", "tools": TOOLS}]
    assert trained(rows, WITH_TOOLS) == [f"{ASKS}«b<end>»"]


@pytest.mark.parametrize("template", [PLAIN, WITH_TOOLS])
def test_tools_that_the_prompt_spells_out_are_not_written_again(template):
    listed = json.dumps([MAP])
    rows = chat({"role": "system", "content": listed}, *TWO[:2], tools=listed)
    assert trained(rows, template) == [f"<system>{listed}<end>\n{FIRST}"]
    rows = [{"prompt": "a", "completion": "b", "tools": listed}]
    assert trained(rows, template, prompt_template="{tools} {prompt}") == [f"{listed} a«b<eos>»"]


@pytest.mark.parametrize("asked", ['Use "map", which finds', 'Why {"name": "map"}?'])
def test_tools_that_the_prompt_only_mentions_are_written(asked):
    rows = chat(user(asked), assistant("b"), tools=[MAP | {"description": "finds"}])
    assert trained(rows, WITH_TOOLS) == [f"[map]<user>{asked}<end>\n<assistant>«b<end>»"]


def test_prose_in_a_tools_column_is_only_a_column():
    assert trained([{"prompt": "a", "completion": "b", "tools": "[old] saw"}]) == ["a«b<eos>»"]


def test_a_tables_nulls_for_other_tools_are_not_trained(tmp_path):
    clock = {
        "name": "clock",
        "parameters": {"type": "object", "properties": {"zone": {"type": "x"}}},
    }
    rows = chat(user("a"), assistant(tool_calls=[call()]), tools=TOOLS)
    rows += chat(user("a"), assistant(tool_calls=[call({"zone": "Z"}, "clock")]))
    rows[1]["tools"] = [{"type": "function", "function": clock}]
    datasets.Dataset.from_list(rows).to_parquet(path := tmp_path / "calls.parquet")
    assert trained(path, WITH_TOOLS)[0] == f"{ASKS}«{CALLS}»"
    assert template_inputs(upweight.read(path)[0].columns) == {"tools": TOOLS}


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("tools", [TOOLS, [{"name": "clock"}], json.dumps(TOOLS)]),
        ("chat_template_kwargs", [{"quick": True}, None, '{"quick": true}']),
    ],
)
def test_tools_and_template_arguments_are_part_of_a_prompts_identity(column, values):
    examples = upweight.read([chat(*TWO[:2], **{column: value})[0] for value in values])
    assert [len(example.completions) for example in examples] == [2, 1]
    assert examples[0].key != examples[1].key


def test_each_row_is_rendered_with_its_own_columns():
    rows = chat(*TWO[:2], tone="X") + chat(*TWO[:2], tone="Y")
    assert trained(rows, "{{ tone }}" + PLAIN) == ["X" + FIRST, "Y" + FIRST]


@pytest.mark.parametrize(
    ("rows", "template", "complaint"),
    [
        (chat(*TWO, tools=TOOLS), PLAIN, "cannot write a list of tools"),
        (chat(*TWO, tools=[MAP]), PLAIN, "cannot write a list of tools"),
        (chat(user("a"), tools=TOOLS), PLAIN, "cannot write a list of tools"),
        (chat(user("a"), assistant(tool_calls=[call()])), PLAIN, "cannot write tool calls"),
        (chat(user("a"), assistant(tool_calls=[call()])), None, "cannot write tool calls"),
        (
            chat(user("a"), assistant("b", thinking="b")),
            PLAIN,
            "cannot write an answer's reasoning",
        ),
        (chat(SYSTEM, *TWO), PLAIN.replace("messages", "messages if m.role != 'system'"), "system"),
        (
            chat(user("a"), assistant(tool_calls=[call(), call()])),
            WITH_TOOLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
            "several tool calls",
        ),
        (
            chat(user("a"), assistant("b", thinking="r"), chat_template_kwargs={"quick": True}),
            THINKING,
            "turns thinking off",
        ),
        (chat(user("a"), assistant(tool_calls=[call("{oops")])), PLAIN, "not valid JSON"),
        (chat(user("a"), assistant("b", weight=0.5)), PLAIN, "must be 0 or 1"),
        (chat(*TWO, chat_template_kwargs="quick"), PLAIN, "expected a mapping"),
        (chat(*TWO, chat_template_kwargs={"tokenize": True}), PLAIN, "cannot set 'tokenize'"),
    ],
)
def test_what_cannot_be_written_is_refused(rows, template, complaint):
    with pytest.raises(UserError, match=complaint):
        trained(rows, template)


def test_where_earlier_turns_are_rewritten_each_has_the_context_it_was_generated_in():
    rows = chat(TWO[0], assistant("b", reasoning="r"), TWO[2], assistant("<think>s</think>d"))
    assert trained(rows, THINKING) == [
        "<user>a<end>\n<assistant><think>«r</think>b<end>»",
        "<user>a<end>\n<assistant>b<end>\n<user>c<end>\n<assistant><think>«s</think>d<end>»",
    ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (assistant("b"), "\n</think>\n\nb"),
        (assistant("b", reasoning_content="r"), "r\n</think>\n\nb"),
        (assistant("<think>\nr\n</think>\n\nb"), "r\n</think>\n\nb"),
        (assistant("r\n</think>\n\nb"), "r\n</think>\n\nb"),
    ],
)
def test_a_block_that_the_prompt_opens_is_closed_and_stripped_reasoning_is_trained(
    answer, expected
):
    strips = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
    template = strips.replace("%}<assistant>", "%}<assistant><think>")
    assert trained(chat(user("a"), answer), template) == [
        f"<user>a<end>\n<assistant><think>«{expected}<end>»"
    ]


def test_inline_reasoning_goes_where_a_template_with_other_markers_keeps_it():
    template = PLAIN.replace("{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}")
    rows = chat(user("a"), assistant("<think>r</think>b"))
    assert trained(rows, template) == ["<user>|a<end>\n<assistant>«r|b<end>»"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (THINKING, "<think>«So»"),
        (THINKING.replace("<assistant><think>", "<assistant>"), "«<think>So»"),
    ],
)
def test_an_answer_cut_off_in_its_thinking_gets_no_second_block_and_no_end(template, expected):
    rows = chat(user("a"), assistant("<think>So"))
    assert trained(rows, template) == [f"<user>a<end>\n<assistant>{expected}"]


def test_a_developer_turn_is_the_system_prompt_where_the_template_would_drop_it():
    rows = chat({"role": "developer", "content": "s"}, user("a"), assistant("b"))
    choosy = PLAIN.replace("in messages", "in messages if m.role != 'developer'")
    assert trained(rows, choosy) == ["<system>s<end>\n<user>a<end>\n<assistant>«b<end>»"]
    assert trained(rows, PLAIN) == ["<developer>s<end>\n<user>a<end>\n<assistant>«b<end>»"]


def test_a_rows_template_arguments_win_over_the_setting():
    rows = chat(*TWO[:2]) + chat(*TWO[:2], chat_template_kwargs={"quick": False})
    assert trained(rows, THINKING, chat_template_kwargs="quick=true") == [
        "<user>a<end>\n<assistant><think></think>«b<end>»",
        "<user>a<end>\n<assistant><think>«</think>b<end>»",
    ]


def test_an_answer_that_was_logged_with_its_channel_gets_no_second_one():
    template = PLAIN.replace("{{ m.content }}", "{{ '<tool>' if m.role != 'user' }}{{ m.content }}")
    rows = chat(*TWO[:2]) + chat(user("a"), assistant("<tool>b"))
    assert trained(rows, template) == [FIRST.replace("«", "«<tool>")] * 2


def test_a_template_writes_the_runs_date():
    template = "{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + PLAIN
    assert trained(chat(*TWO), template, chat_template_date="2021-03-04") == ["04 Mar 2021" + ALL]
    assert trained(chat(*TWO), template)[0].startswith(f"{date.today():%d %b %Y}")


def test_without_a_template_each_answer_ends_with_eos_and_no_prompt_holds_one():
    assert trained(chat(*TWO), None) == [
        "Human: a\n\nAssistant:« b<eos>»",
        "Human: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:« d<eos>»",
    ]


def test_an_encoder_decoder_gets_a_sequence_for_each_turn():
    assert trained(chat(*TWO), encoder_decoder=True) == [
        text.replace("<end>»", "<eos>»") for text in (FIRST, LAST)
    ]


LONG = [SYSTEM, user("old"), assistant("older"), user("one two three"), *TWO[1:]]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (29, "<user>one two three<end>\n<assistant>«b<end>»\n<user>c<end>\n<assistant>«d<end>»"),
        (28, "<user>c<end>\n<assistant>«d<end>»"),
    ],
)
def test_the_oldest_turns_go_first_and_the_system_prompt_stays(limit, expected):
    assert trained(chat(*LONG), max_prompt_tokens=limit) == ["<system>S<end>\n" + expected]


def test_a_lone_turn_loses_its_first_words_and_generation_reads_the_same():
    codec = chatting.codec(max_prompt_tokens=19)
    [example] = examples = upweight.read(chat(*LONG[:5], rating=1))
    expected = "<system>S<end>\n<user>two three<end>\n<assistant>«b<end>»"
    assert chatting.trained(codec, examples) == [expected]
    assert codec.prompt_ids(example) == codec.group(example).prompt
    assert tokenize(codec, examples).cut_prompts == 1


def test_a_limit_too_low_for_the_system_prompt_counts_only_the_rest(caplog):
    codec = chatting.codec(max_prompt_tokens=5)
    examples = upweight.read(chat(*LONG[:5], rating=1))
    assert chatting.trained(codec, examples) == [
        "<system>S<end>\n<user>three<end>\n<assistant>«b<end>»"
    ]
    assert "They are never cut" in caplog.text
    codec.prompt_room = 8
    with pytest.raises(UserError, match="more than the 8 positions"):
        codec.group(examples[0])


def test_a_refusal_quotes_the_conversation():
    with pytest.raises(UserError, match="The conversation begins 'Where is Oslo"):
        trained(chat(*TWO) + chat(user("Where is Oslo?"), assistant(tool_calls=[call()])))


def test_an_answer_that_a_template_skips_still_ends():
    template = PLAIN.replace("messages", "messages if m.content")
    assert trained(chat(user("a"), assistant("")), template) == [FIRST.replace("«b", "«")]


def test_old_calls_go_before_the_task_that_they_serve():
    steps = [assistant(tool_calls=[call()]), {"role": "tool", "content": '{"km": 3}'}]
    rows = chat(user("a"), *steps * 3, assistant("b"), tools=TOOLS)
    assert trained(rows, WITH_TOOLS, max_prompt_tokens=60) == [USES_MAP]


def test_a_turn_that_is_cut_has_no_end_and_stays_whole_as_context():
    codec = chatting.codec(max_completion_tokens=2)
    examples = upweight.read(chat(user("a"), assistant("bbb"), user("c"), assistant("ddd")))
    expected = "<user>a<end>\n<assistant>«bb»b<end>\n<user>c<end>\n<assistant>«dd»"
    assert chatting.trained(codec, examples) == [expected]
    assert tokenize(codec, examples).cut_completions == 1


def test_a_sentences_tokens_are_found_behind_reasoning_that_repeats_it():
    codec = chatting.codec(THINKING)
    [example] = upweight.read(chat(user("a"), assistant("Hi. Bye.", reasoning="Hi. Bye.")))
    [ids] = codec.group(example).completions
    lengths = sentence_lengths(codec, example, "Hi. Bye.", ids, [3, 8])
    assert lengths == [len("Hi. Bye.</think>Hi."), len(" Bye.") + 1]
