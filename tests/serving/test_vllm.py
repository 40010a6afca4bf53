"""Sampling on a server: the weights that it holds, the check of it, and its outages."""

import threading

import pytest
import scenes
import tiny
import torch
import toy
from alike import assert_close
from launching import launch
from pytest import approx
from using import rows
from vllm_replies import converse, outline, recorded

import upweight
from upweight.errors import UserError
from upweight.run import Run
from upweight.sampling.vllm import generator as remote
from upweight.sources.online.loader import RolloutLoader


def same_weights(one, other):
    pairs = zip(toy.weights(one).values(), toy.weights(other).values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def test_the_mock_answers_as_the_real_server_did(vllm, train):
    replies = converse(vllm().url, train(steps=1).model)
    for name, step in recorded().items():
        assert outline(replies[name]) == outline(step), name


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "grpo", "lora_rank": 0, "lr": 0.002},
        {"method": "ppo", "rollout_size": 2, "steps": 4, "temperature": 0.7},
        {"method": "rloo"},
        {"method": "gspo", "rollout_size": 4},
    ],
    ids=lambda settings: settings["method"],
)
def test_every_rollout_is_of_the_present_weights(settings, vllm, train):
    server = vllm()
    held = []
    server.before = lambda route, body: held.append(len(server.models))
    run = train(generator=server.address, **settings)
    firsts = [row for row in toy.updates(run) if "reward" in row]
    assert len(firsts) > 1 and abs(firsts[-1]["kl"]) > 0.01
    for row in firsts:
        assert row["sampling_gap"] < 1e-4
        assert (row["ratio"], row["importance_weight"]) == (1, approx(1, abs=1e-4))
    assert max(held) <= 3  # The base model, an adapter, and for a moment the next.
    [left] = server.models.values()
    assert all(map(torch.equal, left.parameters(), server.original.parameters()))
    assert not (run.path / "checkpoints" / "served").exists()


def test_a_tied_head_is_sent_and_restored_with_all_weights(vllm, train, tmp_path):
    tied = tiny.save(tmp_path / "tied", "llama", tie_word_embeddings=True)
    server = vllm(model=tied)
    run = train(model=tied, generator=server.address, lora_rank=0)
    assert max(row["sampling_gap"] for row in toy.updates(run)) < 1e-4
    assert torch.equal(server.models[tied].lm_head.weight, server.original.lm_head.weight)


def test_the_servers_ids_are_trained_on_and_its_gap_is_weighted(vllm, train, spy):
    server, updates = vllm("rounds badly"), spy(RolloutLoader, "update")
    run = train(generator=server.address, rollout_epochs=2, steps=2, lr=0, importance_cap=1.05)
    asked = {tuple(body["prompt"]): body for body in server.sampled()}
    items = [*updates[0].result.items, *updates[0].result.skipped]
    for item in items:
        with torch.no_grad():
            _, reply = server.complete(server.original, asked[tuple(item.group.prompt)])
        assert item.group.completions[0] in [choice["token_ids"] for choice in reply["choices"]]
    ratios = torch.cat([item.old_logprobs - item.sampled_logprobs for item in items]).exp()
    first, second = toy.updates(run)
    assert first["sampling_gap"] > 0.02
    assert (second["ratio"], second["approx_kl"]) == (approx(1), approx(0, abs=1e-6))
    assert second["importance_weight"] == approx(ratios.clamp(max=1.05).mean().item())
    assert 0 < second["importance_capped_share"] == approx((ratios > 1.05).float().mean().item())


def test_an_id_that_is_no_token_is_never_sampled(vllm, train, spy, tmp_path):
    tokens = len(tiny.tokenizer())
    model = tiny.save(tmp_path / "spare", "llama", vocab_size=2 * tokens)
    updates = spy(RolloutLoader, "update")
    train(model=model, generator=vllm(model=model).address, samples=16, steps=1)
    assert max(max(item.group.completions[0]) for item in updates[0].result.items) < tokens


