"""A saved model behaves in plain transformers as it was trained."""

import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
import toy
import transformers
from tokenizers.processors import TemplateProcessing

import upweight
from upweight.commands.export import export
from upweight.data.records import Example
from upweight.models.layers.adapters import trainable
from upweight.models.layers.token_rows import untrained_tokens
from upweight.models.storage.saving import save_model
from upweight.settings.commands import ExportSettings

END = len(tiny.VOCABULARY)
TURNS = "{% for m in messages %}{{ m.content }} <end> {% endfor %}"
QUESTION = [{"role": "user", "content": "the film"}]
CHATS = [{"messages": [*QUESTION, {"role": "assistant", "content": "very good"}]}]
SHORT = {"method": "sft", "steps": 1, "val": "none", "test": "none"}
GROUPS = tiny.groups((6, 4, 1), (2, 3))


def base_model(folder, tied=True, untrained=True, template=TURNS):
    """Its tokenizer adds BOS and knows <end>, but the model does not stop there."""
    tiny.save(folder, "llama", vocab_size=END + 1, tie_word_embeddings=tied)
    model, words = plain(folder), tiny.tokenizer()
    if untrained:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[END] = layer.weight[:END].mean(0)
    model.save_pretrained(folder)
    words.add_tokens(["<end>"], special_tokens=True)
    words.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A", None, [("<bos>", 1)])
    words.chat_template = template
    words.save_pretrained(folder)
    return folder


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def exported(run, out, merge=True):
    return export(ExportSettings(run=run, out=out, merge=merge))


def chat_ids(folder):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    return words.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("tied", [True, False])
def test_lora_learns_an_untrained_end_of_turn_and_plain_generate_stops_there(tmp_path, tied):
    given = {"data": toy.write(tmp_path / "chats.jsonl", CHATS), **SHORT, "steps": 30, "lr": 0.02}
    run = toy.train(tmp_path / "run", model=base_model(tmp_path / "base", tied), **given)
    model = plain(folder := exported(run, tmp_path / "merged"))
    prompt = chat_ids(folder)
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=9)[0, len(prompt) :].tolist()
    assert ids == [tiny.VOCABULARY["very"], tiny.VOCABULARY["good"], END]
    [logprobs] = tiny.logprobs(model, [(prompt, [ids])])
    assert logprobs[-1].exp() > 0.9
    assert END in transformers.GenerationConfig.from_pretrained(run.model).eos_token_id


@pytest.mark.parametrize(("untrained", "rows"), [(False, CHATS), (True, toy.logs(2))])
def test_an_end_token_that_is_trained_or_unused_stays_frozen(tmp_path, untrained, rows):
    model = base_model(tmp_path / "base", untrained=untrained)
    given = {"data": toy.write(tmp_path / "rows.jsonl", rows), **SHORT, "method": "nll"}
    run = toy.train(tmp_path / "run", model=model, **given)
    assert all("lora_" in name for _, name in toy.weights(run))


def test_untrained_rows_are_zero_or_at_the_mean_or_copies(llama):
    model = plain(llama)
    rows = model.lm_head.weight.data
    rows += 1
    rows[3], rows[4] = 0, rows[5] + 1e-3
    rows[6] = rows.mean(0)
    assert untrained_tokens(model, range(10)) == [3, 4, 5, 6]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_given_chat_template_is_saved_with_its_bos(tmp_path, lora_rank):
    given = {"data": toy.write(tmp_path / "chats.jsonl", CHATS), "lora_rank": lora_rank, **SHORT}
    model = base_model(tmp_path / "base", template="{{ messages[0].content }} ?")
    run = toy.train(tmp_path / "run", model=model, chat_template=TURNS, **given)
    trained = upweight.load_policy(run).codec.prompt_ids(Example(QUESTION))
    assert trained == [1, tiny.VOCABULARY["the"], tiny.VOCABULARY["film"], END]
    assert chat_ids(run.model) == chat_ids(exported(run, tmp_path / "merged")) == trained

    # As earlier versions saved it.
    (run.model / "chat_template.jinja").write_text("{{ messages[0].content }} ?")
    (run.model / "generation_config.json").unlink()
    assert chat_ids(copied := exported(run, tmp_path / "copied", merge=False)) == trained
    assert transformers.GenerationConfig.from_pretrained(copied).eos_token_id == [0, END]


def test_template_arguments_are_saved_as_defaults(tmp_path):
    template = "{{ mood or 'no' }} " + TURNS
    given = {"data": toy.write(tmp_path / "chats.jsonl", CHATS), **SHORT}
    given |= {"model": base_model(tmp_path / "base", template=template)}
    run = toy.train(tmp_path / "run", chat_template_kwargs={"mood": "fun"}, **given)
    merged = exported(run, tmp_path / "merged")
    words = transformers.AutoTokenizer.from_pretrained(merged)
    assert (
        words.chat_template == transformers.AutoTokenizer.from_pretrained(run.model).chat_template
    )
    assert words.apply_chat_template(QUESTION, tokenize=False) == "fun the film <end> "
    assert words.apply_chat_template(QUESTION, tokenize=False, mood="dull").startswith("dull")


def test_generation_settings_that_transformers_would_not_save_are_kept(tmp_path):
    folder = base_model(tmp_path / "base")
    Path(folder, "generation_config.json").write_text(json.dumps({"top_p": 0.5}))
    data = toy.write(tmp_path / "chats.jsonl", CHATS)
    run = toy.train(tmp_path / "run", model=folder, data=data, lora_rank=0, **SHORT)
    assert plain(run.model).generation_config.top_p == 0.5


@pytest.mark.filterwarnings("ignore:.*(tied|tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        ("gemma3_text", {"target_modules": ["embed_tokens"]}),
        ("t5", {"target_modules": ["embed_tokens"]}),
        ("bart", {"target_modules": ["decoder.embed_tokens"]}),
    ],
)
def test_an_adapter_on_a_tied_embedding_merges_exactly(tmp_path, architecture, options):
    folder = tiny.save(tmp_path / "base", architecture, tie_word_embeddings=True)
    is_seq2seq = architecture in ("t5", "bart")
    auto = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    model = peft.get_peft_model(auto.from_pretrained(folder), peft.LoraConfig(r=2, **options))
    tiny.nudge(model.eval())
    expected = tiny.logprobs(model, GROUPS)
    save_model(model, tiny.tokenizer(), tmp_path / "adapter")
    merged = auto.from_pretrained(exported(tmp_path / "adapter", tmp_path / "merged"))
    tiny.assert_close(tiny.logprobs(merged, GROUPS), expected)
    continued = tiny.policy(tmp_path / "adapter", {"lora_rank": 0})
    tiny.assert_close(continued.logprobs(GROUPS), expected)
    assert len(trainable(continued.model)) == len(list(continued.model.parameters()))
