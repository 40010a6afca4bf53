import json
import shutil

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import upweight
from upweight.errors import UserError
from upweight.models.storage.saving import save_model

GROUPS = tiny.groups((6, 4, 1), (2, 3))
CLASSIFIER = transformers.AutoModelForSequenceClassification


def adapter(base, folder, train=None):
    policy = tiny.policy(base, train or {"lora_rank": 2})
    tiny.nudge(policy.model)
    save_model(policy.model, policy.tokenizer, folder)
    return policy


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loaded_policys_model_is_an_ordinary_transformers_model(tmp_path, dtype):
    trained = adapter(tiny.save(tmp_path / "base", "llama"), tmp_path / "run" / "model")
    policy = upweight.load_policy(tmp_path / "run", dtype=dtype, device="cpu")
    assert not any(weight.requires_grad for weight in policy.model.parameters())
    tolerance = 1e-4 if dtype == "float32" else 0.1
    tiny.assert_close(policy.logprobs(GROUPS), trained.logprobs(GROUPS), tolerance)
    with torch.no_grad():
        tiny.assert_close(tiny.logprobs(policy.model, GROUPS), trained.logprobs(GROUPS), tolerance)
    assert policy.model.generate(torch.tensor([[3, 4]]), max_new_tokens=1).shape == (1, 3)


def test_logprobs_take_arrays_tensors_and_empty_answers(tmp_path):
    policy = tiny.policy(tiny.save(tmp_path))
    for kind in (np.array, torch.tensor, tuple):
        groups = [(kind(prompt), list(map(kind, answers))) for prompt, answers, *_ in GROUPS]
        tiny.assert_close(policy.logprobs(groups), policy.logprobs(GROUPS))
    assert list(map(len, policy.logprobs([([3], [[], [4, 5]]), ([6], [])]))) == [0, 2]
    assert policy.logprobs([]) == []


@pytest.mark.parametrize(
    ("group", "temperature", "message"),
    [
        (([], [[3]]), 1, "at least one token"),
        (([3], [[24]]), 1, "between 0 and 23"),
        (([-1], [[3]]), 1, "between 0 and 23"),
        (([3] * 100, [[4] * 30]), 1, "128 positions"),
        (([3], [[4]]), 0, "temperature"),
    ],
)
def test_logprobs_refuse_what_the_model_cannot_score(tmp_path, group, temperature, message):
    with pytest.raises(UserError, match=message):
        tiny.policy(tiny.save(tmp_path)).logprobs([group], temperature)


@pytest.mark.parametrize(
    ("architecture", "asked", "held"),
    [
        ("gpt2", (512, 128), (64, 64)),
        ("gpt2", (512, 8), (120, 8)),
        ("gpt2", (8, 512), (8, 120)),
        ("bart", (512, 100), (128, 100)),
        ("t5", (512, 512), (512, 512)),
    ],
)
def test_token_limits_are_held_to_the_models_positions(tmp_path, architecture, asked, held):
    folder = tiny.save(tmp_path, architecture)
    policy = tiny.policy(folder, max_prompt_tokens=asked[0], max_completion_tokens=asked[1])
    limits = policy.codec.settings
    assert (limits.max_prompt_tokens, limits.max_completion_tokens) == held
    assert policy.logprobs(tiny.groups(held))[0].isfinite().all()


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
def test_a_model_without_a_tokenizer_takes_a_separate_one(tmp_path, architecture):
    tiny.save(tmp_path / "model", architecture)
    for file in (tmp_path / "model").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="--tokenizer"):
        tiny.policy(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "words")
    policy = tiny.policy(tmp_path / "model", tokenizer=tmp_path / "words")
    assert policy.tokenizer.get_vocab() == tiny.VOCABULARY


