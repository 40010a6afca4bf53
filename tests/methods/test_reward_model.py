"""Reward models learn, and then score as a reward exactly as they did in training."""

import math
from statistics import fmean

import pytest
import rewarding
import tiny
import torch
import toy
import transformers
from pytest import approx

from upweight.commands.export import export
from upweight.data.records import Answer
from upweight.engine.causal import CausalEngine
from upweight.errors import UserError
from upweight.settings.commands import ExportSettings


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return tiny.save(folder, "bert", auto=transformers.AutoModelForMaskedLM, initializer_range=0.2)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("qwen3"), "qwen3", initializer_range=0.02)


@pytest.fixture(params=[("bert", 16), ("bert", 0), ("gpt2", 0), ("qwen3", 16)])
def train(request, tmp_path):
    model, rank = request.param

    def run(rows, held_out):
        return toy.train(
            tmp_path / "run",
            method="reward_model",
            model=request.getfixturevalue(model),
            data=toy.write(tmp_path / "train.jsonl", rows),
            test=toy.write(tmp_path / "test.jsonl", held_out),
            val="none",
            lora_rank=rank,
            steps=32,
            batch_size=32,
            lr=0.005,
        )

    return run


def scores(reward, rows, column):
    return rewarding.totals(reward, *(Answer(row["prompt"], row[column]) for row in rows))


def test_it_learns_a_ranking(train):
    unseen = toy.pairs(60)[40:]
    run = train(toy.pairs(), unseen)
    after = run.summary["after"]
    assert after["accuracy"] >= 0.9 > after["longer_wins"]
    assert run.summary["intervals"]["accuracy"]["low"] > 0.5

    logits = f"hf:{run.path},output=logit"
    chosen, rejected = (scores(logits, unseen, column) for column in ("chosen", "rejected"))
    losses = [math.log1p(math.exp(b - a)) for a, b in zip(chosen, rejected, strict=True)]
    assert fmean(losses) == approx(after["reward_loss"], rel=1e-3)

    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.model)
    ids = tiny.tokenizer().encode(f"{unseen[0]['prompt']} {unseen[0]['chosen']}")
    assert model(torch.tensor([ids])).logits.item() == approx(chosen[0], abs=1e-4)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_packed_rows_with_trunks_train_as_padded_ones(llama, tmp_path, spy, lora_rank):
    rows = [row | {"prompt": "the film was a " * 4 + row["prompt"]} for row in toy.pairs()]
    settings = {"method": "reward_model", "model": llama, "val": "none", "lora_rank": lora_rank}
    settings |= {"data": toy.write(tmp_path / "data.jsonl", rows), "micro_batch_tokens": 24}
    settings |= {"steps": 2, "optimizer": "sgd", "lr": 0.05}
    trunks = spy(CausalEngine, "_trunk")
    padded = toy.train(tmp_path / "padded", engine="plain", **settings)
    assert not trunks
    tiny.assert_close(toy.weights(toy.train(tmp_path / "packed", **settings)), toy.weights(padded))
    assert trunks


def test_it_learns_scores(train):
    unseen = toy.logs(50)[160:]
    run = train(toy.logs(), unseen)
    predicted = scores(f"hf:{run.path}", unseen, "completion")
    error = fmean((p - row["reward"]) ** 2 for p, row in zip(predicted, unseen, strict=True))
    assert error == approx(run.summary["after"]["reward_loss"], rel=1e-3)
    mean = fmean(row["reward"] for row in unseen)
    assert error < 0.7 * fmean((mean - row["reward"]) ** 2 for row in unseen)


@pytest.mark.parametrize("settings", [{"quantize": "nf4"}, {"add_tokens": "<new>"}])
def test_a_changed_base_model_scores_as_in_training(settings, llama, tmp_path):
    row = {"prompt": "the film", "completion": "very <new> good", "reward": 9}
    data = toy.write(tmp_path / "data.jsonl", [row])
    settings = settings | {"model": llama, "data": data, "val": "none", "test": data, "steps": 2}
    run = toy.train(tmp_path / "run", method="reward_model", lr=0.01, **settings)
    trained = 9 - math.sqrt(run.summary["after"]["reward_loss"])
    assert scores(f"hf:{run.path}", [row], "completion") == approx([trained], abs=1e-3)
    export(ExportSettings.parse({"run": run.path, "out": tmp_path / "merged", "merge": True}))
    assert scores(f"hf:{tmp_path}/merged", [row], "completion") == approx([trained], abs=1e-3)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (toy.prompts(), {}, "learns from answers"),
        ([{"prompt": "a", "completion": "b"}], {}, "neither comparisons nor scores"),
        (toy.logs(8, 1), {"reward_loss": "ranking"}, "holds none"),
    ],
)
def test_data_that_teaches_nothing_is_refused(rows, settings, message, gpt2, tmp_path):
    data = toy.write(tmp_path / "data.jsonl", rows)
    with pytest.raises(UserError, match=message):
        toy.train(
            tmp_path / "run", method="reward_model", model=gpt2, data=data, val="none", **settings
        )


@pytest.mark.parametrize("templates", [["{topic} {completion}"], ["{completion}", "{topic}"]])
def test_it_is_scored_through_the_templates_that_it_was_trained_on(templates, bert, tmp_path):
    row = {"prompt": "the film", "completion": "very good", "topic": "bad", "reward": 9}
    data = toy.write(tmp_path / "data.jsonl", [row])
    settings = {"model": bert, "data": data, "val": "none", "test": data, "steps": 2, "lr": 0.01}
    run = toy.train(tmp_path / "run", method="reward_model", reward_templates=templates, **settings)
    asked = [("the film", "bad"), ("a film", "bad"), ("the film", "good")]
    answers = [Answer(prompt, "very good", columns={"topic": topic}) for prompt, topic in asked]
    same, other_prompt, other_topic = rewarding.totals(f"hf:{run.path}", *answers)
    assert same == approx(9 - math.sqrt(run.summary["after"]["reward_loss"]), abs=1e-3)
    assert other_prompt == approx(same) != other_topic