def test_top_k_on_a_server_does_not_skew_the_kl(vllm, train):
    [row] = toy.updates(train(generator=vllm().address, top_k=2, steps=1))
    assert row["sampling_gap"] > 0.1 and row["kl"] == approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("fault", "settings", "cause"),
    [
        ("raw logprobs", {}, "--logprobs-mode processed_logprobs"),
        ("ignores adapters", {}, "does not apply the adapter"),
        ("no lora", {}, "upweight serve --dry-run"),
        ("no dev mode", {"lora_rank": 0}, "upweight serve --lora-rank 0"),
    ],
)
def test_a_server_that_is_set_up_wrongly_stops_the_run(fault, settings, cause, vllm, train):
    with pytest.raises(UserError, match=cause):
        train(generator=vllm(fault).address, **settings)


def test_every_server_is_checked_for_the_model(vllm, train, tmp_path):
    other = vllm(model=tiny.save(tmp_path / "other", "llama", seed=1))
    with pytest.raises(UserError, match=f"{other.url} are .* It serves {other.name}, which is"):
        train(generator=[vllm().address, other.address])
    assert not other.sampled()


def test_a_server_that_goes_wrong_later_is_found_out(vllm, train, monkeypatch):
    monkeypatch.setattr(remote, "CHECK_EVERY", 3)
    server = vllm()

    def spoil(row):
        server.faults = ["raw logprobs"] * (row["step"] == 3)

    with pytest.raises(UserError, match="temperature"):
        train(generator=server.address, steps=5, callbacks=[spoil])


def test_outages_and_more_servers_do_not_change_a_run(vllm, train, tmp_path, caplog):
    calm = train("calm", generator=vllm().address)

    first, second = vllm(), vllm()
    first.before = lambda *_: setattr(first, "is_down", len(first.sampled()) == 1)
    assert same_weights(train("two", generator=f"{first.address},{second.url}/v1"), calm)
    assert (len(first.sampled()), len(second.sampled())) == (1, 5)

    server, misses = vllm(), []

    def die_and_return(route, body):
        if len(server.sampled()) == 3 and len(misses) < 4:
            misses.append(route)
            server.restart()
            server.is_down = len(misses) < 4

    server.before = die_and_return
    assert same_weights(train("back", generator=server.address, server_concurrency=1), calm)
    assert len(misses) == 4 and "cannot be reached" in caplog.text

    server = vllm()
    server.before = lambda *_: setattr(server, "is_down", len(server.sampled()) >= 4)
    with pytest.raises(UserError, match="after 3 tries"):
        train("dead", generator=server.address, server_retries=2)
    assert (tmp_path / "dead/checkpoints/state-2.safetensors").exists()
    assert same_weights(train("dead", generator=vllm().address, resume=True), calm)


def test_a_server_that_hangs_is_given_up(vllm, train):
    server, over = vllm(), threading.Event()
    server.before = lambda route, body: body.get("stop_token_ids") and over.wait()
    with pytest.raises(UserError, match=r"did not answer in 2 s \(--server-timeout\)"):
        train(generator=server.address, server_timeout=2, server_retries=0)
    over.set()


def test_rounds_sample_on_the_server(vllm, train):
    server = vllm()
    run = train(method="a_reg", rounds=2, rollout_size=4, steps=2, generator=server.address)
    trained = [body for body in server.sampled() if body["n"] == 4]
    assert len(trained) == 8 and len({body["model"] for body in trained}) == 2
    assert len(rows(run.path / "sampled.jsonl")) == 32


def test_generate_and_evaluate_answer_as_they_do_locally(vllm, train, tmp_path, monkeypatch):
    server, prompts = vllm(), toy.write(tmp_path / "prompts.jsonl", toy.prompts(6))
    server.key = "secret"
    given = {"model": train(lr=0.05), "data": prompts, "stop": "dull", "max_completion_tokens": 8}
    given |= {"dtype": "float32"}
    with pytest.raises(UserError, match=r"401.*VLLM_API_KEY"):
        upweight.generate(**given, generator=server.address, out=tmp_path / "refused.jsonl")
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    written, theirs = {}, tmp_path / ".served.jsonl.served" / "notes" / "mine.txt"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("mine")
    for name, generator in {"local": "local", "served": server.address}.items():
        file = upweight.generate(**given, generator=generator, out=tmp_path / f"{name}.jsonl")
        run = upweight.evaluate(**given, generator=generator, out=tmp_path / name)
        sides = (rows(run.path / "outputs" / f"{side}.jsonl") for side in ("before", "after"))
        written[name] = rows(file), *sides
    assert written["served"] == written["local"]
    assert written["local"][1] != written["local"][2]
    assert len(server.sampled()) == 18
    assert list(tmp_path.glob(".*served")) == [theirs.parent.parent]
    assert list(tmp_path.glob(".*served/*/*")) == [theirs]


