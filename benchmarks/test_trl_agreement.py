"""The methods give TRL's losses and gradients. Run by `make bench`."""

from types import SimpleNamespace
from typing import get_args

import chatting
import pytest
import tiny
import torch
from batches import batch, loss_of
from datasets import Dataset
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    KTOTrainer,
    SFTConfig,
    SFTTrainer,
)
from trl.experimental.cpo import CPOTrainer
from trl.experimental.orpo import ORPOTrainer

import upweight
from upweight.data.records import Group
from upweight.losses.advantages import group_advantages
from upweight.methods.dpo import DPOSettings

PLAIN = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}


def policy_of(folder):
    policy = upweight.load_policy(folder, dtype="float32", device="cpu")
    policy.model.requires_grad_(True)
    return policy


def assert_same(ours, policy, theirs, model):
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-4)
    ours.backward()
    theirs.backward()
    for mine, other in zip(policy.model.parameters(), model.parameters(), strict=True):
        assert mine.grad.abs().sum() > 0
        torch.testing.assert_close(mine.grad, other.grad, rtol=1e-3, atol=1e-5)


def test_supervised(tmp_path):
    folder = tiny.save(tmp_path / "model", "llama")
    groups = [Group([7, 5, 9], [[3, 4, 0]]), Group([8], [[10, 11, 12, 13, 0]])]
    rows = [
        {"input_ids": p + answer, "labels": [-100] * len(p) + answer} for p, (answer,), *_ in groups
    ]
    trainer = SFTTrainer(
        folder,
        SFTConfig(str(tmp_path), **PLAIN),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(rows))

    policy = policy_of(folder)
    scores = policy.score(groups)
    ours = loss_of("nll", batch(scores.logprobs, scores.mask)).total
    assert_same(ours / scores.mask.sum(), policy, theirs, trainer.model)


def test_every_assistant_turn_of_a_conversation(tmp_path):
    """From the messages on, so that each side finds the assistant's tokens in its own way."""
    marked = (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}"
        "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    folder = chatting.save(tmp_path / "model")
    talks = [["a knot?", "a hitch", "more", "a bend"], ["hi", "hello", "a", "b", "bye", "so long"]]
    speakers = [chatting.user, chatting.assistant]
    rows = [{"messages": [speakers[n % 2](text) for n, text in enumerate(talk)]} for talk in talks]
    trainer = SFTTrainer(
        folder,
        SFTConfig(str(tmp_path), assistant_only_loss=True, **PLAIN),
        train_dataset=Dataset.from_list(rows),
        processing_class=chatting.characters(marked),
    )
    inputs = trainer.data_collator(list(trainer.train_dataset))
    tokens = (inputs["labels"] != -100).sum().item()
    theirs = trainer.compute_loss(trainer.model, inputs).item()

    logged = []
    upweight.train(
        method="sft",
        model=folder,
        data=[row | {"reward": 1} for row in rows],
        turns="all",
        val="none",
        batch_size=2,
        steps=1,
        dtype="float32",
        device="cpu",
        callbacks=[logged.append],
        out=tmp_path / "run",
    )
    # Ours is a mean over the conversations, and TRL's over their trained tokens.
    assert logged[0]["loss"] * len(rows) / tokens == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(
    "loss_type", ["ipo", *get_args(DPOSettings.model_fields["dpo_loss"].annotation)]
)
def test_pairs_with_a_reference(tmp_path, loss_type):
    method, own = ("ipo", {}) if loss_type == "ipo" else ("dpo", {"dpo_loss": loss_type})
    folders = [tiny.save(tmp_path / str(seed), "llama", seed=seed) for seed in (0, 1)]
    rows = [
        {"prompt": "the film was", "chosen": " very good ", "rejected": " dull "},
        {"prompt": "a plot", "chosen": " is fun ", "rejected": " is not very good and long "},
    ]
    policy, reference = map(policy_of, folders)
    trainer = DPOTrainer(
        folders[0],
        upweight.load_policy(folders[1], dtype="float32", device="cpu", engine="plain").model,
        DPOConfig(str(tmp_path), beta=0.3, loss_type=loss_type, label_smoothing=0.1, **PLAIN),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )
    tokenized = list(trainer.train_dataset)
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(tokenized))

    groups = [Group(r["prompt_ids"], [r["chosen_ids"], r["rejected_ids"]]) for r in tokenized]
    new, old = (each.score(groups) for each in (policy, reference))
    given = batch(new.logprobs, new.mask, reference_logprobs=old.logprobs, group_sizes=[2, 2])
    assert_same(
        loss_of(method, given, beta=0.3, **own).total / len(rows), policy, theirs, trainer.model
    )


