"""A model's folder says how to ask the model, and can make upweight do nothing else."""

import json
import pickle
import shutil
import socket
from pathlib import Path

import pytest
import tiny
import toy
import transformers
import yaml
from transformers.integrations import hub_kernels
from using import SMALL, rows

import upweight
from upweight.errors import UserError
from upweight.planning.merging import command_settings, train_settings
from upweight.settings.commands import EvaluateSettings
from upweight.settings.stored import store_settings

CODE = "open('ran', 'w').close()\n"
ORDERS = {
    "reward": ["theirs/code.py:f"],
    "tools": ["theirs/code.py"],
    "environment": "theirs/code.py:Game",
    "method": "theirs/code.py:METHOD",
    "trust_remote_code": True,
    "cache_dir": "elsewhere",
}
TRAIN = f"train --method sft --data logs.jsonl --steps 1 --val none --test none {SMALL}"


def change(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


def store(folder, **settings):
    Path(folder, "upweight.json").write_text(
        json.dumps({"format_version": 1, "settings": settings})
    )


@pytest.fixture
def theirs(shell, base):
    """A model with code in it. The test fails if that code runs."""
    folder = Path(shutil.copytree(base, "theirs"))
    (folder / "custom_generate").mkdir()
    for name in ("code.py", "custom_generate/generate.py"):
        (folder / name).write_text(CODE)
    yield folder
    assert not Path("ran").exists()


@pytest.fixture
def orders():
    """With a server of the test's own. The test fails if anything connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield ORDERS | {"generator": f"vllm:http://127.0.0.1:{server.getsockname()[1]}"}
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_only_how_to_ask_is_read(theirs, orders, caplog):
    store(theirs, **orders, stop=["."], base_model="other/model")
    given = {"model": "theirs", "data": "prompts.jsonl", "out": "out"}
    for settings in (command_settings(EvaluateSettings, given), train_settings(given)):
        assert settings.stop == ["."] and not (settings.reward or settings.base_model)
        assert not orders.keys() & settings.model_fields_set - {"method"}
    assert caplog.text.count("--trust-remote-code") == 1


@pytest.mark.parametrize(
    "settings", [{"chat_template": "secret.txt"}, {"stop": {"a": 1}}, {"image_features": ["a"]}]
)
def test_stored_values_are_checked(shell, theirs, settings):
    Path("secret.txt").write_text("{{ 'private' }}")
    store(theirs, **settings)
    for command in ("generate --model theirs --prompt a", "export theirs --out copy"):
        assert f"its {next(iter(settings))} is not valid" in shell.refused(command)


def test_a_stored_template_stays_in_the_sandbox(shell, theirs):
    store(theirs, chat=True, chat_template="{{ cycler.__init__.__globals__.os.mkdir('ran') }}")
    assert "unsafe" in shell.refused(f"generate --model theirs --prompt a {SMALL}")


def test_template_arguments_stay_values_in_an_export(shell, theirs):
    text = "') %}{{ 7 * 7 }}{% set y = ('\"\\"
    store(
        theirs, chat_template="{{ x }}{{ messages[-1].content }}", chat_template_kwargs={"x": text}
    )
    shell("export theirs --out copy")
    tokenizer = transformers.AutoTokenizer.from_pretrained("copy")
    written = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert written.removeprefix("<bos>") == text + "a"


def test_a_run_lends_none_of_its_code_or_servers(shell, theirs, trained, orders):
    run = upweight.Run(Path(shutil.copytree(trained.path, "run")))
    run.config.write_text(yaml.safe_dump(yaml.safe_load(run.config.read_text()) | orders))
    (run.model / "trained_prompts.json").unlink()  # So that its data is read again.
    store(run.model, **orders)
    shell(f"evaluate --model run --data prompts.jsonl --reward r.py:nice {SMALL} --out exam")
    assert len(rows("exam/outputs/before.jsonl")) == 6
    shell(f"generate --model run --prompt a {SMALL}")
    shell(f"{TRAIN} --model run --out further")
    shell("export run --merge --out merged")
    assert not Path("elsewhere").exists()


def test_a_models_own_classes_need_the_users_consent(shell, theirs):
    classes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    change(theirs / "config.json", model_type="theirs", auto_map=classes)
    store(theirs, trust_remote_code=True)
    assert "custom code" in shell.refused("generate --model theirs --prompt a")
    assert "custom code" in shell.refused("score logs.jsonl --reward hf:theirs --out new.jsonl")


def test_pickled_weights_are_not_run(shell, theirs):
    class Payload:
        def __reduce__(self):
            return open, ("ran", "w")

    (theirs / "model.safetensors").unlink()
    (theirs / "pytorch_model.bin").write_bytes(pickle.dumps(Payload(), protocol=2))
    assert "Cannot load" in shell.refused("generate --model theirs --prompt a")


@pytest.mark.parametrize(
    ("architecture", "named"),
    [
        ("llama", {"attn_implementation": "kernels-community/absent"}),
        ("mixtral", {"experts_implementation": "sonicmoe"}),
    ],
)
def test_no_kernel_is_fetched(shell, monkeypatch, architecture, named):
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda *_, **__: pytest.fail("It was fetched."))
    tiny.save("lm", architecture)
    tiny.save("scorer", architecture, auto=transformers.AutoModelForSequenceClassification)
    for folder in ("lm", "scorer"):
        change(f"{folder}/config.json", **named)
    config = upweight.load_policy("lm", device="cpu").model.config
    assert not {config._attn_implementation, config._experts_implementation} & {*named.values()}
    shell(f"{TRAIN} --model lm --out run --dry-run")
    shell("score logs.jsonl --reward hf:scorer:LABEL_1 --device cpu --out new.jsonl")


@pytest.mark.parametrize(
    "named",
    [
        {"megatron_config": {"a": 1}, "megatron_core": "megatron.core"},
        {"peft_type": "SHADOW", "shadow_model": "./elsewhere"},
    ],
)
@pytest.mark.filterwarnings("ignore:Unexpected keyword")
def test_an_adapter_may_name_only_its_base(shell, theirs, trained, named):
    shutil.copytree(trained.model, "adapter")
    change("adapter/adapter_config.json", **named)
    shutil.copytree("adapter", theirs, dirs_exist_ok=True)  # transformers would load this one.
    for folder in ("adapter", "theirs"):
        with pytest.raises(UserError, match="is not loaded"):
            upweight.load_policy(folder)
        with pytest.raises(UserError, match="is not loaded"):
            upweight.score("logs.jsonl", reward=f"hf:{folder}", out="new.jsonl")


def test_only_the_context_limits_a_prompt(shell):
    tiny.save("long", "llama", max_position_embeddings=2600)
    store("long", max_prompt_tokens=4, max_completion_tokens=2)
    toy.write("asked.jsonl", [{"prompt": "good " * n} for n in (2500, *range(1, 9))])
    for command in ("generate --out new.jsonl", "evaluate --reward r.py:nice --out exam"):
        printed = shell(f"{command} --model long --data asked.jsonl --device cpu")
        assert "are cut" not in printed and "ignored" not in printed
    assert upweight.load_policy("long").codec.settings.max_prompt_tokens == 2598


def test_a_run_as_a_recipe_lends_no_limit_on_prompts(trained):
    assert yaml.safe_load(trained.config.read_text())["max_prompt_tokens"]
    given = {"model": trained, "data": "d", "out": "o", "recipe": trained.config}
    settings = command_settings(EvaluateSettings, given)
    assert settings.reward and settings.max_prompt_tokens is None


@pytest.mark.parametrize(("words", "limit"), [(3, 8), (20, 128)])
def test_further_training_raises_a_stored_limit_that_would_cut(shell, words, limit):
    tiny.save("long", "llama", max_position_embeddings=2600)
    store_settings({"max_completion_tokens": 8}, Path("long"))
    toy.write("new.jsonl", [{"prompt": "a " * n, "completion": "fun " * words} for n in (1, 2, 3)])
    printed = shell("train --method sft --model long --data new.jsonl --out run --dry-run")
    assert f"max_completion_tokens: {limit}\n" in printed
