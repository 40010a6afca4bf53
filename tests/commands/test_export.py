import json
import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import upweight
from upweight.commands.export import export
from upweight.errors import UserError
from upweight.models.critic import Critic
from upweight.models.layers.value_head import HEAD_FILE
from upweight.models.scorer import build_scorer
from upweight.models.storage.saving import save_model
from upweight.models.storage.source import ModelSource
from upweight.rewards.encoding import classifier_logits
from upweight.settings.commands import ExportSettings
from upweight.settings.stored import store_settings, stored_settings
from upweight.settings.train import TrainSettings

GROUPS = tiny.groups((6, 5, 1), (2, 3))
MERGE_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.1}  # on a token's log-prob


def finish_run(run, base, train=None, **settings):
    policy = tiny.policy(base, train or {"lora_rank": 2}, **settings)
    tiny.nudge(policy.model)
    save_model(policy.model, policy.tokenizer, run / "model")
    store_settings({"prompt_template": "? {prompt} :", **settings}, run / "model")
    return policy


def exported(run, **options):
    return export(ExportSettings(run=run, out=run.parent / "out", **options))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def assert_merged(out, policy, dtype="float32", groups=GROUPS):
    assert not (out / "adapter_config.json").exists()
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    stored = {weight.dtype for weight in load_file(out / "model.safetensors").values()}
    assert stored == {getattr(torch, dtype)}
    expected, tolerance = policy.logprobs(groups), MERGE_TOLERANCE[dtype]
    alone = getattr(transformers, type(policy.model.get_base_model()).__name__).from_pretrained(out)
    tiny.assert_close(tiny.logprobs(alone, groups), expected, tolerance)
    again = upweight.load_policy(out, dtype="float32", device="cpu")
    tiny.assert_close(again.logprobs(groups), expected, tolerance)
    assert again.codec.settings.prompt_template == "? {prompt} :"


@pytest.mark.parametrize(("rank", "merge"), [(2, False), (0, False), (0, True)])
def test_with_nothing_to_merge_the_model_is_copied(tmp_path, rank, merge):
    finish_run(tmp_path / "run", tiny.save(tmp_path / "base"), {"lora_rank": rank})
    assert contents(exported(tmp_path / "run", merge=merge)) == contents(tmp_path / "run/model")


@pytest.mark.parametrize(
    ("architecture", "quantize", "dtype"),
    [
        ("gpt2", "none", "float32"),
        ("llama", "none", "bfloat16"),
        ("t5", "none", "float32"),
        ("gpt2", "nf4", "float32"),
        ("llama", "nf4", "float32"),
        ("llama", "fp4", "bfloat16"),
    ],
)
def test_a_merged_model_matches_its_adapter(tmp_path, architecture, quantize, dtype):
    base = tiny.save(tmp_path / "base", architecture)
    policy = finish_run(tmp_path / "run", base, quantize=quantize)
    out = exported(tmp_path / "run", merge=True, dtype=dtype)
    assert_merged(out, policy, dtype)
    assert stored_settings(str(out))["quantize"] == "none"


def test_a_base_stored_in_4_bits_is_expanded_too(tmp_path):
    quantized = tiny.policy(tiny.save(tmp_path / "whole", "llama"), quantize="nf4")
    save_model(quantized.model, quantized.tokenizer, tmp_path / "base")
    policy = finish_run(tmp_path / "run", tmp_path / "base")
    assert_merged(exported(tmp_path / "run", merge=True), policy)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_added_tokens_are_merged(tmp_path, architecture):
    base = tiny.save(tmp_path / "base", architecture)
    policy = finish_run(tmp_path / "run", base, {"add_tokens": "<new>"})
    assert_merged(exported(tmp_path / "run", merge=True), policy, groups=[([24, 3], [[24, 4]])])


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("gpt2", {}), ("bert", {"add_tokens": "<new>"}), ("llama", {"quantize": "nf4"})],
)
def test_a_merged_reward_model_gives_the_same_scores(tmp_path, architecture, options):
    base = tiny.save(tmp_path / "base", architecture, auto=transformers.AutoModel)
    given = {"method": "reward_model", "data": "data.jsonl", "out": "run", "model": base}
    settings = TrainSettings.parse(given | {"dtype": "float32", **options})
    scorer = build_scorer(ModelSource.find(settings), settings, regression=True)
    tiny.nudge(scorer.model)
    save_model(scorer.model, scorer.tokenizer, tmp_path / "run" / "model")
    scorer.model.config.save_pretrained(tmp_path / "run" / "model")
    store_settings(settings, tmp_path / "run" / "model")
    out = exported(tmp_path / "run", merge=True)
    merged = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    rows = [{"input_ids": [3, len(scorer.tokenizer) - 1, 5]}, {"input_ids": [6, 0]}]
    tiny.assert_close(*(classifier_logits(model, rows) for model in (merged, scorer.model)))
    assert merged.config.problem_type == "regression"


@pytest.mark.parametrize("shared", [True, False])
def test_the_critic_comes_along(tmp_path, shared):
    policy = finish_run(tmp_path / "run", tiny.save(tmp_path / "base"))
    Critic(policy, shared).save(tmp_path / "run" / "model")
    out = exported(tmp_path / "run", merge=True)
    assert ((out if shared else out / "critic") / HEAD_FILE).is_file()


@pytest.mark.parametrize("merge", [True, False])
def test_a_base_that_moved_is_named_in_the_export(tmp_path, merge):
    policy = finish_run(tmp_path / "run", tiny.save(tmp_path / "base"))
    shutil.move(tmp_path / "base", tmp_path / "moved")
    out = exported(tmp_path / "run", merge=merge, base_model=tmp_path / "moved")
    tiny.assert_close(tiny.policy(out).logprobs(GROUPS), policy.logprobs(GROUPS))


def test_nothing_is_overwritten(tmp_path):
    run = tmp_path / "run"
    finish_run(run, tiny.save(tmp_path / "base"))
    before = contents(run / "model")
    for out, message in [(tmp_path / "base", "already exists"), (run / "model/copy", "inside")]:
        with pytest.raises(UserError, match=message):
            export(ExportSettings(run=run, out=out))
    with pytest.raises(UserError, match="There is no model folder"):
        exported(tmp_path / "absent")
    assert contents(run / "model") == before
    assert not (tmp_path / "out").exists()
