"""What `train` and `evaluate` conclude from ratings alone, and what cannot fool them."""

import io
import itertools
import json
import random
import shutil
from pathlib import Path

import pytest
import toy

import upweight
from upweight.cli.app import main
from upweight.errors import UserError
from upweight.evaluation import agreement, trained_prompts

SMALL = {"device": "cpu", "max_completion_tokens": 4}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="module")
def as_if_the_logs_were_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(agreement, "FEWEST_SINGLES", 10)
        yield


def thumbs(shuffled=False):
    """One answer a prompt, liked if its words are nice."""
    draws, rows = random.Random(0), []
    for row in toy.prompts(120):
        is_nice = draws.random() < 0.5
        words = draws.choices(toy.NICE if is_nice else toy.OTHER, k=draws.randint(1, 3))
        is_liked = draws.random() < 0.5 if shuffled else is_nice
        rows.append(row | {"completion": " ".join(words), "thumbs": "up" if is_liked else "down"})
    return rows


def train(model, rows, out="run", **settings):
    data = toy.write(Path(out).with_suffix(".jsonl"), rows)
    return toy.train(out, model=model, data=data, **{"steps": 8, "lr": 0.01} | settings)


@pytest.fixture(scope="module")
def rated_run(llama, tmp_path_factory):
    return train(llama, thumbs(), tmp_path_factory.mktemp("rated") / "run", method="auto")


def asked(run):
    return [json.loads(row)["prompt"] for row in (run.path / "outputs/after.jsonl").open()]


def test_ratings_alone_give_agreement_and_never_a_gain(rated_run):
    summary = rated_run.summary
    assert 0.5 < summary["agreement"]["low"] < summary["agreement"]["high"]
    assert (summary["select"], summary["best_step"]) == ("agreement", 8)
    assert (summary["outcome"], summary["gain"]) == ("not_measured", None)
    assert "picking the longer answer" in summary["verdict"]
    page = rated_run.report.read_text()
    assert all(part in page for part in ("Longer answer wins", "eyebrow before", "--judge me"))
    printed = (rated_run.path / "train.log").read_text()
    assert all(part in printed for part in ("Before  ", f"compare {rated_run} --judge me"))


@pytest.mark.parametrize(
    ("method", "rows"),
    [("a_lol", thumbs()), ("kto", thumbs()), ("dpo", toy.pairs(80)), ("reward_model", thumbs())],
)
def test_every_kind_of_rated_data_gives_agreement(method, rows, llama):
    limit = {"max_completion_tokens": None} if method == "reward_model" else {}
    limit |= {"select": "agreement"} if method == "kto" else {}  # It teaches this model to loop.
    summary = train(llama, rows, method=method, validations=1, **limit).summary
    assert summary["agreement"]["low"] > 0.5
    assert summary["best_step"] > 0


def test_shuffled_ratings_deliver_the_trained_model_and_claim_nothing(llama):
    run = train(llama, thumbs(shuffled=True), method="a_topr")
    assert (run.summary["best_step"], run.summary["predicted_rating"]) == (8, None)
    assert run.summary["verdict"].startswith("No sign that the model learned")
    assert "do not predict their ratings" in run.summary["verdict"]


def test_a_model_that_is_shown_to_be_worse_is_set_aside_and_not_lost(llama, caplog):
    rows, opposite = thumbs(), {"up": "down", "down": "up"}
    val = [row | {"thumbs": opposite[row["thumbs"]]} for row in rows[80:]]
    run = train(llama, rows[:80], method="a_topr", val=toy.write("val.jsonl", val))
    assert run.summary["best_step"] == 0
    assert "the starting model was kept" in run.summary["verdict"]
    assert not any(it.any() for (_, name), it in toy.weights(run).items() if "lora_B" in name)
    last = run.path / "checkpoints" / "model-8"
    assert str(last) in run.summary["notes"][-1]
    upweight.generate(model=last, data=[{"prompt": asked(run)[0]}], out="last.jsonl", **SMALL)
    trained = upweight.compare([run] * 2).runs[0].results.set_aside
    assert trained[0].completion == json.loads(Path("last.jsonl").read_text())["completion"]
    assert "which was set aside" in run.report.read_text()
    groups = [([11, 12], [[3, 6]])]
    old, new = (upweight.load_policy(one, device="cpu").logprobs(groups)[0] for one in (run, last))
    assert not old.allclose(new)
    upweight.generate(model=run, data=toy.prompts(1), device="cpu", out="answers.jsonl")
    assert "holds its starting model" in caplog.text