def test_a_stop_string_ends_the_ids_where_it_does_locally(vllm, train, spy):
    updates = spy(RolloutLoader, "update")
    train(generator=vllm().address, stop=[*"WXYZ", "dull"], samples=32, steps=1, temperature=2)
    dull, items = tiny.VOCABULARY["dull"], updates[0].result.items
    ended = [item for item in items if dull in item.group.completions[0]]
    assert any(len(item.group.completions[0]) < 4 for item in ended)
    assert all(item.stopped and dull not in item.group.completions[0][:-1] for item in ended)


@pytest.mark.parametrize("tokens", [100, 513])
def test_a_servers_own_length_limit_never_cuts_answers_in_silence(tokens, vllm, tmp_path):
    model = tiny.save(tmp_path / "long", "llama", max_position_embeddings=2048, num_hidden_layers=1)
    with pytest.raises(UserError, match="--max-model-len"):
        upweight.generate(
            model=model,
            data=[{"prompt": "film " * 510}],
            max_prompt_tokens=512,
            max_completion_tokens=tokens,
            generator=vllm(model=model).address,
            out=tmp_path / "answers.jsonl",
        )


def test_what_a_server_cannot_do_is_refused(vllm, train, t5, gpt2, tmp_path):
    short = tiny.save(tmp_path / "short", "llama", vocab_size=len(tiny.VOCABULARY) - 1)
    server = vllm()
    for settings, message in [
        ({"generator": server.url}, "as in vllm:http"),
        ({"generator": server.address.replace("//", "//me:secret@")}, "no password"),
        ({"beams": 2}, "--beams"),
        ({"add_tokens": "<new>"}, "--add-tokens"),
        ({"model": short, "lora_rank": 0}, "cannot grow them"),
        ({"model": gpt2}, "no LoRA for GPT-2"),
        ({"temperature": 2.5}, "temperature of at most 2"),
        ({"model": t5}, "causal models"),
        ({"generator": f"{server.address}/elsewhere"}, "404.*Give the URL"),
    ]:
        with pytest.raises(UserError, match=message):
            train(**{"generator": server.address} | settings)
    server.is_down = True
    with pytest.raises(UserError, match=r"cannot be reached.*upweight serve"):
        train(generator=server.address)


def test_sharded_processes_overlap_on_a_server_as_one_does(vllm, llama, toy_prompts, tmp_path):
    settings = {"method": "grpo", "model": llama, "data": toy_prompts, "reward": toy.reward}
    settings |= {"generator": vllm().address, "max_staleness": 1, "batch_size": 2, "samples": 4}
    settings |= {"steps": 4, "eval_every": 2, "optimizer": "sgd", "lr": 0.05}
    alone, out = toy.train(tmp_path / "alone", **settings), tmp_path / "two"
    assert launch(scenes.train, out, settings | {"parallel": "fsdp"}) == [str(out)] * 2
    assert_close(Run(out), alone)


def test_serve_makes_room_for_experts_and_for_data_parallel_servers(shell, tmp_path, gpt2):
    line = shell(f"serve {tiny.save(tmp_path / 'experts', 'qwen3_moe')} --dry-run -- -dp 2")
    assert "--max-lora-rank 32 --enable-mixed-moe-lora-format --api-server-count 1 -dp 2" in line
    assert "no LoRA for GPT-2" in shell.refused(f"serve {gpt2} --dry-run")


def test_serve_prints_the_flags_that_the_run_needs(shell, train, llama):
    line = shell(f"serve --model {llama} --port 8123 --dry-run -- --max-model-len 64")
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True vllm serve " in line
    assert "--host 127.0.0.1 --port 8123 " in line and "processed_logprobs" in line
    assert line.strip().endswith("--enable-lora --max-lora-rank 16 --max-model-len 64")
    whole = shell("serve tiny --lora-rank 0 --dry-run")
    assert "VLLM_SERVER_DEV_MODE=1" in whole and "--enable-lora" not in whole
    run = train(steps=1, lora_rank=20)
    continued = shell(f"serve {run.path} --dry-run")
    assert "--max-lora-rank 32" in continued and str(run.path) not in continued
    assert "--enable-lora" in shell.refused(f"serve {llama} --python ./missing")
