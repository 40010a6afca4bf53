import math
import shutil
from dataclasses import replace

import pytest
import tiny
from pytest import approx

import upweight
from upweight.engine.sampler import Rollout
from upweight.errors import UserError
from upweight.judges.local import LocalBackend, expectation
from upweight.judges.records import Request
from upweight.models.policy import Policy
from upweight.settings.model import ModelSettings

ASKED = Request("sentences", "1 bad: no\n2 fun: so so\n5 good: yes", "w1", ["w2 w3", "w4"])


def backend(model, max_tokens=None):
    return LocalBackend(ModelSettings(model=model, device="cpu", dtype="float32"), max_tokens, {})


def ask(judge, *requests):
    replies = {}
    judge.ask(iter(requests), lambda request, reply: replies.update({request.id: reply}))
    return [replies[request.id] for request in requests]


def test_the_expectation_counts_a_longer_label_once():
    labels = {(1,): 0.0, (1, 0): 1.0, (5,): 0.5}
    assert expectation(labels, [math.log(p) - 900 for p in (0.3, 0.1, 0.2)]) == approx(0.4)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_scores_are_the_models_expectation_whatever_the_batch(request, architecture, spy):
    folder = request.getfixturevalue(architecture)
    judge, calls = backend(folder, 64), spy(Policy, "logprobs")
    [alone] = ask(judge, ASKED)
    words = [[tiny.VOCABULARY[word]] for word in ("bad", "fun", "good")]
    for score, (prompt, _) in zip(alone.scores, calls[0].args[1], strict=True):
        odds = [p.exp().item() for p in tiny.logprobs(tiny.policy(folder).model, [(prompt, words)])]
        assert score == approx((odds[1] / 4 + odds[2]) / sum(odds), abs=1e-4)
    _, beside = ask(judge, replace(ASKED, question="w5 " * 9), ASKED)
    assert beside.scores == approx(alone.scores, abs=1e-4)


def test_only_the_context_is_cut(t5, spy, caplog):
    judge, calls = backend(t5, 64), spy(Policy, "logprobs")
    long = replace(
        ASKED, task="answer", question="w1 " * 200, reference=["plot"], texts=["film " * 9]
    )
    fitted, too_long = ask(judge, long, replace(long, texts=["film " * 64]))
    [(prompt, _)] = calls[0].args[1]
    assert 60 <= len(prompt) <= 64
    assert [prompt.count(tiny.VOCABULARY[word]) for word in ("film", "plot")] == [9, 1]
    assert len(fitted.scores) == 1
    assert "lose their middle" in caplog.text
    assert "64 tokens" in too_long.failure


def test_the_judged_text_cannot_spell_a_control_token(llama, spy):
    calls, tokenizer = spy(Policy, "logprobs"), tiny.tokenizer()
    ask(backend(llama, 64), replace(ASKED, texts=[f"w2 {tokenizer.eos_token} good"]))
    assert tokenizer.eos_token_id not in calls[0].args[1][0][0][1:]


def test_levels_that_the_model_cannot_tell_apart_are_refused(llama):
    with pytest.raises(UserError, match="word of its own"):
        ask(backend(llama, 64), replace(ASKED, rubric="0 xyzzy: a\n1 plugh: b"))


def test_only_a_finished_correction_counts(t5, monkeypatch):
    good, end = tiny.VOCABULARY["good"], tiny.tokenizer().eos_token_id
    written = [[Rollout([good, end], stopped=True)], [Rollout([good] * 9)]]
    monkeypatch.setattr(Policy, "sample", lambda *args: written)
    asked = [Request("correction", "w1", "w2", [text]) for text in ("w3", "w4")]
    finished, cut = ask(backend(t5, 64), *asked)
    assert (finished.text, cut.failure) == ("good", "did not finish its correction")


def test_template_arguments_reach_the_judge_and_key_its_cache(llama, tmp_path, spy):
    folder, tokenizer = shutil.copytree(llama, tmp_path / "judge"), tiny.tokenizer()
    tokenizer.chat_template = (
        "{{ topic }} {% for m in messages %}: {{ m.content }} <eos> {% endfor %}"
        "{% if add_generation_prompt %}:{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    (tmp_path / "a.jsonl").write_text('{"prompt": "w1", "completion": "w2"}')
    calls = spy(Policy, "logprobs")
    for topic in ("film", "plot"):
        upweight.score(
            tmp_path / "a.jsonl",
            reward={"use": f"judge:hf:{folder}", "rubric": ASKED.rubric},
            chat_template_kwargs=f"topic={topic}",
            out=tmp_path / f"{topic}.jsonl",
            cache_dir=tmp_path / "cache",
            device="cpu",
        )
        [(prompt, _)] = calls[-1].args[1]
        assert prompt[0] == tiny.VOCABULARY[topic]