def test_ratings_that_length_alone_explains_are_learnt_but_prove_nothing(llama):
    rows = thumbs()
    for row in rows:
        row["completion"] = " ".join(row["completion"].split()[:1] * (1 + (row["thumbs"] == "up")))
    run = train(llama, rows, method="auto", validations=1, select="agreement")
    assert (run.summary["best_step"], run.summary["after"]["longer_wins"]) == (8, 1)
    assert run.summary["agreement"]["low"] <= 0.5
    assert run.summary["predicted_rating"] is None


def test_few_single_ratings_are_trained_on_and_not_spent_on_agreement(llama, caplog):
    caplog.set_level("INFO")
    summary = train(llama, thumbs()[:40], steps=1).summary
    assert (summary["select"], summary["best_step"], summary["agreement"]) == (None, 1, None)
    assert "36 to train on, 4 to validate, 0 to test" in caplog.text


@pytest.mark.parametrize(("method", "kept"), [("a_topr", 0), ("sft", 24)])
def test_a_model_that_ratings_have_taught_to_loop_is_set_aside(llama, method, kept):
    rows = [r | {"completion": "fun " * 20} if r["thumbs"] == "up" else r for r in thumbs()]
    run = train(llama, rows, method=method, steps=24, lora_rank=0, max_completion_tokens=12)
    assert run.summary["best_step"] == kept
    assert ("stuck in loops" in run.summary["verdict"]) == (not kept)
    groups, last = [([11, 12], [[3, 6]])], run.path / "checkpoints/model-24"
    start, now = (upweight.load_policy(m, device="cpu").logprobs(groups)[0] for m in (llama, run))
    assert start.allclose(now) == last.exists() == (not kept)


@pytest.mark.parametrize(
    ("liked", "given", "weights"),
    [(10, {}, (3, 1)), (30, {}, (1, 3)), (10, {"undesirable_weight": 2}, (1, 2))],
)
def test_kto_makes_up_for_the_rarer_kind_of_answer(llama, liked, given, weights):
    rows = [row | {"thumbs": "up" if n < liked else "down"} for n, row in enumerate(thumbs()[:40])]
    run = train(llama, rows, method="kto", steps=1, lr=None, val="none", test="none", **given)
    chosen = json.loads((run.path / "plan.json").read_text())["settings"]
    assert (chosen["desirable_weight"], chosen["undesirable_weight"]) == weights
    assert chosen["lr"] == 5e-4


def test_dated_ratings_that_newer_ones_contradict_are_not_trained_on(llama):
    rows = [
        row | {"completion": text, "thumbs": rating, "timestamp": day}
        for row in toy.prompts(30)
        for text, rating, day in (("bad", "up", 1), ("bad", "down", 2), ("fun", "up", 2))
    ]
    for column, count in ((None, 27), ("none", 54)):
        run = train(llama, rows, str(column), method="sft", steps=1, date_column=column)
        assert f"imitates {count} of" in (run.path / "train.log").read_text()


def test_near_misses_are_denoised_and_imitated_and_a_resumed_run_repeats_that(llama):
    draws, rows = random.Random(0), []
    for row in toy.prompts(120):
        last = draws.choice(["fun", "bad"])
        is_liked = (last in toy.NICE) != (draws.random() < 0.15)
        text = " ".join([*toy.OTHER[1:4], last])
        rows.append(row | {"completion": text, "thumbs": "up" if is_liked else "down"})
    settings = {"method": "auto", "max_completion_tokens": 5, "schedule": "constant"}
    run = train(llama, rows, steps=24, lora_rank=0, **settings)
    assert run.summary["method"] == "robust_sft"
    written = {json.loads(row)["completion"] for row in (run.path / "outputs/after.jsonl").open()}
    assert {text.split()[-1] for text in written} == {"fun"}
    rating = run.summary["predicted_rating"]
    assert rating["logged"] < rating["low"] < rating["after"] <= rating["high"]

    again = upweight.evaluate(model=run, data="run.jsonl", out="again", **SMALL)
    assert again.summary["predicted_rating"]["logged"] == pytest.approx(rating["logged"])
    train(llama, rows, "halves", steps=12, lora_rank=0, **settings)
    halves = toy.train("halves", steps=24, resume=True, max_completion_tokens=5)
    assert [r["loss"] for r in toy.updates(halves)] == [r["loss"] for r in toy.updates(run)]


