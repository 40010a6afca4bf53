"""`evaluate` beside a model behind an OpenAI-compatible endpoint."""

import json

import pytest
import toy
from judging import Call, Raw, mock, own_cache, says  # noqa: F401

import upweight
from upweight.errors import UserError


@pytest.fixture
def evaluate(mock, llama, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Call, "record", property(lambda call: call.body["messages"]))
    mock.script = lambda call: says(
        "good", "length" if call.record[0]["content"][0] == "t" else "stop"
    )
    usual = {"model": llama, "data": toy.prompts(8), "reward": toy.reward, "out": tmp_path / "eval"}
    usual |= {"reference": mock.url, "reference_model": "prod", "max_completion_tokens": 4}
    return lambda **settings: upweight.evaluate(device="cpu", **usual | settings)


def test_its_answers_are_the_ones_before(evaluate, mock):  # noqa: F811
    run = evaluate(prompt_template="{prompt} is")
    rows = [json.loads(line) for line in (run.path / "outputs/before.jsonl").open()]
    assert [(r["prompt"], r["completion"], r["stopped"]) for r in rows] == [
        (one["prompt"], "good", one["prompt"][0] != "t") for one in toy.prompts(8)
    ]
    assert (run.summary["before"]["reward"], run.summary["outcome"]) == (1, "loss")
    said = [{"role": "user", "content": toy.prompts(1)[0]["prompt"] + " is"}]
    sent = {"model": "prod", "messages": said, "max_tokens": 4, "temperature": 0}
    assert sent in [call.body for call in mock.calls]


def test_it_gets_its_own_key_and_never_the_judges(evaluate, mock, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("UPWEIGHT_JUDGE_KEY", "for-the-judge-0123")
    evaluate(out=tmp_path / "without")
    assert {call.key for call in mock.calls} == {"none"}
    monkeypatch.setenv("UPWEIGHT_REFERENCE_KEY", "for-the-reference-4567")
    mock.script = lambda call: says(call.key)
    run = evaluate()
    assert mock.calls[-1].key == "for-the-reference-4567"
    assert "reference-4567" not in (run.path / "outputs/before.jsonl").read_text()


def test_replies_outlive_an_outage(evaluate, mock):  # noqa: F811
    mock.script = lambda call: says("good") if len(mock.calls) <= 3 else Raw(503)
    with pytest.raises(UserError, match="The reference at"):
        evaluate(judge_concurrency=1, judge_retries=0)
    mock.calls.clear()
    mock.script = lambda call: says("good")
    evaluate()
    assert len(mock.calls) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reference_model": None}, "needs both"),
        ({"reference": "none"}, "needs both"),
        ({"reference": "http://user:secret@127.0.0.1/v1"}, "no password"),
        ({"data": [{"prompt": "a", "chat_template_kwargs": {"a": 1}}]}, "only messages"),
    ],
)
def test_what_cannot_work_is_refused_before_any_call(evaluate, mock, settings, message):  # noqa: F811
    with pytest.raises(UserError, match=message):
        evaluate(**settings)
    assert not mock.calls


def test_prompts_that_it_refuses_or_leaves_empty_are_left_out_aloud(evaluate, mock, caplog):  # noqa: F811
    first, second = (row["prompt"] for row in toy.prompts(2))
    odd = {first: Raw(400, "filtered"), second: says(None, "length")}
    mock.script = lambda call: odd.get(call.record[-1]["content"], says("good"))
    assert evaluate().summary["prompts"] == 6
    assert "Left out 2 answers" in caplog.text


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (Raw(401), "UPWEIGHT_REFERENCE_KEY"),
        (Raw(404), "--reference-model"),
        (says(None, "length"), "--max-completion-tokens"),
    ],
)
def test_where_it_answers_nothing_the_error_says_what_to_change(evaluate, mock, reply, advice):  # noqa: F811
    mock.script = lambda call: reply
    with pytest.raises(UserError, match=advice):
        evaluate()


def test_the_logs_own_fields_are_not_sent(evaluate, mock):  # noqa: F811
    evaluate(
        reward=[], data=[{"prompt": [{"role": "user", "content": "a", "email": "a@example.com"}]}]
    )
    assert [call.record for call in mock.calls] == [[{"role": "user", "content": "a"}]]


def test_train_points_to_evaluate(mock, llama, toy_logs, tmp_path):  # noqa: F811
    with pytest.raises(UserError, match="upweight evaluate"):
        toy.train(tmp_path / "run", model=llama, data=toy_logs, reference=mock.url)
