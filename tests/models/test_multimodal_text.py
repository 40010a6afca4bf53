"""Multimodal checkpoints on text alone."""

import json
from copy import deepcopy
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers

from upweight.commands.export import export
from upweight.data.records import Completion, Example
from upweight.engine.causal import CausalEngine
from upweight.engine.choice import FAST_ON_TEXT, engine_for
from upweight.engine.sampler import SamplingParams
from upweight.errors import UserError
from upweight.models.build import build_policy
from upweight.models.layers.adapters import trainable
from upweight.models.storage import source
from upweight.models.storage.saving import save_policy
from upweight.settings.commands import ExportSettings, LoadSettings
from upweight.settings.model import AdapterSettings

TEXT = tiny.ARCHITECTURES["llama"] | {"vocab_size": 24, "eos_token_id": 0, "pad_token_id": 0}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "patch_size": 4}
TOWER |= {"num_attention_heads": 2, "image_size": 8}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "intermediate_size_mlp": 32}
PROJECTOR = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
FAMILIES = {
    "qwen3_5": {
        "text_config": TEXT | LINEAR,
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": 32, "num_position_embeddings": 4},
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": TOWER | {"model_type": "pixtral"},
    },
    "llama4": {"text_config": TEXT | EXPERTS, "vision_config": TOWER | PROJECTOR},
}
GEMMA = {"vocab_size": 24, "pad_token_id": 0, "final_logit_softcapping": 2.0}
PLACEHOLDERS = {"image_token_id": 3, "video_token_id": 4, "audio_token_id": 5}
PACKED = {
    # Gemma 3's wrapper ignores the cap, and Gemma 4's applies it.
    "gemma3": {"text_config": tiny.ARCHITECTURES["gemma3_text"] | GEMMA, "vision_config": TOWER},
    "gemma4": {"text_config": tiny.ARCHITECTURES["gemma4_text"] | GEMMA, **PLACEHOLDERS},
    "gemma4_unified": {"text_config": tiny.ARCHITECTURES["gemma4_unified_text"] | GEMMA}
    | PLACEHOLDERS,
    "mistral3": FAMILIES["mistral3"]
    | {"text_config": TEXT | tiny.ARCHITECTURES["ministral3"] | {"model_type": "ministral3"}},
    "llava": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER},
}
GROUPS = tiny.groups((6, 4, 1), (2, 3))
WHOLE = transformers.AutoModelForImageTextToText


def save(folder, family, families=FAMILIES):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **deepcopy(families[family]))
    WHOLE.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def without_torchvision(monkeypatch):
    def fail(*_, **__):
        raise ImportError("\nThis processor requires the Torchvision library.")

    monkeypatch.setattr(source.AutoProcessor, "from_pretrained", fail)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_whole_model_loads_and_only_its_text_part_trains(tmp_path, family):
    folder = save(tmp_path / "base", family)
    policy = tiny.policy(folder, {"lora_rank": 2})
    assert all("language_model" in name for name in trainable(policy.model))
    tiny.nudge(policy.model)
    logprobs = policy.logprobs(GROUPS)
    assert all(gradient.any() for gradient in tiny.gradients(policy.model, logprobs).values())
    assert [states.shape for _, states in policy.prompt_states([[3, 4, 5]])] == [(3, 32)]

    save_policy(policy.model, policy.codec, adapter := tmp_path / "adapter")
    merged = export(ExportSettings(run=adapter, out=tmp_path / "merged", merge=True))
    merged = WHOLE.from_pretrained(merged)
    for model in (peft.PeftModel.from_pretrained(WHOLE.from_pretrained(folder), adapter), merged):
        tiny.assert_close(tiny.logprobs(model, GROUPS), logprobs)
    [[rollout], _] = policy.sample([[3, 4], [5, 6, 7]], [(0,), (1,)], SamplingParams(4))
    assert rollout.ids == merged.generate(torch.tensor([[3, 4]]), max_new_tokens=4)[0, 2:].tolist()


