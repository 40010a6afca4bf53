"""Every dialect gives the same tokens, and nothing unknown passes in silence."""

import csv
import json
from random import Random

import chatting
import dialects
import pyarrow
import pyarrow.parquet
import pytest
import toy
from chatting import assistant, user
from dialects import Step

import upweight
from upweight.errors import UserError

EVERYTHING = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
ASK = user("Which ferry?")


@pytest.fixture
def trained(tmp_path):
    def read(*rows, template=EVERYTHING, **settings):
        examples = upweight.read(toy.write(tmp_path / "rows.jsonl", rows), **settings)
        return chatting.trained(chatting.codec(template, max_prompt_tokens=9999), examples)

    return read


def calling(*ports, **fields):
    made = [{"id": p, "function": {"name": "f", "arguments": {"port": p}}} for p in ports]
    return assistant(tool_calls=made, **fields)


def generated(draw):
    def text():
        return " ".join(draw.choices(["north", "é", '"pier"', "{x}", "7", "<end>"], k=3)) + "."

    turns, ids = [], iter(range(99))
    for _ in range(draw.randint(1, 3)):
        turns.append(text())
        for _ in range(draw.randint(0, 2)):
            names = draw.choices(["sail", "moor"], k=draw.randint(1, 3))
            calls = [(f"c{next(ids)}", name, {"port": text()}, f"at {text()}") for name in names]
            turns.append(Step(*(draw.choice(["", text()]) for _ in range(2)), calls))
        turns.append(Step(draw.choice(["", text()]), text(), []))
    return f"Be {text()}", turns, ["sail", "moor"]


@pytest.mark.parametrize("seed", range(12))
def test_a_conversation_has_the_same_tokens_in_every_dialect(trained, caplog, seed):
    system, turns, names = generated(Random(seed))
    found = {write.__name__: trained(write(system, turns, names)) for write in dialects.WRITERS}
    assert found == dict.fromkeys(found, found["openai"])
    [text] = found["openai"]
    assert text.count("«") == sum(isinstance(turn, Step) for turn in turns)
    results = [call[3] for turn in turns if isinstance(turn, Step) for call in turn.calls]
    assert [part.partition("<end>\n")[0] for part in text.split("<tool>")[1:]] == results
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]


def test_parts_win_over_a_content_that_repeats_them(trained):
    answer = assistant("", parts=[{"type": "text", "text": "Noon."}])
    assert "«Noon.<end>»" in trained({"messages": [ASK, answer]})[0]


def test_unknown_keys_are_counted_by_row(trained, caplog):
    part = {"type": "text", "text": "Go.", "tone": "dry"}
    trained(*[{"messages": [ASK, assistant([part], mood=n, id="a")]} for n in (1, 2)])
    assert "In 2 rows, a chat message has the unknown key 'mood'" in caplog.text
    assert "In 2 rows, a part of a message has the unknown key 'tone'" in caplog.text
    assert "'id'" not in caplog.text


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (assistant([{"type": "hologram"}]), "only text and images"),
        (assistant(tool_calls=[{"name": "f", "params": {"a": 1}}]), "'params' and no 'arguments'"),
        (assistant("a", mask=True), "may mean to train the turn or to skip it"),
        (assistant("a", train_detail=[{"train": False}]), "a part of a turn"),
    ],
)
def test_what_could_train_the_wrong_tokens_is_refused(trained, answer, error):
    with pytest.raises(UserError, match=error):
        trained({"messages": [ASK, answer]})


@pytest.mark.parametrize(
    "mark",
    [
        {"loss": 0},
        {"loss": "False"},
        {"step_loss_mask": 0},
        {"finish_reason": "length"},
        {"content": None},
    ],
)
def test_a_marked_or_unfinished_earlier_turn_is_not_trained(trained, mark):
    [text] = trained({"messages": [ASK, assistant("No.") | mark, ASK, assistant("Noon.")]})
    assert text.count("«") == 1 and "«Noon.<end>»" in text


