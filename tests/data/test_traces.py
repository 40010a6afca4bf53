"""Traces and apps' exports, with their scores."""

import json

import pytest
import toy
from chatting import assistant, user

import upweight
from upweight.data.reading.dataset import read_dataset
from upweight.errors import UserError
from upweight.settings.data import ReadSettings

ASK, AGAIN = user("Which ferry?"), user("And back?")


def rated(data, **flags):
    """Each answer, with the number of turns before it and its reward."""
    examples = upweight.read(data, **flags)
    return [(len(one.prompt), c.text, c.reward) for one in examples for c in one.completions]


def generation(id, trace, prompt, answer, **more):
    texts = {"input": json.dumps(prompt), "output": json.dumps(assistant(answer))}
    return {"id": id, "traceId": trace, "type": "GENERATION", **texts, **more}


def score(trace, value, observation=None, name="thumb"):
    return {"traceId": trace, "observationId": observation, "name": name, "value": value}


def logged(id, prompt, answer, finish="stop", **more):
    choice = {"index": 0, "message": assistant(answer), "finish_reason": finish}
    return {
        "request": {"model": "m", "messages": prompt},
        "response": {"id": id, "choices": [choice]},
        **more,
    }


@pytest.fixture
def langfuse(tmp_path):
    def write(observations, scores):
        return [
            toy.write(tmp_path / f"{n}.jsonl", rows)
            for n, rows in (("observations", observations), ("scores", scores))
        ]

    return write


def test_scores_from_a_second_file_join_their_generations(langfuse, tmp_path, caplog):
    span = {"id": "s", "traceId": "t1", "type": "SPAN", "input": "ferries", "output": "2 found"}
    calls = [
        generation(f"o{n}", f"t{n}", [ASK], text) for n, text in enumerate(["Noon.", "No.", "Hm."])
    ]
    scores = [score("t0", 0), score("t0", 1, "o0"), score("t1", 0), score("t1", 1), score("t9", 1)]
    files = langfuse([*calls, span, generation("e", "t5", [ASK], "", level="ERROR")], scores)
    expected = [(1, "Noon.", 1), (1, "No.", 0.5), (1, "Hm.", None)]
    with caplog.at_level("INFO"):
        assert rated(files) == rated(files[::-1]) == rated(tmp_path) == expected
    assert "3 calls of a model, of which 'thumb' rates 2" in caplog.text
    reasons = ["no call of a model", "a failed call", "a score for no call in the data"]
    assert read_dataset(files, ReadSettings()).dropped == dict.fromkeys(reasons, 1)
    with pytest.raises(UserError, match="0 calls of a model"):
        rated(files[1])


def test_a_category_is_read_by_its_name_and_a_failed_calls_score_goes_to_no_other(langfuse):
    calls = [generation("a", "t", [ASK], "", level="ERROR"), generation("b", "t", [ASK], "Noon.")]
    liked = score("t", 0) | {"dataType": "CATEGORICAL", "stringValue": "thumbs_up"}
    assert rated(langfuse(calls, [liked, score("t", 0, "a")])) == [(1, "Noon.", 1)]


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_score_that_is_no_number_is_refused_and_hides_no_others(langfuse, value):
    calls = [generation(f"o{n}", f"t{n}", [ASK], f"At {n}.") for n in (0, 1)]
    with pytest.raises(UserError, match=r"(?i)nan|inf"):
        rated(langfuse(calls, [score("t0", 1), score("t1", value)]))


def test_an_applications_own_object_is_no_answer():
    own = generation("a", "t", [ASK], "") | {"output": {"response": "Hi", "intent": "greet"}}
    assert rated([own, generation("b", "u", [ASK], "Noon.")]) == [(1, "Noon.", None)]


def test_a_cut_answer_is_not_trained_as_the_history_of_the_next_call():
    rows = [logged("a", [ASK], "At", "length"), logged("b", [ASK, assistant("At"), AGAIN], "Six.")]
    assert upweight.read(rows)[0].prompt[1] == assistant("At", weight=0)


def test_an_ordinary_file_with_ids_and_ratings_is_no_table_of_scores():
    assert rated([{"id": 1, "dialog": [ASK, assistant("Noon.")], "rating": 4}]) == [(1, "Noon.", 4)]


def test_of_several_scores_one_is_named(langfuse):
    files = langfuse(
        [generation("o", "t", [ASK], "Noon.")], [score("t", 1, name="a"), score("t", 4, name="b")]
    )
    with pytest.raises(UserError, match=r"which of the scores \['a', 'b'\]"):
        rated(files)
    assert rated(files, reward_column="b") == [(1, "Noon.", 4)]
    assert rated(files, reward_column="none") == [(1, "Noon.", None)]