@pytest.mark.parametrize("name", ["absent", "empty", "file.gguf"])
def test_an_unknown_model_is_named(tmp_path, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file.gguf").write_text("text")
    problem = "There is no model folder" if name == "absent" else "Cannot load the model"
    with pytest.raises(UserError, match=f"{problem} .*{name}"):
        tiny.policy(tmp_path / name)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_file_is_a_users_error(tmp_path, file):
    tiny.save(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:100])
    with pytest.raises(UserError, match="Cannot load"):
        tiny.policy(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("bert", {"auto": transformers.AutoModelForMaskedLM}, "left to right"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "left to right"),
        ("gpt2", {"auto": CLASSIFIER}, "is a classifier"),  # Its tied head lacks no weight.
        ("llama", {"auto": transformers.AutoModel}, r"lacks weights .* lm_head"),
    ],
)
def test_the_wrong_kind_of_model_is_refused(tmp_path, architecture, options, message):
    with pytest.raises(UserError, match=message):
        tiny.policy(tiny.save(tmp_path, architecture, **options))


@pytest.mark.parametrize(
    ("config", "auto", "message"),
    [
        (peft.LoraConfig(task_type="SEQ_CLS"), CLASSIFIER, "is a classifier"),
        (
            peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
            transformers.AutoModelForCausalLM,
            "such as LoRA",
        ),
    ],
)
def test_the_wrong_kind_of_adapter_is_refused(tmp_path, config, auto, message):
    base = auto.from_pretrained(tiny.save(tmp_path / "base", "llama"))
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match=message):
        tiny.policy(tmp_path / "adapter")


@pytest.mark.parametrize("options", [{"intermediate_size": 48}, {"num_hidden_layers": 1}])
def test_an_adapter_on_another_base_is_refused(tmp_path, options):
    adapter(tiny.save(tmp_path / "base", "llama"), tmp_path / "adapter")
    other = tiny.save(tmp_path / "other", "llama", **options)
    with pytest.raises(UserError, match="does not fit"):
        tiny.policy(tmp_path / "adapter", base_model=other)


def test_an_adapter_that_lacks_a_weight_is_refused(tmp_path):
    adapter(tiny.save(tmp_path / "base"), tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file(dict(list(load_file(file).items())[1:]), file)
    with pytest.raises(UserError, match="does not fit"):
        tiny.policy(tmp_path / "adapter")


def test_an_adapter_remembers_the_base_that_replaced_its_own(tmp_path):
    first = adapter(tiny.save(tmp_path / "base"), tmp_path / "first")
    shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(UserError, match="--base-model"):
        tiny.policy(tmp_path / "first")
    second = tiny.policy(tmp_path / "first", {}, base_model=tmp_path / "moved")
    save_model(second.model, second.tokenizer, tmp_path / "second")
    tiny.assert_close(tiny.policy(tmp_path / "second").logprobs(GROUPS), first.logprobs(GROUPS))
    with pytest.raises(UserError, match="is for adapters"):
        tiny.policy(tmp_path / "moved", base_model=tmp_path / "moved")


def test_runs_without_one_model_say_what_to_do(tmp_path):
    (tmp_path / "stages" / "sft" / "model").mkdir(parents=True)
    with pytest.raises(UserError, match=r"several runs.*sft"):
        tiny.policy(tmp_path / "stages")
    (tmp_path / "config.yaml").touch()
    with pytest.raises(UserError, match="--resume"):
        tiny.policy(tmp_path)


def test_an_unavailable_device_is_named(tmp_path):
    with pytest.raises(UserError, match="--device cuda:99"):
        tiny.policy(tiny.save(tmp_path), device="cuda:99")


def test_a_checkpoint_with_contradictory_decoding_options_can_be_saved(tmp_path):
    """transformers loads sampling options without do_sample, but refuses to write them."""
    tiny.save(tmp_path / "base")
    options = {"temperature": 0.6, "top_p": 0.9, "eos_token_id": [0, 5]}
    (tmp_path / "base" / "generation_config.json").write_text(json.dumps(options))
    trained = adapter(tmp_path / "base", tmp_path / "saved", {"lora_rank": 0})
    saved = tiny.policy(tmp_path / "saved")
    tiny.assert_close(saved.logprobs(GROUPS), trained.logprobs(GROUPS))
    assert saved.codec.stop_ids == {0, 5}
    assert saved.model.generation_config.temperature == 0.6


def test_transformers_swaps_in_no_hub_kernels(llama, spy):
    swaps = spy(transformers.modeling_utils, "kernelize")
    assert not tiny.policy(llama, {}).model.use_kernels
    assert not swaps
