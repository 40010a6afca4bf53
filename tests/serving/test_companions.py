"""A teacher or a reference that differs from the model in its ends, spare rows or positions."""

import logging

import pytest
import tiny
import torch
import toy
import transformers
from pytest import approx

from upweight.data.records import Group
from upweight.engine.alignment import Alignment
from upweight.errors import UserError
from upweight.sampling.vllm.teacher import VLLMTeacher
from upweight.settings.serving import GeneratorSettings

DISTILL = {
    "method": "distill",
    "reward": [],
    "samples": 2,
    "steps": 1,
    "val": "none",
    "test": "none",
}
STOP = tiny.VOCABULARY["."]


def twin(source, folder, change=lambda model: None, **generation):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    with torch.no_grad():
        change(model)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def swap_ends(model):
    model.lm_head.weight[[0, STOP]] = model.lm_head.weight[[STOP, 0]]


def test_all_ends_are_one_outcome():
    policy, other = torch.tensor([[0.5, 0.1, 0.0, 0.4], [0.1, 0.1, 0.6, 0.2]]).log()[:, None]
    alignment = Alignment(ends=(0, 1), foreign_ends=(2,))
    expected = 0.6 * torch.tensor(0.6 / 0.8).log() + 0.4 * torch.tensor(0.4 / 0.2).log()
    assert alignment.kl(policy, other.clone()).item() == approx(expected.item(), abs=1e-4)
    shared = alignment.with_shared_end(other).exp()[0].tolist()
    assert shared == approx([0.8, 0.8, 0, 0.2], abs=1e-4)


def test_a_teacher_that_only_ends_otherwise_has_nothing_to_teach(llama, train, tmp_path):
    student = twin(llama, tmp_path / "student", eos_token_id=[0, STOP])
    run = train(**DISTILL, model=student, teacher=twin(llama, tmp_path / "teacher", swap_ends))
    assert toy.updates(run)[0]["teacher_kl"] == approx(0, abs=1e-5)


@pytest.mark.parametrize("key", ["teacher", "reference"])
def test_its_own_end_token_counts_for_the_models(llama, train, tmp_path, key):
    def only(end):
        def change(model):  # Whatever it has read, its answer is this token.
            for layer in model.model.layers:
                layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
            model.model.embed_tokens.weight.fill_(1)
            model.lm_head.weight.zero_()[end] = 1

        return change

    other = twin(llama, tmp_path / "other", only(STOP), eos_token_id=STOP)
    given = DISTILL | {"model": twin(llama, tmp_path / "own", only(0)), key: other}
    if key == "reference":
        given |= {"method": "grpo", "reward": toy.reward, "kl_weight": 0.1}
    first = toy.updates(train(**given))[0]
    assert first["teacher_kl" if key == "teacher" else "kl"] == approx(0, abs=1e-3)


@pytest.mark.parametrize("sizes", [(40, 24), (24, 40), (40, 28), (28, 28)])
def test_spare_rows_make_no_difference_to_the_teacher(llama, train, tmp_path, sizes):
    def with_rows(size):
        return lambda model: model.resize_token_embeddings(size, mean_resizing=False)

    own, other = (
        twin(llama, tmp_path / str(n), with_rows(size), eos_token_id=[0, 100 + n])  # no such token
        for n, size in enumerate(sizes)
    )
    assert toy.updates(train(**DISTILL, model=own, teacher=other))[0]["teacher_kl"] == approx(
        0, abs=1e-5
    )


@pytest.mark.parametrize(
    ("key", "method"), [("teacher", "distill"), ("reference", "grpo"), ("critic", "ppo")]
)
def test_too_few_positions_are_refused_before_training(train, tmp_path, key, method):
    given = {"method": method, key: tiny.save(tmp_path / "short", n_positions=8), "steps": 1}
    with pytest.raises(UserError, match=f"--{key} takes 8 positions, .* needs 9"):
        train("long", max_completion_tokens=7, **given)
    assert not (tmp_path / "long" / "metrics.jsonl").exists()
    assert toy.updates(train("fitting", max_completion_tokens=6, **given))


def test_a_served_teachers_likeliest_end_counts(llama, vllm, tmp_path, caplog, monkeypatch):
    server, likeliest = vllm(), {}
    student = tiny.policy(twin(llama, tmp_path / "student", eos_token_id=[0, STOP]))
    teacher = VLLMTeacher(server.address, student, GeneratorSettings())
    complete, groups = server.complete, [Group([3, 4], [[5, 0]])]

    def with_likeliest(model, body):
        status, reply = complete(model, body)
        if body["prompt_logprobs"]:
            for entries in reply["choices"][0]["prompt_logprobs"][1:]:
                entries.update(likeliest)
        return status, reply

    monkeypatch.setattr(server, "complete", with_likeliest)
    [plain] = teacher.logprobs(groups)
    likeliest = {str(STOP): {"logprob": -1.0}}
    tiny.assert_close(teacher.logprobs(groups)[0].exp(), plain.exp() + torch.tensor([0, 0.36788]))
    likeliest = {str(tiny.VOCABULARY["<bos>"]): {"logprob": -1.0}}
    with caplog.at_level(logging.WARNING, "upweight"):
        tiny.assert_close(teacher.logprobs(groups * 2), [plain] * 2)
    assert caplog.text.count("the teacher writes <bos>") == 1
