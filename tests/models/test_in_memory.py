"""A loaded model and tokenizer, in place of their names."""

import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
import toy
import transformers
from launching import launch

import upweight
from upweight import UserError

GROUPS = tiny.groups((4, 3, 2), (2, 5))
FP32 = {"device": "cpu", "dtype": "float32"}
SHORT = {"method": "nll", "steps": 2, "val": "none", "test": "none", "lr": 0.05}
SMALL = tiny.ARCHITECTURES["llama"] | {"vocab_size": 8}


def loaded(folder, changed=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if changed:
        tiny.nudge(model)
    return model


def adapted(model, adapter_name="default", **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
    model = peft.get_peft_model(model, config, adapter_name)
    tiny.nudge(model)
    return model


def with_integrated_adapter(folder):
    model = loaded(folder)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    tiny.nudge(model)
    return model


def reconfigured(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, rms_norm_eps=0.5)


KINDS = {
    "as stored": loaded,
    "changed": lambda folder: loaded(folder, changed=True),
    "rounded": lambda folder: loaded(folder).bfloat16().float(),
    "reconfigured": reconfigured,
    "lora": lambda folder: adapted(loaded(folder), "mine", modules_to_save=["lm_head"]),
    "lora on a changed model": lambda folder: adapted(loaded(folder, changed=True)),
    "pissa": lambda folder: adapted(loaded(folder), init_lora_weights="pissa"),
    "integrated lora": with_integrated_adapter,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_scores_as_it_does_in_memory_and_is_left_alone(llama, kind):
    model = KINDS[kind](llama)
    layers, expected = list(model.named_modules()), tiny.logprobs(model, GROUPS)
    tiny.assert_close(upweight.load_policy(model, **FP32).logprobs(GROUPS), expected)
    assert list(model.named_modules()) == layers
    assert not any("forward" in vars(layer) for layer in model.modules())
    tiny.assert_close(tiny.logprobs(model, GROUPS), expected, tolerance=0)


def test_a_model_that_equals_its_files_is_not_copied(tmp_path, llama, toy_logs):
    run = toy.train(tmp_path / "run", model=loaded(llama), data=toy_logs, **SHORT)
    assert peft.PeftConfig.from_pretrained(run.model).base_model_name_or_path == llama
    assert list(tmp_path.iterdir()) == [run.path]


def test_a_changed_model_trains_as_its_saved_copy_does(tmp_path, llama, toy_logs):
    model, words = loaded(llama, changed=True), tiny.tokenizer()
    words.add_tokens(["<new>"])
    model.save_pretrained(tmp_path / "copy")
    words.save_pretrained(tmp_path / "copy")
    expected = toy.train(tmp_path / "named", model=tmp_path / "copy", data=toy_logs, **SHORT)
    given = {"model": model, "tokenizer": words, "data": toy_logs, **SHORT}
    run = toy.train(tmp_path / "run", **given)
    later, named = (upweight.load_policy(one, **FP32) for one in (run, expected))
    tiny.assert_close(later.logprobs(GROUPS), named.logprobs(GROUPS), tolerance=0)
    assert "<new>" in later.tokenizer.get_vocab()

    (run.path / "summary.json").unlink()
    assert toy.train(run.path, resume=True, **given).finished
    (run.path / "summary.json").unlink()
    assert upweight.train(out=run, resume=True).finished
    tiny.nudge(model)
    with pytest.raises(UserError, match="--model was"):
        toy.train(run.path, resume=True, **given)


def test_other_commands_and_a_dry_run_leave_no_copy(tmp_path, llama, toy_prompts, toy_logs):
    model = loaded(llama, changed=True)
    asked = {"model": model, "data": toy_prompts, "max_completion_tokens": 3, **FP32}
    answers = upweight.generate(out=tmp_path / "answers.jsonl", **asked)
    first = json.loads(answers.read_text().splitlines()[0])
    prompt = torch.tensor([tiny.tokenizer().encode(first["prompt"])])
    ids = model.generate(prompt, max_new_tokens=3)[0, prompt.shape[1] :]
    assert first["completion"].strip() == tiny.tokenizer().decode(ids, skip_special_tokens=True)
    run = upweight.evaluate(out=tmp_path / "measured", reward=toy.reward, **asked)
    toy.train(tmp_path / "dry", model=model, data=toy_logs, dry_run=True, **SHORT)
    assert {*tmp_path.iterdir()} == {answers, run.path}


def train_a_changed_model(out, folder, data):
    model = adapted(loaded(folder, changed=True))
    run = toy.train(out, model=model, tokenizer=tiny.tokenizer(), data=data, **SHORT)
    return [row["loss"] for row in toy.updates(run)]


def test_several_processes_share_one_copy(tmp_path, llama, toy_logs):
    first, second = launch(train_a_changed_model, tmp_path / "run", llama, toy_logs)
    assert first == second
    assert len(first) == 2
    kinds = [folder.name.split("-")[0] for folder in Path(tmp_path / "run.inputs").iterdir()]
    assert sorted(kinds) == ["adapter", "model", "tokenizer"]


def test_what_files_cannot_hold_is_refused(llama):
    merged = adapted(loaded(llama))
    merged.merge_adapter()
    prompt_tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model, tokenizer, message in [
        (merged, None, "merge_and_unload"),
        (peft.get_peft_model(loaded(llama), prompt_tuning), None, "tunes a prompt"),
        (torch.nn.Linear(1, 1), None, "PEFT model, not a Linear"),
        (llama, loaded(llama), "tokenizer, not a LlamaForCausalLM"),
        (transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)), None, "--tokenizer"),
    ]:
        with pytest.raises(UserError, match=message):
            upweight.load_policy(model, tokenizer=tokenizer)