def test_the_user_compares_blind_and_may_stop_and_go_on(rated_run, monkeypatch, capsys):
    from upweight.judges import person

    results = upweight.compare([rated_run] * 2).runs[0].results
    new = {output.prompt: output.completion.strip() for output in results.after}
    shown, sides, budget = [], [], 3

    def choose(_):
        if len(sides) == budget:
            raise KeyboardInterrupt
        assert not shown[-1].reference
        sides.append("A" if shown[-1].texts[0] == new[shown[-1].question] else "B")
        return sides[-1]

    monkeypatch.setattr(person, "shown", lambda request: shown.append(request) or {})
    monkeypatch.setattr("builtins.input", choose)
    assert upweight.compare(rated_run, judge="me", cache_dir="kept").runs[1].win_rate.wins == 3
    budget = None
    main(["compare", str(rated_run), "--judge", "me", "--cache-dir", "kept"])
    differing = sum(new[one.prompt] != one.completion.strip() for one in results.before)
    assert len(sides) == differing
    assert set(sides) == {"A", "B"}
    printed = " ".join(capsys.readouterr().out.split())
    assert f"{differing} won" in printed
    assert "Its answers are better" in printed


def test_a_comparison_needs_a_starting_model(llama, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    run = upweight.evaluate(model=llama, data=toy.prompts(2), out="alone", **SMALL)
    with pytest.raises(UserError, match="no answers of a starting model"):
        upweight.compare(run, judge="me")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("same_model", [True, False])
def test_a_drifting_reward_shows_no_change(sign, same_model, rated_run, llama):
    calls, answers = itertools.count(), itertools.count()

    def drifting(completions):
        level = next(calls)
        return [sign * (level + next(answers) / 10) for _ in completions]

    reference = rated_run if same_model else llama
    summary = upweight.evaluate(
        model=rated_run,
        reference=reference,
        data=toy.prompts(160)[120:],
        reward=drifting,
        out="e",
        **SMALL,
    ).summary
    assert summary["outcome"] == "no_measurable_gain"
    assert abs(summary["gain"]["mean"]) <= (0 if same_model else 0.02)


def test_no_gain_is_claimed_on_respelled_training_prompts(llama):
    test = [{"prompt": row["prompt"].replace(" ", "  ") + " "} for row in toy.prompts(20)]
    settings = {"reward": toy.reward, "val": "none", "test": toy.write("test.jsonl", test)}
    summary = train(llama, toy.logs(), **settings).summary
    assert summary["gain"]["low"] > 0
    assert (summary["outcome"], summary["seen_prompts"]) == ("no_measurable_gain", 20)
    assert summary["warnings"][0].startswith("20 of the 20")


@pytest.mark.parametrize("start", ["run", "exported", "released"])
def test_a_later_run_is_not_tested_on_an_earlier_ones_training(start, rated_run):
    model = Path(shutil.copytree(rated_run, "first"))
    ids = trained_prompts.stored_ids(model / "model")
    if start == "exported":
        main(["export", "first", "--merge", "--out", str(model := Path("merged"))])
    if start == "released":
        (model / "model" / trained_prompts.FILE).unlink()
    later = train(model, thumbs(), seed=5, steps=1, validations=1)
    tested = upweight.read([{"prompt": prompt} for prompt in asked(later)])
    assert len(tested) == 24
    assert not trained_prompts.ids_of(tested) & ids
    assert ids <= trained_prompts.stored_ids(later.model)


def test_an_earlier_runs_training_prompts_are_warned_of(rated_run):
    test = toy.write("test.jsonl", toy.prompts(120))
    later = train(rated_run, toy.logs(130, 1)[120:], test=test, val="none", steps=1)
    assert any(one.startswith("72 of the 120") for one in later.summary["warnings"])