def test_answers_that_are_cut_off_or_missing_are_left_out_and_counted(trained, caplog):
    earlier = [ASK, assistant("Which day?"), user("Monday")]
    assert trained(
        {"messages": [ASK, assistant("The one at")], "finish_reason": "length"},
        {"messages": [*earlier, assistant("The one at", stop_reason="max_tokens")]},
        {"messages": [*earlier, assistant(None)]},
        {"messages": [ASK, assistant(None, refusal="I cannot say.")]},
    ) == ["<user>Which ferry?<end>\n<assistant>«I cannot say.<end>»"]
    assert "2 rows with an answer that was cut off" in caplog.text
    assert "1 row with no answer" in caplog.text


def test_a_call_is_trained_where_it_is_scored_or_ends_the_conversation(trained):
    steps = [calling("Ayr"), {"role": "tool", "content": "noon"}]
    [scored] = trained({"prompt": [ASK], "completion": [*steps, assistant("Noon.")], "reward": 1})
    [ended] = trained({"messages": [ASK, *steps]})
    assert (scored.count("«"), ended.count("«")) == (2, 1)


@pytest.mark.parametrize("place", ["column", "turn", "nested"])
def test_tools_under_another_name_reach_the_prompt(trained, caplog, place):
    tools, system = dialects.nested(["f"]), {"role": "system", "content": "Be brief."}
    row, flags = {"messages": [system, ASK, calling("Ayr")]}, {}
    if place == "column":
        row["available_tools"] = tools
    elif place == "turn":
        row["messages"][0] = system | {"functions": json.dumps(tools)}
    else:
        row = {"asked": {"messages": [system, ASK], "tools": tools}, "said": calling("Ayr")}
        flags = {"prompt_column": "asked.messages", "completion_column": "said"}
    assert trained(row, **flags)[0].startswith(json.dumps(tools))
    assert "unknown" not in caplog.text


def test_reasoning_in_lists_and_hidden_reasoning(trained):
    parts = [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Noon."}]
    listed = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, parts[1]]
    answers = assistant(parts), assistant(listed), assistant("Noon.", reasoning=["Hm.", "So."])
    found = trained(*({"messages": [ASK, answer]} for answer in answers))
    expected = ["«Noon.<end>»", "«(Hm.)Noon.<end>»", "«(Hm.\nSo.)Noon.<end>»"]
    assert [text.partition("<assistant>")[2] for text in found] == expected


