"""A server answers only for the weights that are meant."""

import shlex
import shutil
from urllib.parse import quote

import pytest
import tiny
import torch
import toy
import transformers
from using import rows

import upweight
from upweight.errors import UserError


def nudged(model, folder):
    """A copy that is as close to the model as a little training, or rounding, leaves it."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    noise = torch.Generator().manual_seed(0)
    for weight in loaded.parameters():
        weight.data *= 1 + 0.02 * torch.randn(weight.shape, generator=noise)
    loaded.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def generate(tmp_path):
    def run(model, generator):
        out = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        given = {"data": toy.prompts(24), "max_completion_tokens": 8, "dtype": "float32"}
        return rows(upweight.generate(model=model, generator=generator, out=out, **given))

    return run


def signed(server, shell):
    words = shlex.split(shell(f"serve {server.name} --dry-run"))
    server.aliases = [words[words.index("--served-model-name") + 2]]
    return server


@pytest.mark.parametrize("tied", [False, True])
def test_a_whole_model_is_sent_to_a_server_with_other_weights(tied, vllm, generate, tmp_path):
    base = tiny.save(tmp_path / "base", "llama", tie_word_embeddings=tied)
    trained, server = nudged(base, tmp_path / "trained"), vllm(model=base)
    served = [generate(model, server.address) for model in (trained, base)]
    assert served == [generate(model, "local") for model in (trained, base)]
    assert served[0] != served[1] and server.version == "default"


def test_a_server_that_takes_no_weights_must_have_them(llama, vllm, generate, shell, tmp_path):
    trained = nudged(llama, tmp_path / "trained")
    with pytest.raises(UserError, match="cannot show that it holds"):
        generate(trained, vllm("no dev mode").address)
    server = signed(vllm("no dev mode", "rounds badly", model=trained), shell)
    assert generate(trained, server.address)
    shutil.copytree(llama, trained, dirs_exist_ok=True)
    with pytest.raises(UserError, match="cannot show that it holds"):
        generate(trained, server.address)


def test_an_adapter_needs_its_own_base(llama, vllm, train, tmp_path):
    server = vllm(model=nudged(llama, tmp_path / "near"))
    with pytest.raises(UserError, match="cannot show that it holds"):
        train(generator=server.address)
    assert not server.sampled()
    train("on purpose", generator=server.address, max_sampling_gap=0.5, steps=1)


def test_weights_that_another_run_put_there_are_noticed(llama, vllm, train, generate):
    server = vllm()
    server.version = "a killed run's"
    with pytest.raises(UserError, match="were replaced"):
        generate(llama, server.address)
    with pytest.raises(UserError, match="were replaced"):
        train("taught", method="distill", teacher=server.address)

    def intrude(route, body):
        if body.get("stop_token_ids"):
            server.version = "another run's"

    server.before = intrude
    with pytest.raises(UserError, match="were replaced"):
        train(generator=server.address, lora_rank=0)
    assert server.version == "another run's"


def test_a_teacher_is_one_model_that_stays(llama, vllm, train, tmp_path):
    one, other = vllm("no versions"), vllm(model=nudged(llama, tmp_path / "near"))
    with pytest.raises(UserError, match="servers differ"):
        train(method="distill", teacher=f"{one.address},{other.url}")
    with pytest.raises(UserError, match="a server each"):
        train("shared", method="distill", teacher=one.address, generator=one.address, lora_rank=0)


def test_an_echoed_key_is_not_shown(llama, vllm, generate, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", key := "made/up+key=0123456789")
    server = vllm()
    server.route = lambda *_: (401, {"error": {"message": f"not {quote(key, safe='')}!"}})
    with pytest.raises(UserError, match=r"not \*\*\*!"):
        generate(llama, server.address)


def test_serve_shows_no_key_and_stays_on_this_machine(shell, train):
    line = shell("serve tiny --lora-rank 0 --dry-run -- --api-key one two --hf-token=three -tp 2")
    assert line.endswith('--api-key "${VLLM_API_KEY:?}" --hf-token "${HF_TOKEN:?}" -tp 2\n')
    assert "VLLM_HOST_IP=127.0.0.1" in line and "--host 127.0.0.1" in line
    assert "without the adapter" in shell.refused(f"serve {train(steps=1).path} --lora-rank 0")
