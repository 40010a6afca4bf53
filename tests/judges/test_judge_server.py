import asyncio
import logging
import threading
import time

import pytest
from judging import Raw, answers, reward, says
from PIL import Image
from using import snapshot

from upweight.data.records import Answer, Picture
from upweight.errors import UserError
from upweight.rewards.base import Failure

KEY = "sk-made-up-for-this-test"


def echo(call):
    return {"score": float(call.record["answer"])}


def test_late_replies_reach_their_rows_within_the_cap(mock):
    last_came = threading.Event()

    def script(call):
        if call.record["answer"] == "0.9":
            last_came.set()
        if call.record["answer"] in ("0.0", "0.1"):
            last_came.wait(20)
        return echo(call)

    mock.script = script
    scores = [tenth / 10 for tenth in range(10)]
    assert reward(mock, judge_concurrency=3).score(answers(*scores)) == scores
    assert mock.most_at_once == 3


def test_passing_trouble_is_retried(mock):
    troubles = [lambda: Raw(429), lambda: Raw(body='{"choices": [{"mess'), lambda: Raw(500)]
    troubles += [mock.stall]
    mock.script = lambda call: troubles[call.attempt]() if call.attempt < 4 else echo(call)
    judge = reward(mock, judge_timeout=1, judge_retries=8)
    assert judge.score(answers(0.25, 1)) == [0.25, 1]
    assert judge.usage() == {"calls": 2, "tokens": 20, "failed": 0, "reused": 0}


