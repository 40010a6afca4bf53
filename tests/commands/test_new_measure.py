"""A measure that is only registered can be selected by, and is reported and compared."""

import csv

import pytest
import toy
from pytest import approx

import upweight
from upweight.evaluation.measures import MEASURES, Measured, Metric, means, register


@pytest.fixture(autouse=True)
def registered():
    @register("answers", nice_words=Metric("Kind words", "per answer", "high"))
    def nice_words(subject):
        return means(subject.answers, {"nice_words": lambda one: toy.niceness(one.completion)})

    @register("policy", surprise=Metric("Surprise at kindness", "in nats", "low"))
    def surprise(subject):
        [answer] = subject.policy.tokenizer(toy.NICE[:1], add_special_tokens=False).input_ids
        prompts = [example.prompt for example in subject.examples]
        groups = [(ids, [answer]) for ids in subject.policy.tokenizer(prompts).input_ids]
        nats = [-row.sum().item() for row in subject.policy.logprobs(groups)]
        by_prompt = dict(zip(prompts, nats, strict=True))
        return Measured({"surprise": sum(nats) / len(nats)}, by_prompt={"surprise": by_prompt})

    yield
    del MEASURES["nice_words"], MEASURES["surprise"]


@pytest.mark.parametrize(
    ("name", "label", "best"),
    [("nice_words", "Kind words", max), ("surprise", "Surprise at kindness", min)],
)
def test_it_selects_and_is_reported_and_compared(name, label, best, base, tmp_path):
    test, kind = toy.prompts(60)[48:], {"completion": toy.NICE[0]}
    given = {"model": base, "reward": "length,train=false"}
    run = toy.train(
        tmp_path / "run",
        data=[row | kind for row in toy.prompts(48)],
        test=test,
        select=name,
        **{"method": "sft", "steps": 8, "lr": 0.02, "validations": 2, **given},
    )
    validated = {row["step"]: row[f"val/{name}"] for row in run.metrics if "loss" not in row}
    assert run.summary["select"] == name
    assert run.summary["best_step"] == best(validated, key=validated.get) > 0
    assert run.summary["intervals"]["surprise_change"]["high"] < 0
    assert label in run.report.read_text()

    small = {"device": toy.DEVICE, "dtype": "float32", "max_completion_tokens": 4}
    start = upweight.evaluate(data=test, out=tmp_path / "start", **given, **small)
    upweight.compare([start, run], tmp_path / "compared")
    rows = csv.DictReader((tmp_path / "compared/compare.csv").read_text().splitlines())
    expected = [run.summary[side][name] for side in ("before", "after")]
    assert [float(row[name]) for row in rows] == approx(expected, abs=1e-4)
    assert label in (tmp_path / "compared/compare.html").read_text()
