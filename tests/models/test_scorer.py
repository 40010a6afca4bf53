import pytest
import tiny
import torch
import transformers

from upweight.errors import UserError
from upweight.models.layers.adapters import trainable
from upweight.models.scorer import build_scorer
from upweight.models.storage.saving import save_model
from upweight.models.storage.source import ModelSource
from upweight.rewards.encoding import classifier_logits
from upweight.settings.train import TrainSettings

ROWS = [{"input_ids": [3, 4, 5, 0]}, {"input_ids": [6, 0]}]


def scorer(model, seed=0, **options):
    given = {"method": "reward_model", "data": "data.jsonl", "out": "run", "model": model}
    settings = TrainSettings.parse(given | {"dtype": "float32", "device": "cpu"} | options)
    torch.manual_seed(seed)
    return build_scorer(ModelSource.find(settings), settings, regression=False)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("gpt2", {}),
        ("bert", {"lora_rank": 0}),
        ("bert", {"quantize": "nf4"}),
        ("t5", {}),
        ("bart", {"quantize": "nf4"}),
    ],
)
def test_whatever_starts_at_random_is_trained_and_saved(tmp_path, architecture, options):
    auto = transformers.AutoModelForMaskedLM if architecture == "bert" else None
    trained = scorer(tiny.save(tmp_path / "base", architecture, auto=auto), **options)
    tiny.nudge(trained.model)
    save_model(trained.model, trained.tokenizer, tmp_path / "saved")
    again = scorer(tmp_path / "saved", seed=1, **options)
    logits = classifier_logits(trained.model, ROWS)
    assert logits.shape == (2, 1)
    tiny.assert_close(classifier_logits(again.model, ROWS), logits)
    assert trainable(again.model).keys() == trainable(trained.model).keys()


def test_a_reward_model_continues_a_policys_adapter(tmp_path):
    policy = tiny.policy(tiny.save(tmp_path / "base", "llama"), {"lora_rank": 2})
    tiny.nudge(policy.model)
    save_model(policy.model, policy.tokenizer, tmp_path / "sft")
    trained = scorer(tmp_path / "sft")
    ids = torch.tensor([ROWS[0]["input_ids"]])
    tiny.assert_close(*(one.model.get_base_model().model(ids)[0] for one in (trained, policy)))
    assert any("score" in name for name in trainable(trained.model))
    tiny.nudge(trained.model)
    save_model(trained.model, trained.tokenizer, tmp_path / "saved")
    again = scorer(tmp_path / "saved", seed=1)
    tiny.assert_close(*(classifier_logits(one.model, ROWS) for one in (again, trained)))


def test_only_the_head_may_be_new(tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    tiny.save(tmp_path, "bert", auto=classifier, num_labels=3)
    assert classifier_logits(scorer(tmp_path).model, ROWS).shape == (2, 1)
    config = transformers.AutoConfig.from_pretrained(tmp_path, vocab_size=30)
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="word_embeddings"):
        scorer(tmp_path)
