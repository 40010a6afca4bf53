"""What other programs find in an exported model."""

import json
import os
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from using import SMALL

from upweight.models.storage.compatibility import keep_unloaded_weights
from upweight.models.storage.saving import save_weights

TRAIN = f"train --method sft --data logs.jsonl --steps 1 --val none --test none {SMALL} --out run"
SCALING = {"rope_type": "linear", "factor": 2.0}
DRAFT = {"mtp.fc.weight": torch.arange(6.0).view(2, 3), "model.layers.9.up.weight": torch.ones(2)}


def config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def published(folder, architecture="llama", **overrides):
    """A model as its makers store it: with the older rotary keys, and with a draft head."""
    tiny.save(folder, architecture, **overrides)
    older = config(folder) | {"rope_theta": 777.0, "rope_scaling": SCALING}
    del older["rope_parameters"]
    Path(folder, "config.json").write_text(json.dumps(older | {"mtp_num_hidden_layers": 1}))
    file = Path(folder, "model.safetensors")
    save_file(load_file(file) | DRAFT, file, {"format": "pt"})
    return file


def with_sentencepiece(folder):
    texts = (f"the film {n} was {word}" for n in range(50) for word in tiny.WORDS.split())
    with Path(folder, "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=texts,
            model_writer=file,
            vocab_size=50,
            model_type="bpe",
            minloglevel=2,
        )
    return Path(folder, "tokenizer.model").read_bytes()


@pytest.mark.parametrize(("architecture", "rank"), [("llama", 2), ("llama", 0), ("qwen3_moe", 2)])
def test_an_export_keeps_what_its_base_had(shell, architecture, rank):
    base = load_file(published("base", architecture, tie_word_embeddings=True))
    pieces = with_sentencepiece("base")
    shell(f"{TRAIN} --model base --lora-rank {rank} --add-tokens <new>")
    shell("export run --merge --out merged")
    for folder in ("merged", "run/model")[: 1 if rank else 2]:
        saved, weights = config(folder), load_file(f"{folder}/model.safetensors")
        assert (saved["rope_theta"], saved["rope_scaling"]) == (777, SCALING)
        assert saved["rope_parameters"] == SCALING | {"rope_theta": 777}
        assert weights.keys() == base.keys() and saved["mtp_num_hidden_layers"] == 1
        assert all(torch.equal(weights[name], value) for name, value in DRAFT.items())
        assert Path(folder, "tokenizer.model").read_bytes() == pieces
        assert json.loads(Path(folder, "added_tokens.json").read_text()) == {"<new>": 24}
    groups = [([24, 3, 5], [[24, 4]])]
    tiny.assert_close(*(tiny.policy(name).logprobs(groups) for name in ("merged", "run")))


@pytest.mark.parametrize("is_own", [True, False])
def test_sentencepieces_file_comes_only_with_its_vocabulary(shell, is_own):
    tiny.save("base", "llama")
    with_sentencepiece("base")
    tiny.policy("base", {"lora_rank": 2}).model.save_pretrained("adapter")
    tiny.tokenizer().save_pretrained("adapter")
    if not is_own:
        file = Path("adapter/tokenizer.json")
        file.write_text(file.read_text().replace('"film"', '"movie"'))
    shell("export adapter --merge --out merged")
    assert Path("merged/tokenizer.model").exists() == is_own


def test_a_draft_head_that_cannot_be_kept_is_no_longer_named(tmp_path):
    published(tmp_path / "base")
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    save_weights(scorer, tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors").keys() == scorer.state_dict().keys()
    assert config(tmp_path / "out")["mtp_num_hidden_layers"] == 0


def test_the_index_of_shards_lists_what_is_kept(tmp_path):
    published(tmp_path / "base")
    model = tiny.policy(tmp_path / "base").model
    model.save_pretrained(out := tmp_path / "out", max_shard_size="20KB")
    keep_unloaded_weights(model, out)
    files = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert all(torch.equal(load_file(out / files[name])[name], DRAFT[name]) for name in DRAFT)


def test_a_model_is_saved_though_its_base_has_gone(tmp_path):
    published(tmp_path / "base")
    model = tiny.policy(tmp_path / "base").model
    shutil.rmtree(tmp_path / "base")
    save_weights(model, tmp_path / "out")
    assert config(tmp_path / "out")["rope_theta"] == 777


@pytest.mark.parametrize("architecture", sorted(tiny.ARCHITECTURES.keys() - {"bert"}))
def test_the_older_keys_change_nothing_here(tmp_path, architecture):
    tiny.save(tmp_path / "base", architecture)
    model = tiny.policy(tmp_path / "base").model
    save_weights(model, tmp_path / "out")
    again = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert getattr(again, "rope_parameters", 0) == getattr(model.config, "rope_parameters", 0)
    names = (load_file(tmp_path / name / "model.safetensors").keys() for name in ("base", "out"))
    assert next(names) == next(names)


def test_the_umask_decides_every_mode(shell):
    before = os.umask(0o027)
    try:
        shell(f"{TRAIN} --model tiny")
        modes = {path.stat().st_mode & 0o777 for path in Path("run").rglob("*.safetensors")}
        Path("run/model/tokenizer.json").chmod(0o600)
        shell("export run --out copy")
        shell("export run --merge --out merged")
    finally:
        os.umask(before)
    files = [*Path("copy").iterdir(), *Path("merged").iterdir()]
    assert modes == {path.stat().st_mode & 0o777 for path in files} == {0o640}
