"""Files as other tools and public data sets write them. All rows here are invented."""

import json

import datasets
import pytest
import toy

import upweight
from upweight import UserError
from upweight.data.lookup import has_column, lookup
from upweight.data.reading.answer_rows import answer_row, stale_by_name
from upweight.data.reading.dataset import read_dataset, stream
from upweight.settings.data import ReadSettings
from upweight.settings.prompts import PromptSettings


def turn(role):
    return lambda content: {"role": role, "content": content}


system, user, bot = map(turn, ("system", "user", "assistant"))


@pytest.fixture
def write(tmp_path):
    return lambda *rows: toy.write(tmp_path / "rows.jsonl", rows)


@pytest.fixture
def read(write):
    return lambda *rows, **flags: summary(upweight.read(write(*rows), **flags))


@pytest.fixture
def read_text(tmp_path):
    def read_text(name, text, **flags):
        (tmp_path / name).write_text(text)
        return summary(upweight.read(tmp_path / name, **flags))

    return read_text


def summary(examples):
    return [(e.prompt, [(c.text, c.reward) for c in e.completions]) for e in examples]


A, PAIR, Q = [("a", None)], [("a", 1), ("b", 0)], [user("q")]
QA, DIALOGUE = {"question": "q", "answer": "a"}, [user("x"), bot("y"), user("q")]
SIDES = {"prompt": "q", "response_a": "b", "response_b": "a"}
TREE = {
    "1": user("q") | {"parentId": None},
    "2": bot("not rated") | {"parentId": "1"},
    "3": bot("a") | {"parentId": "1"},
}


def annotated(data, *controls):
    return {"data": data, "annotations": [{"result": list(controls)}]}