@pytest.mark.parametrize("family", [*sorted(FAST_ON_TEXT), "llava"])
def test_packed_text_gets_the_whole_models_numbers(tmp_path, family):
    folder, groups = save(tmp_path, family, PACKED), tiny.groups((9, 7, 1, 3), (1, 6))
    groups[0].prompt[1:4] = PLACEHOLDERS.values()
    for train in ({"lora_rank": 0}, {"lora_rank": 2}):
        policy = tiny.policy(folder, train | {"activation_checkpointing": True})
        plain = tiny.policy(folder, train, engine="plain")
        assert isinstance(engine_for(policy.engine), CausalEngine)
        tiny.nudge(policy.model)
        tiny.nudge(plain.model)
        ours, own = policy.logprobs(groups), tiny.logprobs(plain.model, groups)
        tiny.assert_close(ours, own)
        tiny.assert_close(tiny.gradients(policy.model, ours), tiny.gradients(plain.model, own))
    static = tiny.policy(folder, train, engine="static")
    tiny.nudge(static.model)
    request = [group.prompt for group in groups], [(0,), (1,)], SamplingParams(7, 1.5, samples=2)
    drawn = [[s.ids for row in p.sample(*request) for s in row] for p in (policy, plain, static)]
    assert static.decoder.static
    assert drawn[0] == drawn[1] == drawn[2]


def resumed(folder, shapes, **train):
    settings = LoadSettings.parse({"model": folder, "dtype": "float32", "device": "cpu"})
    found = source.ModelSource.find(settings)
    return build_policy(found, settings, settings, AdapterSettings.parse(train), resumed=shapes)


def test_a_checkpoint_of_the_text_only_class_resumes_with_its_own_weights(tmp_path):
    folder = save(tmp_path, "qwen3_5")
    for kind in (transformers.AutoModelForCausalLM, WHOLE):
        shapes = {name: w.shape for name, w in kind.from_pretrained(folder).named_parameters()}
        assert trainable(resumed(folder, shapes, lora_rank=0).model).keys() == shapes.keys()


def test_an_adapter_of_the_text_only_class_still_loads(tmp_path):
    shapes = {"base_model.model.model.layers.1.self_attn.q_proj.lora_A.default.weight": (16, 32)}
    policy = resumed(save(tmp_path / "base", "qwen3_5"), shapes)
    assert type(policy.model.get_base_model()).__name__ == "Qwen3_5ForCausalLM"
    tiny.nudge(policy.model)
    save_policy(policy.model, policy.codec, tmp_path / "adapter")
    tiny.assert_close(tiny.policy(tmp_path / "adapter").logprobs(GROUPS), policy.logprobs(GROUPS))


def test_text_is_the_same_without_torchvision_and_images_ask_for_it(tmp_path, monkeypatch):
    folder = tiny.save_vlm(tmp_path / "base", "gemma3")
    chat = Example([{"role": "user", "content": "the <boi> film"}], [Completion("good <image>")])
    full = tiny.policy(folder, {})
    with monkeypatch.context() as patch:
        without_torchvision(patch)
        text_only = tiny.policy(folder, {})
    group = text_only.codec.group(chat)
    assert group == full.codec.group(chat)
    assert trainable(text_only.model).keys() == trainable(full.model).keys()
    tiny.assert_close(text_only.logprobs([group]), full.logprobs([group]), tolerance=0)

    seen = Example("the film", images=[tiny.picture(tmp_path / "red.png", "red")])
    with pytest.raises(UserError, match=r"upweight\[vision\]"):
        text_only.codec.prompt_ids(seen)
    save_policy(text_only.model, text_only.codec, tmp_path / "saved")
    later = tiny.policy(tmp_path / "saved")
    assert later.codec.prompt_ids(seen) == full.codec.prompt_ids(seen)


@pytest.mark.parametrize(
    ("family", "processor", "pixels"),
    [("qwen3_5", "Qwen3VL", "Qwen2VL"), ("mistral3", "Pixtral", "Pixtral")],
)
def test_the_processors_own_chat_template_is_used(tmp_path, family, processor, pixels):
    """These processors need torchvision, so this holds with and without it."""
    folder, words = save(tmp_path, family), tiny.tokenizer()
    words.add_tokens(["[IMG]", "<|image_pad|>"], special_tokens=True)
    words.save_pretrained(folder)
    names = {"processor_class": f"{processor}Processor"}
    names |= {"image_processor_type": f"{pixels}ImageProcessor"}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(names))
    template = "{% for turn in messages %}{{ turn.content[0].text }} ? {% endfor %}"
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": template}))
    chat = Example([{"role": "user", "content": "the film"}])
    assert tiny.policy(folder).codec.prompt_text(chat) == "the film ? "
