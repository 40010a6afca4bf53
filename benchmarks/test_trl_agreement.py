"""Supervised training, DPO and GRPO give TRL's losses and gradients. Run by `make bench`."""

import pytest
import tiny
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import upweight
from upweight.data.records import Group
from upweight.losses.advantages import grpo_advantages
from upweight.losses.offline import OBJECTIVES, offline_loss
from upweight.losses.policy_gradient import grpo_loss
from upweight.losses.preference import dpo_loss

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
        {"input_ids": p + answer, "labels": [-100] * len(p) + answer} for p, (answer,) in groups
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
    ours = offline_loss(OBJECTIVES["nll"], scores.logprobs, scores.mask, torch.ones(2)).total
    assert_same(ours / scores.mask.sum(), policy, theirs, trainer.model)


def test_dpo(tmp_path):
    folders = [tiny.save(tmp_path / str(seed), "llama", seed=seed) for seed in (0, 1)]
    rows = [
        {"prompt": "the film was", "chosen": " very good ", "rejected": " dull "},
        {"prompt": "a plot", "chosen": " is fun ", "rejected": " is not very good and long "},
    ]
    policy, reference = map(policy_of, folders)
    trainer = DPOTrainer(
        folders[0],
        upweight.load_policy(folders[1], dtype="float32", device="cpu", engine="plain").model,
        DPOConfig(str(tmp_path), beta=0.3, **PLAIN),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )
    tokenized = list(trainer.train_dataset)
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(tokenized))

    groups = [Group(r["prompt_ids"], [r["chosen_ids"], r["rejected_ids"]]) for r in tokenized]
    new, old = (each.score(groups).logprobs.sum(-1) for each in (policy, reference))
    ours = dpo_loss(new[0::2], new[1::2], old[0::2], old[1::2], beta=0.3).total / len(rows)
    assert_same(ours, policy, theirs, trainer.model)


@pytest.mark.parametrize("kl_weight", [0.0, 0.1])
def test_grpo(tmp_path, kl_weight):
    folder = tiny.save(tmp_path / "model", "llama")
    config = GRPOConfig(
        str(tmp_path),
        num_generations=4,
        per_device_train_batch_size=4,
        loss_type="dapo",
        beta=kl_weight,
        use_bias_correction_kl=False,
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
    old, reference = (scores.logprobs.detach() + torch.randn(4, 4) for _ in range(2))
    advantages = grpo_advantages(torch.tensor([0.1, 0.9, 0.4, 0.35]))
    ours = grpo_loss(scores.logprobs, old, advantages, scores.mask, 0.2, reference, kl_weight)
    assert 0 < ours.figures["clipped_share"].value < 1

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
    assert_same(ours.total / scores.mask.sum(), policy, theirs, trainer.model)