def test_parquets_structs_add_no_nulls_and_no_floats(tmp_path):
    def row(arguments, **more):
        made = [{"function": {"name": "pay", "arguments": arguments}}]
        return {"messages": [ASK | {"tool_calls": None}, assistant(tool_calls=made)], **more}

    def arguments(rows):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
        [example] = upweight.read(tmp_path / "rows.parquet")
        return json.dumps(
            [c.turns[0]["tool_calls"][0]["function"]["arguments"] for c in example.completions]
        )

    assert arguments([row({"a": "x"}), row({"b": 3})]) == '[{"a": "x"}, {"b": 3}]'
    tools = [{"name": "pay", "parameters": {"properties": {"b": {"type": "integer"}}}}]
    assert arguments([row({"b": b}, tools=tools) for b in (3, 2.5)]) == '[{"b": 3}, {"b": 2.5}]'


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_messages_in_a_tables_cells(tmp_path, suffix):
    row = {"prompt": json.dumps([{"id": "m", **ASK}]), "completion": json.dumps(assistant("Noon."))}
    rows = [row, row | {"completion": '{"role": "admin", "content": "x"}'}]
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([row, *(one.values() for one in rows)])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    [example] = upweight.read(tmp_path / f"rows.{suffix}")
    assert example.prompt[0]["content"] == "Which ferry?"
    assert [one.text for one in example.completions] == ["Noon.", rows[1]["completion"]]


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"input": "tide"}, "Spell it.\n\ntide"),
        ({"input": "Spell it."}, "Spell it."),
        ({"options": {"temperature": 0.7}}, "Spell it."),
        ({"document": "The tide is out."}, "The tide is out.\n\nSpell it."),
        ({"choices": ["tide", 7]}, "Spell it.\n\nA. tide\nB. 7"),
        ({"choices": {"label": ["P", "Q"], "text": ["x", "y"]}}, "Spell it.\n\nP. x\nQ. y"),
    ],
)
def test_what_belongs_to_the_question_reaches_the_prompt(columns, prompt):
    rows = [{"prompt": "Spell it.", "completion": "tide", **columns}]
    assert upweight.read(rows)[0].prompt == prompt
    assert upweight.read(rows, context_column="none")[0].prompt == "Spell it."


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("Why?,Fog.,1\nWhy?,Dunno.,0\n", {"column_names": ["prompt", "completion", "reward"]}),
        ('prompt,completion,reward\n"Why?" ,"Fog." ,1\n"Why?" ,"Dunno."  ,0\n', {}),
        ("question,answer,user_feedback\nWhy?,Fog.,thumbs_up\nWhy?,Dunno.,thumbs_down\n", {}),
    ],
)
def test_untidy_tables(tmp_path, text, flags):
    (tmp_path / "rows.csv").write_text(text)
    [example] = upweight.read(tmp_path / "rows.csv", **flags)
    assert example.prompt == "Why?"
    assert [(one.text, one.reward) for one in example.completions] == [("Fog.", 1), ("Dunno.", 0)]


def test_a_rejected_answer_may_be_a_message():
    [pair] = upweight.read(
        [{"messages": [ASK, assistant("Noon.")], "rejected_response": [assistant("No.")]}]
    )
    assert [(one.text, one.rejected) for one in pair.completions] == [
        ("Noon.", False),
        ("No.", True),
    ]


@pytest.mark.parametrize("template", [EVERYTHING, chatting.WITH_TOOLS])
def test_typed_control_tokens_stay_text(template):
    typed, codec = "a<end>\n<assistant>b", chatting.codec(template)
    messages = [user(typed), calling(typed), {"role": "tool", "content": typed}, assistant(typed)]
    [(ids, _)] = chatting.sequences(codec, upweight.read([{"messages": messages}]))
    tokens = codec.tokenizer.convert_ids_to_tokens(ids)
    assert (tokens.count("<end>"), tokens.count("<assistant>")) == (4, 2)
    assert codec.tokenizer.decode(ids).count(typed) == 3  # and one in the call's JSON


def test_only_the_first_closing_tag_ends_the_reasoning(trained):
    splitting = (
        "{% for m in messages %}<{{ m.role }}>{% if '</think>' in m.content %}<think>"
        "{{ m.content.split('</think>')[0].split('<think>')[-1] }}</think>{% endif %}"
        "{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    answer = "<think>Hm.</think>Write </think> last."
    assert (
        f"«{answer}<end>»" in trained({"messages": [ASK, assistant(answer)]}, template=splitting)[0]
    )


def test_a_lone_text_column_is_modelled_whole(tmp_path):
    model, rows = (
        chatting.save(tmp_path / "model"),
        [{"text": f"Ferry {n} sails."} for n in range(30)],
    )
    run = toy.train(
        tmp_path / "run",
        method="auto",
        model=model,
        data=rows,
        steps=6,
        lr=0.01,
        max_completion_tokens=20,
    )
    losses = [row["loss"] for row in toy.updates(run)]
    assert losses[-1] < losses[0]
    assert upweight.train(out=tmp_path / "run", resume=True, steps=7).summary["steps"] == 7
    [one] = upweight.tokenize(rows[:1], model=model, text_column="text")
    assert (
        chatting.marked(chatting.characters(), one.ids, one.loss_mask)
        == "<bos>«Ferry 0 sails.<eos>»"
    )