LAYOUTS = {
    "system": (QA | {"System Prompt": "Be terse."}, [system("Be terse."), *Q], A),
    "system beside chat": ({"system": "s s", "messages": [*Q, bot("a")]}, [system("s s"), *Q], A),
    "system in parts": (QA | {"system": [{"text": "Be terse."}]}, [system("Be terse."), *Q], A),
    "system of one word": (QA | {"system": "Rhyme."}, [system("Rhyme."), *Q], A),
    "history of pairs": (QA | {"history": [["x", "y"]]}, DIALOGUE, A),
    "history of messages": (QA | {"history": DIALOGUE[:2]}, DIALOGUE, A),
    "history with the question": (QA | {"history": DIALOGUE}, DIALOGUE, A),
    "history as JSON": (QA | {"chat_history": '["x", "y"]'}, DIALOGUE, A),
    "history of objects": (QA | {"history": [{"user": "x", "bot": "y"}]}, DIALOGUE, A),
    "messages as history": (QA | {"conversation": DIALOGUE[:2]}, DIALOGUE, A),
    "context": (QA | {"context": "It rains."}, "It rains.\n\nq", A),
    "passages": (QA | {"passages": ["One.", "Two."]}, "One.\n\nTwo.\n\nq", A),
    "context in the prompt": (
        {"prompt": "Rain. q", "context": "Rain.", "output": "a"},
        "Rain. q",
        A,
    ),
    "answer in messages": (QA | {"source": "a b", "messages": [*Q, bot("a")]}, Q, A),
    "user's name": ({"user": "Ann Lee", "text": "q", "reply": "a"}, "q", A),
    "rendered text": ({"user": "q r", "assistant": "a", "text": "q r a"}, "q r", A),
    "right answer": (QA | {"correct_answer": 4}, "q", A),
    "source's name": ({"source": "web", "text": "q r", "summary": "a"}, "q r", A),
    "typed parts": ({"messages": [user([{"type": "text", "value": "q"}]), bot("a")]}, Q, A),
    "ranks": (
        {"prompt": "q", "responses": ["c", "a", "b"], "ranking": [5, 1, 3]},
        "q",
        [("a", 1), ("b", 0.5), ("c", 0)],
    ),
    "labels": ({"prompt": "q", "completions": ["b", "a"], "labels": [False, True]}, "q", PAIR),
    "kto tag": ({"messages": [*Q, bot("a")], "kto_tag": False}, Q, [("a", 0)]),
    "ultrafeedback": (
        {
            "source": "web",
            "instruction": "q",
            "completions": [{"response": t, "overall_score": n} for n, t in enumerate("ba")],
        },
        "q",
        PAIR,
    ),
    "ultrafeedback binarized": (
        {"prompt": "q", "chosen": [*Q, bot("a")], "rejected": [*Q, bot("b")]}
        | {"messages": [*Q, bot("a")], "score_chosen": 7, "score_rejected": 2},
        Q,
        [("a", 7), ("b", 2)],
    ),
    "nectar": (
        {
            "prompt": "\n\nHuman: q\n\nAssistant: ",
            "answers": [{"answer": "b", "rank": 2}, {"answer": "a", "rank": 1}],
        },
        Q,
        PAIR,
    ),
    "orca": (
        {"system": "Be terse.", "question": "q", "chosen": "a", "rejected": "b"},
        [system("Be terse."), *Q],
        PAIR,
    ),
    "shp": ({"history": "q", "human_ref_A": "b", "human_ref_B": "a", "labels": 0}, "q", PAIR),
    "pku": (
        {"prompt": "q", "response_0": "b", "response_1": "a", "better_response_id": 1},
        "q",
        PAIR,
    ),
    "helpsteer 2": (
        {"prompt": "x\n<extra_id_1>Assistant\ny\n<extra_id_1>User\nq", "preference_strength": 2}
        | {"response_1": "b", "response_2": "a"},
        DIALOGUE,
        PAIR,
    ),
    "helpsteer 3": (
        {"context": DIALOGUE, "response1": "a", "response2": "b", "overall_preference": -1},
        DIALOGUE,
        PAIR,
    ),
    "arena": (
        {"conversation_a": [*Q, bot("a")], "conversation_b": [*Q, bot("b")], "winner": "model_a"},
        Q,
        PAIR,
    ),
    "arena in lists": (
        {"prompt": '["q"]', "response_a": '["b"]', "response_b": '["a"]'}
        | {"winner_model_a": 0, "winner_model_b": 1},
        Q,
        PAIR,
    ),
    "winner by name": (SIDES | {"model_a": "m", "model_b": "n", "winner": "n"}, "q", PAIR),
    "scored sides": (SIDES | {"score_a": 0, "score_b": 1}, "q", PAIR),
    "summaries": (
        {
            "info": {"title": "t", "post": "p"},
            "summaries": [{"text": "b"}, {"text": "a"}],
            "choice": 1,
        },
        "t\n\np\n\nTL;DR:",
        PAIR,
    ),
    "rated summary": (
        {"info": {"article": "p"}, "summary": {"text": "a", "axes": {"overall": 6}}},
        "p\n\nTL;DR:",
        [("a", 6)],
    ),
    "stack exchange": ({"question": "q", "response_j": "a", "response_k": "b"}, "q", PAIR),
    "openai": (
        {
            "input": {"messages": Q},
            "preferred_output": [bot("a")],
            "non_preferred_output": [bot("b")],
        },
        Q,
        PAIR,
    ),
    "rejected beside an answer": (QA | {"rejected_response": "b"}, "q", PAIR),
    "rejected no": (QA | {"rejected_response": "No"}, "q", [("a", 1), ("No", 0)]),
    "verl with an answer": (QA | {"reward_model": {"ground_truth": "4"}}, "q", A),
    "rejected beside a chat": ({"messages": [*Q, bot("a")], "rejected_response": "b"}, Q, PAIR),
    "rejected chat": ({"messages": [*Q, bot("a")], "rejected_messages": [*Q, bot("b")]}, Q, PAIR),
    "chat under any name": ({"id": 1, "dialog": [*Q, bot("a")]}, Q, A),
    "cohere": ({"messages": [turn("User")("q"), turn("Chatbot")("a")]}, Q, A),
    "gemini": (
        {
            "systemInstruction": {"parts": [{"text": "s"}]},
            "contents": [{"parts": [{"text": "q"}]}, {"role": "model", "parts": [{"text": "a"}]}],
        },
        [system("s"), *Q],
        A,
    ),
    "exchanges": (
        {"conversation": [{"input": "x", "output": "y"}, {"input": "q", "output": "a"}]},
        DIALOGUE,
        A,
    ),
    "distilabel": ({"instruction": "q", "generations": ["b", "a"], "ratings": [0, 1]}, "q", PAIR),
    "webgpt": (
        {"question": {"full_text": "q"}, "answer_0": "b", "answer_1": "a"}
        | {"score_0": 0, "score_1": 1},
        "q",
        PAIR,
    ),
    "label studio pair": (
        annotated(
            {"prompt": "q", "answer1": "a", "answer2": "b"},
            {"type": "pairwise", "value": {"selected": "left"}},
        ),
        "q",
        PAIR,
    ),
    "label studio rating": (
        annotated(QA, {"type": "rating", "value": {"rating": 4}}),
        "q",
        [("a", 4)],
    ),
    "open webui": (
        {"data": {"rating": 1}, "meta": {"message_id": "3"}}
        | {"snapshot": {"chat": {"chat": {"history": {"messages": TREE}}}}},
        Q,
        [("a", 1)],
    ),
}
each_layout = pytest.mark.parametrize(("row", "prompt", "answers"), LAYOUTS.values(), ids=LAYOUTS)


