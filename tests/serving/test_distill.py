"""distill: the KL that it lowers, with either kind of teacher, and beside a reward."""

import pytest
import tiny
import torch
import toy
import transformers
from pytest import approx

from upweight.errors import UserError
from upweight.losses.batch import Batch
from upweight.methods.distill import DistillSettings, distill_loss
from upweight.sources.online.loader import RolloutLoader

ALONE = {"method": "distill", "reward": [], "samples": 1}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("teacher"), "llama", seed=1, num_hidden_layers=1)


def test_the_sampled_estimate_has_the_exact_kls_mean_and_gradient():
    logits = torch.tensor([0.5, -1.0, 2.0], requires_grad=True)
    own, taught = logits.log_softmax(0), torch.tensor([0.7, 0.2, 0.1]).log()
    mask, settings = torch.ones(1, 1, dtype=torch.bool), DistillSettings(teacher_weight=2)
    expected = sum(
        logprob.exp().item()
        * distill_loss(
            Batch(logprob, mask, 0.0 * mask, logprob.detach(), teacher_logprobs=other), settings
        ).total
        for logprob, other in zip(own.view(3, 1, 1), taught.view(3, 1, 1), strict=True)
    )
    exact = 2 * (own.exp() * (own - taught)).sum()
    found, wanted = (torch.autograd.grad(it, logits, retain_graph=True) for it in (expected, exact))
    assert expected.item() == approx(exact.item())
    assert torch.allclose(found[0], wanted[0], atol=1e-6)


@pytest.mark.parametrize("served", [False, True])
def test_held_out_kl_to_the_teacher_falls(served, teacher, llama, vllm, train, spy, tmp_path):
    updates, name = spy(RolloutLoader, "update"), vllm(model=teacher).address if served else teacher
    sizes = {"batch_size": 16, "steps": 8, "validations": 1, "eval_samples": 4}
    unseen = toy.write(tmp_path / "unseen.jsonl", toy.prompts(64)[40:])
    run = train(**ALONE | sizes, teacher=name, val=None, test=unseen, eval_temperature=1)

    models = [transformers.AutoModelForCausalLM.from_pretrained(it) for it in (llama, teacher)]
    terms = []
    for prompt, [answer], *_ in (item.group for item in updates[0].result.items):
        ids = torch.tensor([[*prompt, *answer]])
        own, taught = (m(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for m in models)
        sampled = (own - taught)[range(len(answer)), answer]
        terms += (sampled if served else (own.exp() * (own - taught)).sum(-1)).tolist()
    first = toy.updates(run)[0]
    assert first["loss"] == approx(first["teacher_kl"]) == approx(sum(terms) / len(terms), abs=1e-4)
    assert not {"reward", "reward_failures", "constant_groups"} & first.keys()

    summary = run.summary
    assert (summary["select"], summary["best_step"]) == ("teacher_kl", 8)
    change = summary["after"]["teacher_kl"] - summary["before"]["teacher_kl"]
    assert summary["intervals"]["teacher_kl_change"]["mean"] == approx(change)
    assert summary["verdict"].startswith("The model moved closer to its teacher")


def test_a_reward_adds_grpos_gradient(teacher, train):
    descent = {"optimizer": "sgd", "lr": 0.1, "steps": 1, "max_grad_norm": 1e6, "samples": 4}
    runs = (
        train("both", method="distill", teacher=teacher, teacher_weight=0.5, **descent),
        train("taught", **ALONE | descent, teacher=teacher),
        train("rewarded", **descent),
    )
    both, taught, rewarded = (
        torch.cat([w.flatten() for (_, name), w in toy.weights(run).items() if "lora_B" in name])
        for run in runs
    )
    assert taught.any() and rewarded.any()
    assert torch.allclose(both, 0.5 * taught + rewarded, atol=1e-6)


def test_mistakes_are_refused(teacher, vllm, train, tmp_path):
    stranger = tiny.save(tmp_path / "stranger", "llama", vocab_size=32)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["good bad"])
    tokenizer.save_pretrained(stranger)
    for settings, message in [
        ({}, "needs a --teacher"),
        ({"method": "grpo", "teacher": teacher}, "does not take --teacher"),
        ({"teacher": teacher, "max_resamples": 1}, "--max-resamples needs a --reward"),
        ({"teacher": teacher, "reward": toy.reward, "samples": 1}, "--samples to 2"),
        ({"teacher": vllm().address, "temperature": 2}, "temperature 1"),
        ({"teacher": vllm().url}, "as in vllm:http"),
        ({"teacher": stranger}, "same vocabulary"),
        ({"teacher": vllm(model=stranger).address}, "same vocabulary"),
    ]:
        with pytest.raises(UserError, match=message):
            train(**ALONE | settings)