@pytest.mark.parametrize("method", ["simpo", "orpo"])
def test_pairs_without_a_reference(method):
    torch.manual_seed(0)
    logprobs = (-3 * torch.rand(6, 5)).requires_grad_()
    mask = torch.arange(5) < torch.tensor([5, 2, 1, 4, 3, 3])[:, None]
    ours = loss_of(method, batch(logprobs, mask, group_sizes=[2] * 3), beta=0.7).total / 3

    means = (logprobs * mask).sum(-1) / mask.sum(-1)
    settings = {"loss_type": "simpo", "simpo_gamma": 0.5, "alpha": 0.0, "label_smoothing": 0.0}
    trainer = SimpleNamespace(beta=0.7, accelerator=SimpleNamespace(device="cpu"), **settings)
    if method == "simpo":
        theirs = CPOTrainer.cpo_loss(trainer, means[0::2], means[1::2])[0].mean()
    else:
        # TRL's supervised term also covers the prompt. The paper's and ours is the answer's mean.
        odds_ratio = ORPOTrainer.odds_ratio_loss(trainer, means[0::2], means[1::2])[0]
        theirs = -means[0::2].mean() - odds_ratio.mean()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logprobs) for loss in (ours, theirs)))


@pytest.mark.parametrize("seeds", [(0, 1), (1, 0)], ids=["one sign of the KL", "the other"])
def test_kto(tmp_path, seeds):
    folders = [tiny.save(tmp_path / str(seed), "llama", seed=seed) for seed in seeds]
    texts = [("the film was", " very good "), ("a plot", " dull "), ("is", " not fun and long ")]
    rows = [{"prompt": p, "completion": c, "label": n == 0} for n, (p, c) in enumerate(texts)]
    weights = {"beta": 0.3, "desirable_weight": 2.0, "undesirable_weight": 0.9}
    trainer = KTOTrainer(
        folders[0],
        upweight.load_policy(folders[1], dtype="float32", device="cpu", engine="plain").model,
        KTOConfig(str(tmp_path), per_device_train_batch_size=3, **weights, **PLAIN),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )
    tokenized = list(trainer.train_dataset)
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(tokenized))

    policy, reference = map(policy_of, folders)

    def scores(key):
        groups = [Group(row["prompt_ids"], [row[key]]) for row in tokenized]
        return policy.score(groups), reference.score(groups).logprobs

    (new, old), (mismatched, old_mismatched) = scores("completion_ids"), scores("KL_completion_ids")
    kl = (mismatched.logprobs - old_mismatched).sum().item() / 3
    labels = torch.tensor([row["label"] for row in tokenized])
    given = batch(new.logprobs, new.mask, reference_logprobs=old, labels=labels, mismatched_kl=kl)
    assert_same(loss_of("kto", given, **weights).total / 3, policy, theirs, trainer.model)


ONLINE = {
    "grpo": {"loss_type": "dapo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "dr_grpo": {"loss_type": "dr_grpo"},
}


@pytest.mark.parametrize("kl_weight", [0.0, 0.1])
@pytest.mark.parametrize("method", ONLINE)
def test_online(tmp_path, method, kl_weight):
    folder = tiny.save(tmp_path / "model", "llama")
    config = GRPOConfig(
        str(tmp_path),
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=6,
        beta=kl_weight,
        use_bias_correction_kl=False,
        **ONLINE[method],
        **PLAIN,
    )
    prompts = Dataset.from_list([{"prompt": "the film"}])
    trainer = GRPOTrainer(
        folder, lambda **_: [], config, prompts, processing_class=tiny.tokenizer()
    )
    trainer.model.eval()

    policy = policy_of(folder)
    prompt, answers = [7, 5], [[3, 4, 0], [9, 0], [10, 11, 12, 13], [0]]
    scores = policy.score([Group(prompt, answers)])
    torch.manual_seed(0)
    old, reference = (scores.logprobs.detach() + 1.5 * torch.randn(4, 4) for _ in range(2))
    [advantages] = group_advantages([torch.tensor([0.1, 0.9, 0.4, 0.35])], "group")
    fields = {"old_logprobs": old, "reference_logprobs": reference, "max_tokens": 6}
    ours = loss_of(
        method, batch(scores.logprobs, scores.mask, advantages, **fields), kl_weight=kl_weight
    )
    assert 0 < ours.metrics["clipped_share"].value < 1

    theirs = trainer.compute_loss(
        trainer.model,
        {
            "prompt_ids": torch.tensor([prompt] * 4),
            "prompt_mask": torch.ones(4, 2, dtype=torch.long),
            "completion_ids": torch.tensor([a + [0] * (4 - len(a)) for a in answers]),
            "completion_mask": scores.mask.long(),
            "advantages": advantages,
            "old_per_token_logps": old,
            "ref_per_token_logps": reference,
            "num_items_in_batch": scores.mask.sum(),
        },
    )
    count = scores.mask.sum() if ours.per == "token" else len(answers)
    assert_same(ours.total / count, policy, theirs, trainer.model)