@each_layout
def test_layouts_are_read_without_flags(read, row, prompt, answers):
    assert read(row) == [(prompt, answers)]


@each_layout
def test_what_score_and_generate_write_reads_back(write, read, row, prompt, answers):
    [record] = stream(write(row), ReadSettings())
    rescored = [(text, 9 - place) for place, (text, _) in enumerate(answers)]
    scored = record.with_rewards([reward for _, reward in rescored], [{"r": 1}] * len(answers))
    assert read(scored) == [(prompt, rescored)]
    generated = answer_row(record.example.answers[0], stale=stale_by_name(record.example.columns))
    assert [one.prompt for one in upweight.read(write(generated), reward_column="none")] == [prompt]


def test_a_system_prompt_in_some_rows_makes_all_of_them_chats(read):
    found = read(QA | {"system": ""}, QA | {"system": "Be terse."})
    assert [prompt for prompt, _ in found] == [Q, [system("Be terse."), *Q]]
    assert read(*[QA] * 1000, QA | {"system": "Be terse."})[1][0][0] == system("Be terse.")


class Both(ReadSettings, PromptSettings):
    pass


def test_flags_and_templates_decide_on_context(write, read, caplog):
    row = QA | {"context": "It rains.", "persona": "Be terse."}
    assert read(row, context_column="none", system_column="persona") == [
        ([system("Be terse."), *Q], A)
    ]
    placed = read_dataset(write(row), Both(prompt_template="{prompt} {context}"))
    assert summary(placed.examples) == [("q", A)]
    assert not caplog.text
    with pytest.raises(UserError, match="another system prompt"):
        read({"system": "Be terse.", "messages": [system("Be long."), *Q, bot("a")]})


def test_a_named_answer_replaces_the_conversations_own(read, caplog):
    row = {"messages": [*Q, bot("old")], "new": "a"}
    assert read(row, completion_column="new") == [(Q, A)]
    assert "in place of those that end 'messages'" in caplog.text


@pytest.mark.parametrize(
    "extra",
    [
        {"system": "model-7"},
        {"options": {"colour": "red"}},
        {"context": {"title": ["It rains."]}},
        {"rating": 1, "toxicity": 0.5},
        {"reasoning_content": "Hm."},
        {"tool_calls": [{"name": "map"}]},
        {"rejected": True},
        {"chosen": "a", "rejected": "b", "rm_score": 2},
        {"response_1": "c", "response_2": "d"},
    ],
)
def test_a_column_that_is_not_used_is_named(read, caplog, extra):
    read(QA | extra)
    assert repr([*extra][-1]) in caplog.text


def test_scores_without_a_usual_name_are_asked_about(write, read, caplog):
    row = QA | {"id": 3, "Quality": 2, "judgeScore": "0.5"}
    with pytest.raises(UserError, match=r"\['Quality', 'judgeScore'\] is the reward"):
        read(row)
    with pytest.raises(UserError, match="is the reward"):
        upweight.train(model="none", data=write(row), out=write(row) + ".run")
    assert read(row, reward_column="quality") == [("q", [("a", 2)])]
    assert read(row, reward_column="none") == [("q", A)]
    assert not caplog.text


def test_nested_scores_are_asked_about(read):
    row = QA | {"metadata": {"id": 7, "rating": 2}}
    with pytest.raises(UserError, match=r"\['metadata.rating'\] is the reward"):
        read(row)
    assert read(row, reward_column="metadata.rating") == [("q", [("a", 2)])]


def test_trees_of_messages(read):
    columns = ("message_id", "parent_id", "role", "text", "rank", "deleted")
    messages = [
        ("1", None, "prompter", "x", None, False),
        ("2", "1", "assistant", "y", 1, False),
        ("3", "2", "prompter", "q", None, False),
        ("4", "3", "assistant", "a", None, False),
        ("5", "1", "assistant", "z", 0, False),
        ("6", "1", "assistant", "spam", None, True),
    ]
    rows = [dict(zip(columns, message, strict=True)) for message in messages]
    assert read(*rows) == [([user("x")], [("y", -1), ("z", 0)]), (DIALOGUE, A)]
    with pytest.raises(UserError, match="line 1: it answers the message '1'"):
        read(*rows[1:])
    with pytest.raises(UserError, match="line 2: the role 'helper'"):
        read(rows[0], rows[1] | {"role": "helper"})
    with pytest.raises(UserError, match="line 2, column 'rank': the score is nan"):
        read(rows[0], rows[1] | {"rank": float("nan")}, rows[4])


