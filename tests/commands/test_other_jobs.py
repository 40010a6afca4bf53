"""Whether a trained model still does its other jobs: the check of skills, and --keep."""

import random

import pytest
import tiny
import toy
from alike import assert_close

from upweight.data.records import Example
from upweight.engine.sampler import Rollout
from upweight.errors import UserError
from upweight.evaluation import skills
from upweight.evaluation.measures import Measured, Subject, measure
from upweight.evaluation.results import conclude

_WORDS = [*toy.NICE, *toy.OTHER]
OTHER_JOB = [{"question": " ".join(random.Random(n).choices(_WORDS, k=3))} for n in range(30)]


@pytest.fixture
def settings(llama, toy_logs, tmp_path):
    keep = toy.write(tmp_path / "keep.jsonl", OTHER_JOB)
    own = {"method": "sft", "lora_rank": 0, "lr": 0.003, "schedule": "constant", "val": "none"}
    return {"model": llama, "data": toy_logs, "keep": keep, "steps": 12, **own}


def test_keep_holds_the_model_on_prompts_that_it_never_trained_on(settings, tmp_path):
    settings |= {"schedule": "linear", "lr": 0.001, "steps": 24}
    free, held = (toy.train(tmp_path / str(w), **settings, keep_weight=w) for w in (0, 8))
    assert 0 < held.summary["after"]["keep_kl"] < 0.5 * free.summary["after"]["keep_kl"]
    assert toy.updates(held)[-1]["loss"] < toy.updates(held)[0]["loss"]
    assert "Drift on --keep" in held.report.read_text()
    plain = toy.train(tmp_path / "plain", **settings | {"keep": None})
    assert [row["loss"] for row in toy.updates(free)] == [row["loss"] for row in toy.updates(plain)]


def test_resuming_and_micro_batches_change_nothing_but_another_file_is_refused(settings, tmp_path):
    settings |= {"optimizer": "sgd", "steps": 4}
    toy.train(tmp_path / "halves", **settings | {"steps": 2})
    halves = toy.train(tmp_path / "halves", **settings, resume=True, micro_batch_tokens=8)
    assert_close(halves, toy.train(tmp_path / "whole", **settings))
    toy.write(settings["keep"], OTHER_JOB[:9])
    with pytest.raises(UserError, match="--keep had"):
        toy.train(tmp_path / "halves", **settings | {"steps": 6}, resume=True)


@pytest.mark.parametrize("own", [{"method": "ppo", "critic": "separate"}, {"method": "grpo"}])
def test_online_methods_take_it_too(own, llama, toy_prompts, tmp_path):
    small = {
        "steps": 3,
        "batch_size": 2,
        "rollout_size": 2,
        "samples": 8,
        "lr": 0.01,
        "reward": toy.reward,
    }
    run = toy.train(tmp_path / "run", model=llama, data=toy_prompts, keep=OTHER_JOB, **small | own)
    assert toy.updates(run)[-1]["keep_kl"] > 0


def test_keep_prompts_skip_the_prompt_template_and_are_chats_in_a_chat_run(settings, tmp_path, spy):
    from upweight.training.keeping import Keeper

    rows = [
        row | {"prompt": [{"role": "user", "content": row["prompt"]}], "topic": "plot"}
        for row in toy.logs()
    ]
    updates = spy(Keeper, "update")
    template = "{% for m in messages %}the {{ m.content }} {% endfor %}"
    asked = {"data": rows, "prompt_template": "{topic} {prompt}", "chat_template": template}
    toy.train(tmp_path / "run", **settings | asked | {"steps": 2})
    words = tiny.tokenizer().decode(updates[0].result.items[0].group.prompt).split()
    assert "the" in words
    assert "plot" not in words


def test_one_prompt_is_too_few_to_keep(settings, tmp_path):
    with pytest.raises(UserError, match="two prompts or more"):
        toy.train(tmp_path / "run", **settings | {"keep": OTHER_JOB[:1]})


def test_no_question_holds_its_answer(skill_questions):
    assert not any(skills.is_right(asked, right) for asked, right in skill_questions.items())


def test_skills_are_measured_only_on_chats_with_a_chat_model(llama, monkeypatch):
    monkeypatch.setattr(skills, "QUESTIONS", {"the film": "good|fun", "the plot": "bad"})
    policy = tiny.policy(llama, max_completion_tokens=4)
    ids = policy.tokenizer("very fun")["input_ids"]
    monkeypatch.setattr(policy, "sample", lambda prompts, *_: [[Rollout(ids)]] * len(prompts))
    chat, text = Example([{"role": "user", "content": "a"}]), Example("a")
    assert measure(Subject((), policy, [chat])).metrics == {}
    policy.codec.is_instruction_tuned = True
    assert measure(Subject((), policy, [text])).metrics == {}
    assert measure(Subject((), policy, [chat])).metrics == {"skills": 0.5}


@pytest.mark.parametrize(("left", "warns"), [(2, True), (17, False)])
def test_only_a_clear_loss_of_skills_is_a_warning(left, warns):
    before, after = (
        Measured({"skills": n / 24}, {}, {"skills": {str(q): float(q < n) for q in range(24)}})
        for n in (18, left)
    )
    warnings = conclude(measured_before=before, measured_after=after).summary.warnings
    assert [f"gets {left} of 24" in one for one in warnings] == [True] * warns
