import pytest
import tiny
import torch
import transformers

from upweight.errors import UserError
from upweight.models.critic import Critic
from upweight.models.layers.value_head import HEAD_FILE, MARKER_FILE
from upweight.models.storage.saving import save_model
from upweight.settings.train import TrainSettings

GROUPS = tiny.groups((6, 5, 1), (2, 3))


def begin(model, critic="shared", rank=2):
    given = {"method": "ppo", "data": "data.jsonl", "out": "run", "reward": "length"}
    chosen = {"model": model, "critic": critic, "lora_rank": rank}
    settings = TrainSettings.parse(given | chosen | {"dtype": "float32", "device": "cpu"})
    policy = tiny.policy(model, {"lora_rank": rank})
    return policy, Critic.starting_from(policy, settings)


def save_trained(policy, critic, folder):
    for seed, part in enumerate([policy.model, critic.backbone.model, critic.head]):
        tiny.nudge(part, seed)
    save_model(policy.model, policy.tokenizer, folder)
    critic.save(folder)


@pytest.mark.parametrize("kind", ["shared", "separate"])
@pytest.mark.parametrize(("architecture", "rank"), [("gpt2", 2), ("t5", 0)])
def test_a_critic_starts_at_zero_and_continues_as_saved(tmp_path, architecture, rank, kind):
    policy, critic = begin(tiny.save(tmp_path / "base", architecture), kind, rank)
    assert not critic.values(GROUPS).any()
    assert not set(critic.parameters().values()) & set(policy.model.parameters())
    assert (len(critic.parameters()) == 2) == (kind == "shared")
    save_trained(policy, critic, tmp_path / "run" / "model")
    values = critic.values(GROUPS)
    assert (values != 0).sum(1).tolist() == [5, 1, 3]
    gradients = torch.autograd.grad(values.sum(), list(critic.parameters().values()))
    assert all(gradient.any() for gradient in gradients)
    tiny.assert_close(begin(tmp_path / "run", kind, rank)[1].values(GROUPS), values)


def test_a_critic_may_start_from_a_reward_models_trunk(tmp_path):
    scorer = tiny.save(tmp_path / "scorer", auto=transformers.AutoModelForSequenceClassification)
    _, critic = begin(tiny.save(tmp_path / "base", "llama"), scorer)
    assert critic.backbone.model.config.model_type == "gpt2"
    assert critic.values(GROUPS).shape == (3, 5)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (HEAD_FILE, None, "value head"),
        (HEAD_FILE, "cut short", "value head"),
        (MARKER_FILE, '{"format_version": 2}', "newer upweight"),
    ],
)
def test_a_head_that_cannot_be_read_is_an_error(tmp_path, file, content, message):
    save_trained(*begin(tiny.save(tmp_path / "base")), tmp_path / "saved")
    (tmp_path / "saved" / file).unlink()
    if content:
        (tmp_path / "saved" / file).write_text(content)
    with pytest.raises(UserError, match=message):
        begin(tmp_path / "saved")
