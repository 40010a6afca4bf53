"""What hosted providers and Ollama really send."""

import json

import pytest
from judging import Raw, answers, reward, says

from upweight.errors import UserError
from upweight.evaluation.records import Output
from upweight.evaluation.win_rate import win_rate
from upweight.judges import server
from upweight.judges.handoff import Round
from upweight.judges.records import Reply, Request
from upweight.judges.refusals import Refusal


def sends(status=200, **body):
    return Raw(status, json.dumps(body))


def unless_bad(raw):
    return lambda call: raw if "bad" in call.record["answer"] else {"score": 1}


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (sends(choices=[{"finish_reason": "content_filter: OTHER", "index": 0}]), "answer"),
        (sends(choices=[{"finish_reason": "SAFETY", "message": None}]), "answer"),
        (sends(choices=[]), "answer"),
        (sends(400, error={"code": "content_filter"}), "answer"),
        (sends(403, error={"message": "Flagged by moderation"}), "answer"),
        (sends(error={"code": 403, "message": "Flagged by moderation"}), "answer"),
        (sends(422, input="Your card has an insufficient balance."), "answer"),
        (Raw(500), "answer"),
        (Raw(504), "outage"),
    ],
)
def test_answers_that_alone_get_no_verdict_fail_and_stop_nothing(mock, raw, cause, concurrency):
    mock.script = unless_bad(raw)
    batch = answers("fine", "bad 1", "bad 2", "bad 3", "good", "bad 4", "bad 5")
    for _ in ("at first", "with only those left to ask"):
        scores = reward(mock, judge_concurrency=concurrency, judge_retries=1).score(batch)
        assert [getattr(one, "cause", one) for one in scores] == [1, *[cause] * 3, 1, cause, cause]


def test_an_outage_that_ends_is_blamed_on_no_answer(mock):
    mock.script = lambda call: Raw(500) if len(mock.calls) <= 2 else {"score": 1}
    assert reward(mock, judge_concurrency=1, judge_retries=0).score(answers(*"abc")) == [1] * 3


def test_a_server_that_manages_no_real_request_is_down(mock):
    mock.script = unless_bad(Raw(504))
    with pytest.raises(UserError, match="status 504"):
        reward(mock, judge_retries=0).score(answers(*(f"bad {n}" for n in range(200))))
    assert len(mock.calls) < 50


@pytest.mark.parametrize(
    ("said", "seconds"),
    [
        ('[{"error": {"details": [{"retryDelay": "37s"}]}}]', 37),
        ('{"message": "{\\"retryDelay\\": \\"2.5s\\"}"}', 2.5),
        ("Please try again in 1m4.5s.", 64.5),
        ("Please try again in 120ms.", 0.12),
        ("Please retry after 20 seconds.", 20),
        ("Slow down.", 0),
    ],
)
def test_a_delay_is_read_from_the_body(said, seconds):
    assert Refusal(429, said, {}).unanswered().retry_after == pytest.approx(seconds)


@pytest.mark.parametrize("status", [429, 200])
def test_a_passing_limit_is_waited_out_for_over_a_minute(mock, status):
    error = {"code": 429, "message": "Resource has been exhausted (e.g. check quota)."}
    mock.script = lambda call: sends(status, error=error) if call.attempt < 8 else {"score": 1}
    assert reward(mock).score(answers("a")) == [1]


def test_a_limit_that_lets_other_calls_through_uses_up_no_retries(mock, monkeypatch):
    monkeypatch.setattr(server, "LONGEST_PAUSE", 0.001)

    def script(call):
        if call.record["answer"] != "unlucky":
            return {"score": 1}
        seen = len(mock.calls)
        while len(mock.calls) < seen + 2:  # A second call shows that the first was answered.
            mock.over.wait(0.001)
        return Raw(429) if call.attempt < 3 else {"score": 1}

    mock.script, batch = script, answers("unlucky", *range(100))
    assert reward(mock, judge_retries=0, judge_concurrency=2).score(batch) == [1] * 101


def test_a_daily_quota_is_not_waited_for(mock):
    details = [{"quotaId": "GenerateRequestsPerDayPerProject"}, {"retryDelay": "30s"}]
    mock.script = lambda call: sends(429, error={"details": details})
    with pytest.raises(UserError, match="quota is used up"):
        reward(mock).score(answers("a"))


def with_usage(**usage):
    return sends(**json.loads(says('{"score": 1}').body) | {"usage": usage})


def test_thinking_that_only_the_total_shows_is_spent(mock):
    mock.script = lambda call: with_usage(prompt_tokens=7, completion_tokens=3, total_tokens=900)
    judge = reward(mock, judge_max_tokens=1000, judge_concurrency=1)
    with pytest.raises(UserError, match="tokens 1,800"):
        judge.score(answers(*"abcd"))


@pytest.mark.parametrize(
    ("context", "word", "count"),
    [(2048, "word ", 2100), (3000, "word ", 9000), (4096, "字 ", 5000)],
)
def test_a_prompt_that_the_server_cut_gets_no_score(mock, context, word, count):
    def script(call):
        words = sum(len(message["content"].split()) for message in call.body["messages"])
        return with_usage(prompt_tokens=min(words, context))

    mock.script = script
    long_words = "internationalisation " * 900
    whole, sparse, cut = reward(mock).score(answers(word * 900, long_words, word * count))
    assert (whole, sparse, cut.cause) == (1, 1, "answer")
    assert f"read only {context:,} tokens" in cut.reason


def test_a_hand_off_keeps_what_a_failure_was_due_to(tmp_path):
    asked = [Request("answer", "", "q", [text]) for text in "abc"]
    one = Round.post(tmp_path, asked)
    one.answer(asked[0], Reply(failure="refused"))
    one.answer(asked[1], Reply(failure="timed out", is_outage=True))
    (one.path / "replies.jsonl").write_text(json.dumps({"id": asked[2].id, "score": 11}))
    assert [one.replies()[request.id].is_outage for request in asked] == [False, True, True]


@pytest.mark.parametrize(("is_outage", "is_better"), [(False, False), (True, True)])
def test_filtered_pairs_do_not_make_a_winner(is_outage, is_better):
    def ask(requests):
        filtered = Reply(failure="refused", is_outage=is_outage)
        return [filtered if "vile" in r.texts else Reply([r.texts[0] == "nice"]) for r in requests]

    old = [Output(f"p{n}", "plain") for n in range(40)]
    new = [Output(f"p{n}", "nice" if n % 2 else "vile") for n in range(40)]
    assert (win_rate(old, new, ask, "").rate.low > 0.5) == is_better
