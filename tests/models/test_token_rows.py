"""LoRA learns tokens that are new to a model, or that it was never trained on."""

import json

import pytest
import tiny
import toy
import transformers

import upweight
from upweight.commands.export import export
from upweight.data.tokenizing.codec import TextCodec
from upweight.models.layers.token_rows import untrained_tokens
from upweight.models.layers.written_tokens import WrittenTokens
from upweight.settings.commands import ExportSettings

TAGS = ["<open>", "<close>"]
OPEN, CLOSE = len(tiny.VOCABULARY), len(tiny.VOCABULARY) + 1
GOOD, DULL = tiny.VOCABULARY["good"], tiny.VOCABULARY["dull"]
UNKNOWN = tiny.VOCABULARY["<unk>"]
"""As the padding token, whose row is zero. A tied head could otherwise hardly write an end."""
SFT = {"method": "sft", "steps": 40, "lr": 0.02, "val": "none", "test": "none"}
PROMPT = [tiny.VOCABULARY["the"], tiny.VOCABULARY["film"]]


def rows(answer="<open> good <close>"):
    return [{"prompt": "the film", "completion": answer}]


def base(folder, tied=False):
    """Its tags, its spare rows and the word "dull" have all drifted to one place."""
    tiny.save(folder, "llama", vocab_size=32, tie_word_embeddings=tied, pad_token_id=UNKNOWN)
    model, words = transformers.AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[OPEN:] = layer.weight.data[DULL]
    model.save_pretrained(folder)
    words.add_tokens(TAGS)
    words.save_pretrained(folder)
    return str(folder)


def trained_rows(run):
    config = json.loads((run.model / "adapter_config.json").read_text())
    indices = config["trainable_token_indices"] or []
    return indices["lm_head"] if isinstance(indices, dict) else indices


def assert_learned(run, ids, out):
    """By the adapter as it loads, and alike by transformers from its merged export."""
    groups = [(PROMPT, [[*ids, 0]])]
    policy = upweight.load_policy(run, dtype="float32")
    [logprobs] = policy.logprobs(groups)
    assert logprobs.exp().min() > 0.8
    kind = "AutoModelForSeq2SeqLM" if policy.codec.encoder_decoder else "AutoModelForCausalLM"
    merged = export(ExportSettings(run=run, out=out, merge=True))
    model = getattr(transformers, kind).from_pretrained(merged)
    tiny.assert_close([logprobs], tiny.logprobs(model, groups), 1e-3)


@pytest.mark.parametrize(("tied", "named"), [(False, []), (True, TAGS)])
def test_untrained_tags_and_words_are_learned(tmp_path, tied, named):
    given = {"model": base(tmp_path / "base", tied), "data": rows("<open> dull <close>"), **SFT}
    run = toy.train(tmp_path / "run", add_tokens=named, **given)
    assert trained_rows(run) == [OPEN, CLOSE, DULL]
    assert_learned(run, [OPEN, DULL, CLOSE], tmp_path / "merged")


@pytest.mark.parametrize(
    ("tied", "first"), [(False, "good"), (False, "<close>"), (True, "<close>")]
)
def test_a_continued_adapter_gains_the_rows_that_it_lacks(tmp_path, tied, first):
    model = base(tmp_path / "base", tied)
    earlier = toy.train(tmp_path / "a", model=model, data=rows(first), **SFT | {"steps": 2})
    run = toy.train(tmp_path / "b", model=earlier, data=rows(), **SFT)
    assert trained_rows(run) == ([OPEN, CLOSE] if first == "good" else [CLOSE, OPEN])
    ids = [OPEN, GOOD, CLOSE]
    [start] = upweight.load_policy(earlier, dtype="float32").logprobs([(PROMPT, [[*ids, 0]])])
    assert toy.updates(run)[0]["loss"] == pytest.approx(-start.sum().item(), rel=1e-4)
    assert_learned(run, ids, tmp_path / "merged")


@pytest.mark.parametrize(
    ("architecture", "tied", "targets"),
    [
        ("llama", False, ["all"]),
        ("llama", True, ["all"]),
        ("llama", False, ["embed_tokens", "v_proj", "down_proj"]),
        ("llama", True, ["embed_tokens", "v_proj", "down_proj"]),
        ("llama", True, ["embed_tokens", "lm_head", "down_proj"]),
        ("bart", True, ["all"]),
    ],
)
def test_new_tokens_train_beside_lora_on_the_head_or_embedding(
    tmp_path, architecture, tied, targets
):
    model = tiny.save(
        tmp_path / "base", architecture, tie_word_embeddings=tied, pad_token_id=UNKNOWN
    )
    given = {"data": rows("<open> <close> good"), "add_tokens": TAGS, "lora_targets": targets}
    run = toy.train(tmp_path / "run", model=model, **given, **SFT | {"steps": 70})
    assert_learned(run, [OPEN, CLOSE, GOOD], tmp_path / "merged")


@pytest.mark.parametrize("targets", [[], ["all"]])
def test_a_run_resumes_with_the_weights_that_it_began_with(tmp_path, monkeypatch, targets):
    given = {"model": base(tmp_path / "base"), "data": rows(), "lora_targets": targets, **SFT}
    with monkeypatch.context() as patch:  # As a release that looked only at end tokens.
        patch.setattr(WrittenTokens, "of", lambda *_: WrittenTokens([0], frozenset()))
        began = toy.weights(toy.train(tmp_path / "run", **given | {"steps": 1}))
    run = toy.train(tmp_path / "run", resume=True, **given | {"steps": 2})
    assert {name for _, name in toy.weights(run)} == {name for _, name in began}
    assert len(toy.updates(run)) == 2


def test_answers_that_are_only_references_train_no_rows(tmp_path):
    given = {"model": base(tmp_path / "base"), "data": rows(), "reward": toy.reward}
    assert not trained_rows(
        toy.train(tmp_path / "run", **given, **SFT | {"method": "grpo", "steps": 1})
    )


def test_looking_for_them_tokenizes_nothing_twice(tmp_path, spy):
    calls, data = spy(TextCodec, "encode"), [{**one, "completion": "fun"} for one in toy.prompts(7)]
    given = {"max_prompt_tokens": 8, **SFT, "steps": 1}
    counts = []
    for rank in (0, 2):  # Training all weights needs no search.
        toy.train(
            tmp_path / str(rank), model=base(tmp_path / "base"), data=data, lora_rank=rank, **given
        )
        counts.append(sum(len(call.result) == len(data) for call in calls))
        calls.clear()
    assert counts[0] == counts[1] > 0


def test_screening_finds_a_cluster_among_many_trained_rows(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.save(tmp_path, "llama", vocab_size=20_000)
    )
    weight, unused = model.lm_head.weight.data, list(range(5, 20_000, 500))
    weight[unused] = weight[5] + 0.03 * weight[unused]
    assert untrained_tokens(model, [], range(20_000)) == unused
