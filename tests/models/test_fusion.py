"""The fusion T5: its arithmetic, its published files, and what trains and is saved."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import upweight
from upweight.commands.export import export
from upweight.data.records import Completion, Example, Picture
from upweight.errors import UserError
from upweight.models.build import build_policy
from upweight.models.critic import Critic
from upweight.models.fingerprint import fingerprint
from upweight.models.layers.fusion_t5 import is_fusion_weight
from upweight.models.storage.saving import save_model
from upweight.models.storage.source import ModelSource
from upweight.models.vision import feature_store
from upweight.models.vision.features import VisionModelFeatures
from upweight.runtime.cache import Cache
from upweight.settings.commands import ExportSettings, LoadSettings
from upweight.settings.stored import store_settings
from upweight.settings.train import TrainSettings

TABLE = torch.randn(3, 5, 6, generator=torch.Generator().manual_seed(0))
ROWS = {"7": "2", "8": "0"}


def named(name):
    return Picture(name * 64, name=name)


def asked(policy, *images):
    answer = [Completion("good film")]
    return [policy.codec.group(Example("the plot ?", answer, images=one)) for one in images]


def scores(policy):
    return policy.logprobs(asked(policy, [named("7")], [], [named("8"), named("7")]))


def write_features(folder, table=TABLE, name="vit.pth", rows=ROWS):
    (folder / "name_map.json").write_text(json.dumps(rows))
    if name.endswith(".pth"):
        torch.save(table, folder / name)
    else:
        np.save(folder / name, table.numpy())
    return str(folder / name)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("features"))


@pytest.fixture(scope="module")
def fused(t5, features, tmp_path_factory):
    """A whole checkpoint whose fusion layers matter."""
    folder = tmp_path_factory.mktemp("fused")
    policy = tiny.policy(t5, {"lora_rank": 0}, image_features=features)
    tiny.nudge(policy.model, size=0.2)
    save_model(policy.model, policy.tokenizer, folder)
    return folder


def test_it_computes_the_published_formula_with_torchs_own_attention(fused, features):
    weights = {
        k.removeprefix("encoder."): v for k, v in load_file(fused / "model.safetensors").items()
    }
    published = torch.nn.ModuleDict(
        {
            "image_dense": torch.nn.Linear(6, 32),
            "mha_layer": torch.nn.MultiheadAttention(32, 1, batch_first=True),
            "gate_dense": torch.nn.Linear(64, 32),
        }
    )
    published.load_state_dict({k: v for k, v in weights.items() if is_fusion_weight(k)})
    plain = tiny.transformers.T5ForConditionalGeneration.from_pretrained(fused)
    policy = tiny.policy(fused, image_features=features)
    [(prompt, [answer], *_)] = asked(policy, [])
    text = plain.encoder(torch.tensor([prompt]))[0]
    images = TABLE[2], torch.zeros(5, 6), torch.cat([TABLE[0], TABLE[2]])
    for actual, image in zip(scores(policy), images, strict=True):
        image = published.image_dense(image[None])
        seen = published.mha_layer(text, image, image)[0]
        gate = published.gate_dense(torch.cat([text, seen], -1)).sigmoid()
        output = plain(
            encoder_outputs=((1 - gate) * text + gate * seen,), labels=torch.tensor([answer])
        )
        tiny.assert_close(actual, output.logits[0].log_softmax(-1)[range(len(answer)), answer])


@pytest.mark.parametrize("prefix", ["encoder.", ""])
def test_either_key_layout_loads_from_a_bin_file(fused, features, tmp_path, prefix):
    folder = shutil.copytree(fused, tmp_path / "published")
    weights = {
        prefix + name.removeprefix("encoder.") if is_fusion_weight(name) else name: weight
        for name, weight in load_file(fused / "model.safetensors").items()
    }
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    policy = tiny.policy(folder, image_features=features)
    tiny.assert_close(scores(policy), scores(tiny.policy(fused, image_features=features)))
    save_model(policy.model, policy.tokenizer, tmp_path / "saved")
    assert "encoder.gate_dense.bias" in load_file(tmp_path / "saved" / "model.safetensors")


@pytest.mark.parametrize("lost", ["gate_dense", "image_dense", "_"])
def test_missing_fusion_weights_are_an_error(fused, features, tmp_path, lost):
    file = shutil.copytree(fused, tmp_path / "broken") / "model.safetensors"
    kept = {k: v for k, v in load_file(file).items() if not (is_fusion_weight(k) and lost in k)}
    save_file(kept, file, {"format": "pt"})
    with pytest.raises(UserError, match="lacks"):
        tiny.policy(file.parent, image_features=features)


def test_a_checkpoint_in_shards_is_recognised(fused, features, tmp_path):
    policy = tiny.policy(fused, image_features=features)
    policy.model.save_pretrained(tmp_path, max_shard_size="40KB")
    policy.tokenizer.save_pretrained(tmp_path)
    tiny.assert_close(scores(tiny.policy(tmp_path, image_features=features)), scores(policy))


def test_new_fusion_layers_leave_the_text_model_nearly_as_it_was(t5, features):
    first, second = (tiny.policy(t5, image_features=features) for _ in range(2))
    assert fingerprint(first) == fingerprint(second)
    plain = tiny.policy(t5)
    tiny.assert_close(scores(first), plain.logprobs(asked(plain, [], [], [])), tolerance=0.05)


def test_every_kind_of_feature_file_gives_the_same(fused, features, tmp_path):
    def through(table, name):
        return scores(tiny.policy(fused, image_features=write_features(tmp_path, table, name)))

    tiny.assert_close(through(TABLE.double(), "detr.npy"), through(TABLE, "vit.pth"))
    repeated = TABLE[:, :1].expand(3, 512, 6)
    tiny.assert_close(through(TABLE[:, 0], "resnet.npy"), through(repeated, "clip.npy"))


@pytest.mark.parametrize(
    ("table", "rows", "message"),
    [
        (TABLE, {"7": "3"}, "a row of vit.pth, which has 3"),
        (TABLE, [], "no JSON object"),
        (TABLE, {"7": 0}, "'8' is not in"),
        (TABLE[..., :5], ROWS, "width 6"),
        (TABLE[0, 0], ROWS, "no table"),
        (TABLE * torch.nan, ROWS, "not finite"),
        (Path("code"), ROWS, "more than tensors"),
    ],
)
def test_unusable_features_are_explained(fused, tmp_path, table, rows, message):
    with pytest.raises(UserError, match=message):
        scores(tiny.policy(fused, image_features=write_features(tmp_path, table, rows=rows)))


def test_images_need_features_and_features_need_a_t5(fused, gpt2, features):
    policy = tiny.policy(fused)
    tiny.assert_close(
        policy.logprobs(asked(policy, []))[0],
        scores(tiny.policy(fused, image_features=features))[1],
    )
    with pytest.raises(UserError, match="Name them with --image-features"):
        scores(policy)
    with pytest.raises(UserError, match="is for T5"):
        tiny.policy(gpt2, image_features=features)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("start", ["plain", "fused", "untied"])
def test_lora_everywhere_trains_and_survives_saving_and_merging(
    t5, fused, features, tmp_path, start
):
    base = fused if start == "fused" else t5
    if start == "untied":
        base = tiny.untie_head(tiny.save(tmp_path / "flan", "t5", tie_word_embeddings=False))
    policy = tiny.policy(base, {"lora_rank": 2, "lora_targets": "all"}, image_features=features)
    tiny.nudge(policy.model, size=0.2)
    gradients = tiny.gradients(policy.model, scores(policy))
    assert all(gradient.any() for gradient in gradients.values())
    kind = "lora_B" if start == "fused" else "modules_to_save"
    for layer in ("image_dense", "out_proj", "gate_dense"):
        assert any(layer in name and kind in name for name in gradients)
    assert any("lm_head.lora_B" in name for name in gradients)

    save_model(policy.model, policy.tokenizer, tmp_path / "saved")
    store_settings({"image_features": features}, tmp_path / "saved")
    export(ExportSettings(run=str(tmp_path / "saved"), out=str(tmp_path / "merged"), merge=True))
    for folder in ("saved", "merged"):
        loaded = upweight.load_policy(tmp_path / folder, dtype="float32")
        tiny.assert_close(scores(loaded), scores(policy))


def test_a_text_adapter_cannot_gain_fusion_layers_that_it_would_not_train(t5, features, tmp_path):
    text = tiny.policy(t5, {"lora_rank": 2})
    save_model(text.model, text.tokenizer, tmp_path)
    with pytest.raises(UserError, match="--image-features cannot change"):
        tiny.policy(tmp_path, {}, image_features=features)


def test_a_published_critic_is_imported_saved_and_continued(t5, fused, features, tmp_path):
    def critic_of(model, critic):
        given = {"model": model, "critic": critic, "image_features": features, "dtype": "float32"}
        settings = TrainSettings.parse(
            {"method": "ppo", "data": "-", "out": "-", "reward": "tfidf", **given}
        )
        policy = build_policy(ModelSource.find(settings), settings, settings, settings)
        return policy, Critic.starting_from(policy, settings)

    layers = torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
    published = tiny.policy(fused, image_features=features)
    published.model.v_head = torch.nn.Sequential(*layers)
    torch.save(published.model.state_dict(), tmp_path / "value_function.pth")
    expected = published.model.v_head(published.states(asked(published, [named("7")])).hidden).T

    policy, critic = critic_of(t5, tmp_path / "value_function.pth")
    tiny.assert_close(critic.values(asked(policy, [named("7")])), expected)
    save_model(policy.model, policy.tokenizer, tmp_path / "saved")
    critic.save(tmp_path / "saved")
    policy, critic = critic_of(tmp_path / "saved", "separate")
    tiny.assert_close(critic.values(asked(policy, [named("7")])), expected)
    assert critic_of(t5, "separate")[1].head.state_dict()["v_head.0.weight"].shape == (64, 32)
    with pytest.raises(UserError, match="no two-layer v_head"):
        critic_of(t5, features)


def test_extracted_features_are_kept_by_content_and_model(t5, tmp_path, spy, monkeypatch):
    red = tiny.picture(tmp_path / "red.png", "red")
    extractions = spy(VisionModelFeatures, "_extract")

    def extracted(vision, cache=tmp_path / "cache"):
        settings = LoadSettings(model=t5, image_features=vision)
        policy = build_policy(ModelSource.find(settings), settings, settings, cache=Cache(cache))
        extractions.clear()
        for _ in range(2):
            policy.logprobs(asked(policy, [red], [red]))
        return len(extractions), fingerprint(policy)

    one, other = (tiny.save_vision(tmp_path / str(seed), seed) for seed in (0, 1))
    first, again, changed = extracted(one), extracted(one), extracted(other)
    assert [first[0], again[0], changed[0]] == [1, 0, 1]
    assert first[1] == again[1] != changed[1]
    for file in (tmp_path / "cache").glob("features-v1/*"):
        file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    assert extracted(one)[0] == 1
    monkeypatch.setattr(feature_store, "MEMORY_BYTES", 0)
    monkeypatch.setattr(feature_store, "DISK_BYTES", 0)
    assert extracted(one, tmp_path / "full")[0] == 2
