"""On the same samples, PPO moves the policy and the critic as TRL's last PPO trainer does."""

import json
from statistics import fmean
from unittest.mock import patch

import ours
import peer_trl_ppo
import pytest
import tiny
import torch
import work
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM

import upweight
from upweight.engine.sampler import Sampler
from upweight.models.decoder import Decoder

PROMPTS = ["the film was", "a plot", "good", "is the film very long ?"]
EPOCHS, TOKENS, LEARNING_RATE = 3, 6, 0.1


def trl_training(folder, out):
    """The trainer after one rollout, and each prompt's answer in it."""
    config = peer_trl_ppo.ppo_config(
        EPOCHS,
        TOKENS,
        output_dir=str(out),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    tokenizer, answers = tiny.tokenizer(), []
    prompts = tokenizer(PROMPTS)["input_ids"]
    trainer = peer_trl_ppo.ppo_trainer(
        config,
        tokenizer,
        AutoModelForCausalLM.from_pretrained(folder),
        peer_trl_ppo.Critic(AutoModel.from_pretrained(folder)),
        peer_trl_ppo.FunctionReward(TOKENS, lambda ids: answers.extend(ids.tolist())),
        prompts,
    )
    trainer.train()
    return trainer, dict(zip(map(tuple, prompts), answers, strict=True))


def test_ppo(tmp_path):
    folder = tiny.save(tmp_path / "model", "llama")
    trainer, answers = trl_training(folder, tmp_path / "trl")

    begin, draw, wanted = Sampler.begin, Sampler.draw, []

    def noting_answers(sampler, rows, vocabulary):
        wanted.extend(answers[tuple(sampler.prompts[row])] for row in rows)
        return begin(sampler, rows, vocabulary)

    def with_same_tokens(sampler, draws, *args):
        tokens = torch.tensor(wanted)[:, int(draws.counts[0]) + 1]
        with patch("upweight.engine.sampler.draw_in_blocks", return_value=tokens):
            draw(sampler, draws, *args)

    data = tmp_path / "prompts.csv"
    data.write_text("\n".join(["prompt", *PROMPTS]))
    with (
        patch.object(Sampler, "begin", noting_answers),
        patch.object(Sampler, "draw", with_same_tokens),
        patch.object(Decoder, "has_ended", return_value=False),
    ):
        run = upweight.train(
            **ours.METHODS["ppo"],
            model=folder,
            data=data,
            out=tmp_path / "run",
            reward=work.id_reward,
            val="none",
            test="none",
            steps=EPOCHS,
            rollout_epochs=EPOCHS,
            batch_size=len(PROMPTS),
            rollout_size=len(PROMPTS),
            max_completion_tokens=TOKENS,
            lora_rank=0,
            optimizer="sgd",
            lr=LEARNING_RATE,
            schedule="constant",
            dtype="float32",
            device="cpu",
        )

    updates = list(map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines()))
    assert updates[-1]["clipped_share"] > 0
    for name in ("loss/policy", "loss/value"):
        theirs = trainer.state.log_history[0][f"{name}_avg"]
        assert fmean(update[name] for update in updates) == pytest.approx(theirs, rel=1e-3)
    policy = load_file(run.model / "model.safetensors")
    head = load_file(run.model / "critic" / "value_head.safetensors")
    tiny.assert_close(policy, dict(trainer.policy_model.state_dict()))
    tiny.assert_close(head, dict(trainer.value_model.head.state_dict(prefix="v_head.0.")))