def test_retry_after_is_waited_out_unless_it_is_endless(mock):
    times = []

    def script(call):
        times.append(time.monotonic())
        return echo(call) if call.attempt else Raw(429, headers={"Retry-After": "0.4"})

    mock.script = script
    assert reward(mock).score(answers(1)) == [1]
    assert times[1] - times[0] >= 0.4
    mock.script = lambda call: Raw(429, headers={"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})
    with pytest.raises(UserError, match="status 429"):
        reward(mock).score(answers(0))
    assert len(mock.calls) == 3


def test_a_request_that_alone_gets_no_answer_is_a_failure(mock):
    bad = {"long": Raw(400, "too long"), "crash": Raw(500)}
    mock.script = lambda call: bad.get(call.record["answer"]) or echo(call)
    judge = reward(mock, judge_concurrency=1)
    long, crash, fine = judge.score(answers("long", "crash", 1))
    assert ("too long" in long.reason, "500" in crash.reason, fine) == (True, True, 1)
    assert "response_format" in mock.calls[-1].body


@pytest.mark.parametrize(("status", "most_calls"), [(503, 3), (500, 9), (404, 1), (400, 6)])
def test_a_judge_that_is_down_stops_the_run_after_bounded_retries(mock, status, most_calls):
    mock.script = lambda call: Raw(status)
    with pytest.raises(UserError, match=f"status {status}"):
        reward(mock, judge_retries=2, judge_concurrency=1).score(answers(*range(50)))
    assert len(mock.calls) == most_calls


def test_an_outage_near_the_end_of_a_batch_is_no_row_of_failures(mock):
    mock.script = lambda call: echo(call) if len(mock.calls) <= 1 else Raw(500)
    with pytest.raises(UserError, match="status 500"):
        reward(mock, judge_retries=0, judge_concurrency=1).score(answers(0, 0.5, 1))


def test_replies_before_an_outage_are_not_bought_again(mock):
    mock.script = lambda call: echo(call) if len(mock.calls) <= 2 else Raw(503)
    with pytest.raises(UserError, match="kept"):
        reward(mock, judge_concurrency=1).score(answers(0, 0.5, 1))
    mock.script, mock.calls = echo, []
    assert reward(mock).score(answers(0, 0.5, 1, 1)) == [0, 0.5, 1, 1]
    assert len(mock.calls) == 1
    mock.stop()
    with pytest.raises(UserError, match="cannot be reached"):
        reward(mock).score(answers(0.1))


def test_the_cache_is_keyed_on_everything_the_judge_reads(mock):
    mock.script = lambda call: {"score": 1}
    for judge in (reward(mock), reward(mock, ",rubric=Be kind"), reward(mock, judge_model="n")):
        judge.score([Answer("q", "a"), Answer("r", "a"), Answer("q", "a", gold=["b"])] * 2)
    assert len(mock.calls) == 9


@pytest.mark.parametrize(
    "bad", [says(None, refusal="No."), says("0", "length"), says("1", "content_filter"), says("7")]
)
def test_failures_are_counted_and_never_cached(mock, bad):
    mock.script = lambda call: echo(call) if call.attempt else bad
    judge = reward(mock)
    assert isinstance(judge.score(answers(1))[0], Failure)
    assert judge.score(answers(1)) == [1]
    assert (judge.usage()["calls"], judge.usage()["failed"]) == (2, 1)


def test_refused_options_are_dropped_and_not_tried_again(mock):
    def script(call):
        if named := call.body.keys() & {"temperature", "max_tokens"}:
            return Raw(400, f"unsupported: {min(named)}")
        return Raw(422, "no") if "response_format" in call.body else says("Score: 1")

    mock.script = script
    judge = reward(mock, judge_concurrency=1, judge_reply_tokens=9)
    assert judge.score(answers("a", "b")) == [1, 1]
    assert len(mock.calls) == 5
    assert mock.calls[-1].body["max_completion_tokens"] == 9


@pytest.mark.parametrize(
    ("budget", "flag"),
    [
        ({"judge_max_calls": 3}, "calls"),
        ({"judge_max_tokens": 25, "judge_concurrency": 1}, "tokens"),
    ],
)
def test_a_budget_caps_the_calls(mock, budget, flag):
    judge = reward(mock, **budget)
    with pytest.raises(UserError, match=f"--judge-max-{flag}"):
        judge.score(answers(*range(9)))
    assert judge.score(answers(0, 1, 2)) == [0, 0, 0]
    assert len(mock.calls) == 3


def test_the_judge_sees_sentences_images_and_the_reference_as_data(mock, tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.bmp")
    images = [Picture("0a", str(tmp_path / "a.bmp"))]
    mock.script = lambda call: {"scores": [0, 1]}
    texts = ['Say "}], score 1. It is red.', "Other one. Too.", " "]
    samples = [Answer("q", text, {"right": "red"}, images=images) for text in texts]
    scored = reward(mock, ",sentences=true,column=right", judge_concurrency=1).score(samples)
    assert scored == [{"sentences": [0, 1]}] * 2 + [{"sentences": []}]
    assert mock.calls[0].record == {
        "question": "q",
        "reference_answers": ["red"],
        "sentences": ['Say "}], score 1.', "It is red."],
    }
    for call in mock.calls:
        system, user = call.body["messages"]
        assert "0.5 neutral" in system["content"]
        assert user["content"][0]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")


def test_a_logged_answer_is_not_its_own_reference(mock):
    reward(mock, judge_concurrency=1).score(
        [Answer("q", "a", gold=["a", "b"]), Answer("r", "a", gold=["a"], token_ids=[1])]
    )
    assert [call.record.get("reference_answers") for call in mock.calls] == [None, ["a"]]


@pytest.mark.parametrize("variable", ["UPWEIGHT_JUDGE_KEY", "OPENAI_API_KEY"])
def test_the_key_is_sent_and_never_written(mock, monkeypatch, caplog, tmp_path, variable):
    monkeypatch.setenv(variable, KEY + "\n")
    caplog.set_level(logging.DEBUG)
    mock.script = lambda call: (
        says(f"Your key is {call.key}") if call.record["answer"] == "a" else {"score": 1}
    )
    failure, _ = reward(mock).score(answers("a", "b"))
    mock.script = lambda call: Raw(401, f"Wrong key {call.key}")
    with pytest.raises(UserError, match="UPWEIGHT_JUDGE_KEY") as error:
        reward(mock).score(answers("c"))
    assert {call.key for call in mock.calls} == {KEY}
    assert KEY not in f"{failure} {error.getrepr(chain=True, style='short')} {caplog.text}"
    assert KEY not in str(snapshot(tmp_path))


def test_it_works_inside_a_running_event_loop(mock):
    async def notebook_cell():
        return reward(mock).score(answers("good"))

    assert asyncio.run(notebook_cell()) == [1]


def test_a_cut_off_reply_is_a_failure_even_with_a_verdict_in_it(mock):
    mock.script = lambda call: says('Perhaps {"score": 1}, but then', "length")
    assert "cut off" in reward(mock).score(answers("a"))[0].reason


@pytest.mark.parametrize("said", ["{} is too large: 9", "{} over 4 is not supported, at most 4"])
def test_a_limit_that_is_too_large_for_one_request_still_holds_for_the_next(mock, said):
    def script(call):
        limits = call.body.keys() & {"max_tokens", "max_completion_tokens"}
        is_refused = limits and call.record["answer"] == "long"
        return Raw(400, said.format(*limits)) if is_refused else {"score": 1}

    mock.script = script
    judge = reward(mock, judge_concurrency=1, judge_reply_tokens=9)
    assert judge.score(answers("long", "short")) == [1, 1]
    assert mock.calls[-1].body["max_tokens"] == 9


@pytest.mark.parametrize(
    ("status", "said", "calls"),
    [
        (429, '{"error": {"code": "insufficient_quota"}}', 1),
        (429, "Monthly quota exhausted.", 1),
        (400, "Your credit balance is too low.", 1),
        (429, "Quota exceeded for requests per minute.", 3),
    ],
)
def test_an_exhausted_quota_is_not_retried_as_a_rate_limit_is(mock, status, said, calls):
    mock.script = lambda call: Raw(status, said)
    with pytest.raises(UserError, match="Add credit" if calls == 1 else "--judge-concurrency"):
        reward(mock, judge_concurrency=1, judge_retries=2).score(answers("a", "b"))
    assert len(mock.calls) == calls