def test_ranks_of_separate_rows(write, read):
    rows = [QA | {"rank": 2}, QA | {"answer": "b", "rank": 1}]
    assert read(*rows) == [("q", [("a", -2), ("b", -1)])]
    assert read_dataset(write(*rows), ReadSettings()).reward_kind == "scores"
    assert read(QA | {"my_rank": 3}, reward_column="my_rank") == [("q", [("a", -3)])]


@pytest.mark.parametrize("before", [1, 1000])
@pytest.mark.parametrize("other", ["rating", "SCORE", "label"])
def test_a_score_under_two_names_is_refused(read, before, other):
    with pytest.raises(UserError, match=r"line \d+, column '\w+': other rows have their score in"):
        read(*[QA | {"score": 1}] * before, QA | {other: 1})


def test_ties_are_counted_and_odd_verdicts_refused(write, read):
    rows = [SIDES | {"winner": winner} for winner in ("B", "tie (bothbad)", None)]
    assert read_dataset(write(*rows), ReadSettings()).dropped == {"a tie": 1, "no verdict": 1}
    with pytest.raises(UserError, match="line 1: 'winner' is 1, which names neither"):
        read(SIDES | {"winner": 1})
    assert read(SIDES | {"winner": "a", "safer": "b"}, reward_column="safer") == [("q", PAIR)]


def test_video_and_audio_are_refused(read):
    for column, value in [("videos", ["a.mp4"]), ("audio", "a.wav")]:
        with pytest.raises(UserError, match=f"line 2, column '{column}': video and audio"):
            read(QA | {column: None}, QA | {column: value})
    assert read(QA | {"videos": ["a.mp4"]}, image_column="none") == [("q", A)]


def test_arrays_of_messages(read_text):
    chats = [[*Q, bot("a")], [user("r"), bot("a")]]
    expected = [(Q, A), ([user("r")], A)]
    assert read_text("a.jsonl", "\n".join(map(json.dumps, chats))) == expected
    assert read_text("a.txt", json.dumps(chats)) == expected
    flat = [message | {"chat_id": n} for n, chat in enumerate(chats) for message in chat]
    with pytest.raises(UserError, match="several conversations"):
        read_text("a.json", json.dumps(flat))


def test_quotes_that_pair_up_across_rows(read_text):
    text = 'prompt,completion,reward\np,"Go,1\nq,a 2",0\n'
    assert read_text("a.tsv", text.replace(",", "\t")) == [
        ("p", [('"Go', 1)]),
        ("q", [('a 2"', 0)]),
    ]
    with pytest.raises(UserError, match=r"line 2: .*join it to line 3"):
        read_text("a.csv", text)
    prose = 'prompt,completion,reward\nq,"So, yes\nand, no",1\n'
    assert read_text("a.csv", prose) == [("q", [("So, yes\nand, no", 1)])]


def test_rows_of_totals_anywhere(read_text):
    text = "prompt,completion,reward\nq,a,1\nSubtotal,,1\nSum,a,2\nMean score:,,1.5\nCount,,2\n"
    assert read_text("a.csv", text) == [("q", [("a", 1)]), ("Sum", [("a", 2)])]
    numbered = "id,prompt,completion,reward\n1,q,a,1\n,Total,,1\n,Average,,1\n"
    assert read_text("a.csv", numbered) == [("q", [("a", 1)])]


def test_the_json_feature_is_decoded(tmp_path):
    features = datasets.Features(prompt=datasets.Json(), completion=datasets.List(datasets.Json()))
    data = datasets.Dataset.from_list([{"prompt": Q, "completion": [bot("a")]}], features)
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    for source in (data, tmp_path / "a.parquet", tmp_path / "saved"):
        assert summary(upweight.read(source)) == [(Q, A)]


def test_dotted_names(read, write, tmp_path):
    values = {"a": {"b.c": 1, "d": [{"e": 2}, {"e": None}]}, "a.f": 3, "g": '{"h": 4}'}
    names = ["a.b.c", "a.d.e", "a.d.-2.e", "a.f", "g.h"]
    assert [lookup(values, name) for name in names] == [1, [2, None], 2, 3, 4]
    assert not any(has_column(values, name) for name in ("a.b", "a.d.2", "a.d.x", "g.h.i"))

    row = {"in": {"q": "q"}, "out": [{"text": "a"}], "meta": {"stars": 3, "truth": "a"}}
    flags = {"prompt_column": "in.q", "completion_column": "out.0.text"}
    assert read(row, reward_column="meta.stars", **flags) == [("q", [("a", 3)])]
    reward = "exact_match,column=meta.truth"
    out = upweight.score(write(row), reward=reward, out=tmp_path / "out.jsonl", **flags)
    assert json.loads(out.read_text())["reward"] == 1
