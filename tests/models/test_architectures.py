"""Models that are each odd in their own way."""

import pytest
import tiny
import torch
import transformers

from upweight.engine.sampler import SamplingParams
from upweight.errors import UserError
from upweight.models.critic import Critic
from upweight.models.storage.saving import save_model

LLAMA, BART = tiny.ARCHITECTURES["llama"], tiny.ARCHITECTURES["bart"]
TEXT = {**LLAMA, "vocab_size": 24, "pad_token_id": 0, "eos_token_id": 0, "bos_token_id": 1}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = {**SMALL, "intermediate_size": 16, "image_size": 8, "patch_size": 4}
ODD = {
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "granite": {**LLAMA, "logits_scaling": 3.0},
    "opt": {**SMALL, "ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.2},  # a narrow head
    "phi": {**SMALL, "intermediate_size": 64},  # a head with a bias
    "mpt": {**SMALL, "initializer_range": 0.2},  # ALiBi
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2},  # ignores the attention mask
    "marian": {**BART, "decoder_vocab_size": 24},  # does not save its position table
    "t5gemma": {"encoder": TEXT, "decoder": TEXT},  # names no start token
}
GROUPS = tiny.groups((6, 4, 1), (2, 3))


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "ARCHITECTURES", tiny.ARCHITECTURES | ODD)
    return lambda architecture, **options: tiny.save(tmp_path / "base", architecture, **options)


def assert_samples_as_it_scores(policy):
    prompts = [[5, 0, 7, 8, 9], [6], [10, 11], [12, 13]]
    drawn = policy.sample(
        prompts, [(place,) for place in range(4)], SamplingParams(3, 1.0, samples=2)
    )
    groups = [(p, [one.ids for one in rows]) for p, rows in zip(prompts, drawn, strict=True)]
    sampled = [torch.tensor(one.logprobs) for rows in drawn for one in rows]
    tiny.assert_close(sampled, policy.logprobs(groups))


@pytest.mark.parametrize("architecture", ODD)
def test_it_scores_trains_and_samples(save, architecture):
    policy = tiny.policy(save(architecture), {"lora_rank": 2, "activation_checkpointing": True})
    tiny.nudge(policy.model)
    logprobs = policy.logprobs(GROUPS)
    tiny.assert_close(logprobs, tiny.logprobs(policy.model, GROUPS))
    assert all(gradient.any() for gradient in tiny.gradients(policy.model, logprobs).values())
    assert_samples_as_it_scores(policy)
    assert Critic(policy, shared=True).values(GROUPS).shape == (3, 4)


def test_a_decoder_that_counts_padding_as_positions_is_never_padded(save):
    assert_samples_as_it_scores(tiny.policy(save("bart", auto=transformers.AutoModelForCausalLM)))


@pytest.mark.parametrize("architecture", ["gemma3", "phi", "marian"])
def test_all_weights_and_an_added_token_survive_saving(save, tmp_path, architecture):
    policy = tiny.policy(save(architecture), {"lora_rank": 0, "add_tokens": "<new>"})
    tiny.nudge(policy.model)
    save_model(policy.model, policy.tokenizer, tmp_path / "saved")
    groups = [([3, 24], [[24, 4]])]
    tiny.assert_close(tiny.policy(tmp_path / "saved").logprobs(groups), policy.logprobs(groups))


def test_two_vocabularies_cannot_grow(save):
    with pytest.raises(UserError, match="--add-tokens"):
        tiny.policy(save("t5gemma"), {"add_tokens": "<new>"})