@pytest.mark.parametrize("order", [1, -1])
def test_the_calls_of_a_conversation_become_one_and_keep_their_scores(order):
    history = [ASK, assistant("Noon."), AGAIN]
    rows = [
        logged("a", [ASK], "Noon."),
        logged("b", history, "Six."),
        logged("c", history, "Never."),
    ]
    [example] = sorted(upweight.read(rows[::order]), key=lambda one: "weight" in one.prompt[1])[:1]
    assert len(example.prompt) == 3 and "weight" not in example.prompt[1]
    assert [length for length, *_ in rated(rows[::order])] == [3, 3]
    scored = [row | {"rating": stars} for row, stars in zip(rows, (5, 4, 1), strict=True)]
    assert sorted(rated(scored[::order])) == [(1, "Noon.", 5), (3, "Never.", 1), (3, "Six.", 4)]


def test_a_call_that_was_cut_off_takes_no_earlier_one_with_it():
    rows = [
        logged("a", [ASK], "Noon."),
        logged("b", [ASK, assistant("Noon."), AGAIN], "Si", "length"),
    ]
    assert rated(rows) == [(1, "Noon.", None)]


def test_a_table_of_scores_names_responses_by_their_ids(tmp_path):
    log = toy.write(
        tmp_path / "log.jsonl", [logged("a", [ASK], "Noon."), logged("b", [ASK], "No.")]
    )
    (tmp_path / "votes.csv").write_text("response_id,thumbs,comment\nb,down,rude\na,up,\n")
    assert rated([log, tmp_path / "votes.csv"]) == [(1, "Noon.", 1), (1, "No.", 0)]


def test_a_response_that_continues_another_gets_its_turns():
    def row(id, text, previous=None):
        output = [{"type": "message", "role": "assistant", "content": text}]
        return {"id": id, "input": "Go on.", "output": output, "previous_response_id": previous}

    assert rated([row("b", "Two.", "a"), row("a", "One."), row("c", "Lost.", "z")]) == [
        (3, "Two.", None)
    ]


def test_langsmith_gives_a_chains_feedback_to_its_model_calls():
    def run(trace, answer, stats):
        said = {"text": answer, "message": {"type": "ai", "content": answer}}
        inputs = {"messages": [[{"type": "human", "content": "Which ferry?"}]]}
        call = {
            "id": f"{trace}1",
            "run_type": "llm",
            "inputs": inputs,
            "outputs": {"generations": [[said]]},
        }
        chain = {"id": trace, "run_type": "chain", "inputs": {}, "feedback_stats": stats}
        return [one | {"trace_id": trace} for one in (chain, call)]

    rows = [*run("a", "Noon.", {"user": {"n": 2, "avg": 0.5}}), *run("b", "No.", None)]
    assert rated([*rows, {"run_id": "b", "key": "user", "score": 0}]) == [
        (1, "Noon.", 0.5),
        (1, "No.", 0),
    ]


def test_opentelemetry_evaluations_rate_their_spans():
    def turn(role, text):
        return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])

    attributes = {
        "gen_ai.input.messages": turn("user", "Hi"),
        "gen_ai.output.messages": turn("assistant", "Ahoy"),
    }
    event = {"attributes": {"gen_ai.evaluation.name": "tone", "gen_ai.evaluation.score.value": 0.8}}
    span = {
        "context": {"trace_id": "0x1", "span_id": "0x2"},
        "attributes": attributes,
        "events": [event],
    }
    assert rated([span]) == [(1, "Ahoy", 0.8)]


def test_librechat_branches():
    def message(id, parent, text, rating=None):
        own = {
            "isCreatedByUser": not parent,
            "text": text,
            "feedback": rating and {"rating": rating},
        }
        return {"messageId": id, "parentMessageId": parent or "0", **own}

    messages = [
        message("q", None, "Hi"),
        message("a", "q", "Ahoy", "thumbsUp"),
        message("b", "q", "Go", "thumbsDown"),
    ]
    assert rated([{"conversationId": "c", "messages": messages}]) == [(1, "Ahoy", 1), (1, "Go", 0)]


def test_argilla_averages_the_submitted_ratings():
    row = {"prompt": "Hi", "response": "Ahoy", "q.responses": [1, 2, 5]}
    row["q.responses.status"] = ["submitted", "submitted", "discarded"]
    assert (
        rated([row], reward_column="q.responses")
        == rated([row], reward_column="q")
        == [(2, "Ahoy", 1.5)]
    )


def test_open_webuis_folded_reasoning():
    folded = '<details type="reasoning" done="true">\n<summary>Thought</summary>\n'
    folded += "> a &lt; b\n</details>\nNoon."
    tree = {"q": ASK | {"parentId": None}, "a": assistant(folded, parentId="q")}
    snapshot = {"chat": {"chat": {"history": {"messages": tree}}}}
    [example] = upweight.read(
        [{"data": {"rating": 1}, "meta": {"message_id": "a"}, "snapshot": snapshot}]
    )
    assert example.completions[0].turns == [assistant("Noon.", reasoning_content="a < b")]
