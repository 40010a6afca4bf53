"""Which logged answers are drawn, for how long, and against which reference."""

import math
from collections import Counter
from itertools import chain

import pytest
import tiny
import torch
import toy
from pytest import approx

import upweight
from upweight.errors import UserError
from upweight.models.reference import Reference
from upweight.sources.offline import OfflineLoader

BARE = {"val": "none", "test": "none", "lr": 0}
WORD = {index: word for word, index in tiny.VOCABULARY.items()}

# With one prompt, the baseline is the others' mean: A = (R - 0.5) · 4/3.
REWARDS = {"great": 1.0, "good": 0.75, "dull": 0.25, "bad": 0.0}
LOG = [{"prompt": "the film", "completion": w, "reward": r} for w, r in REWARDS.items()]
# A = (R - 0.5) · 4/3 again, and one rejected answer beats the baseline.
PAIRS = [
    {"prefix": [["<|prompter|>a", "<|assistant|>"]] * 2, "suffix": words, "reward": rewards}
    for words, rewards in [(["great", "good"], [1.0, 0.75]), (["dull", "bad"], [0.25, 0.0])]
]


@pytest.fixture
def train(gpt2, tmp_path):
    def run(rows, out="run", **settings):
        data = toy.write(tmp_path / "data.jsonl", rows)
        return toy.train(tmp_path / out, **{"model": gpt2, "data": data} | settings)

    return run


def drawn(updates):
    """Each drawn answer's word, with its weight."""
    draws = [draw for call in updates for draw in call.result.items]
    return [
        (WORD[draw.group.completions[0][0]], round(draw.advantages[0].item(), 3)) for draw in draws
    ]


@pytest.mark.parametrize(
    ("rows", "settings", "shares"),
    [
        (LOG, {}, {("great", 0.667): 2 / 3, ("good", 0.333): 1 / 3}),
        (LOG, {"sampling": "good_random"}, {("great", 0.667): 1 / 2, ("good", 0.333): 1 / 2}),
        (
            LOG,
            {"method": "wbc", "sampling": "good_priority"},
            {("great", 1): 1 / 2, ("good", 0.75): 3 / 8, ("dull", 0.25): 1 / 8},
        ),
        (PAIRS, {"reward_scale": "none"}, {("great", 0.667): 1}),
        (PAIRS, {"reward_scale": "none", "sampling": "good_random"}, {("great", 0.667): 1}),
        (
            PAIRS,
            {"reward_scale": "none", "sampling": "all_priority"},
            {("great", 0.667): 2 / 3, ("good", 0.333): 1 / 3},
        ),
    ],
)
def test_answers_are_drawn_in_the_promised_shares(rows, settings, shares, train, spy):
    updates = spy(OfflineLoader, "update")
    train(rows, steps=2, batch_size=400, **BARE | settings)
    counts = Counter(drawn(updates))
    assert {draw: count / 800 for draw, count in counts.items()} == approx(shares, abs=0.05)


def test_without_sampling_a_pass_counts_every_answer_and_pushes_none_down(train, gpt2, spy):
    updates = spy(OfflineLoader, "update")
    run = train(LOG, method="a_lol_ref_free", sampling="none", batch_size=4, epochs=1, **BARE)
    assert sorted(drawn(updates)) == [("good", 0.333), ("great", 0.667)]
    ids = tiny.VOCABULARY
    great, good = upweight.load_policy(gpt2, dtype="float32").logprobs(
        [([ids["the"], ids["film"]], [[ids["great"], 0], [ids["good"], 0]])]
    )
    [row] = toy.updates(run)
    assert row["loss"] == approx(-(2 / 3 * great.sum() + 1 / 3 * good.sum()).item() / 4)
    assert run.summary["advantages"]["kept_share"] == 0.5


@pytest.mark.parametrize(
    ("rows", "settings", "updates"),
    [
        (LOG, {"epochs": 2}, 4),  # half of the 8 answers seen
        (LOG, {"epochs": 2, "sampling": "none"}, 8),
        (LOG, {"epochs": 2, "method": "wbc", "sampling": "good_priority"}, 8),
        (LOG, {"steps": 5}, 5),
        (LOG, {"steps": 5, "shrink_steps": True}, 2),
        (LOG, {"steps": 1, "shrink_steps": True}, 1),
        # Two answers beat the baseline, for two that are preferred.
        (PAIRS, {"epochs": 2, "sampling": "all_priority", "reward_scale": "none"}, 4),
        # 7.000000000000001 in floats
        (toy.logs(25, 1), {"method": "nll", "imitate": "all", "epochs": 0.28}, 7),
    ],
)
def test_the_budget_shrinks_only_where_promised(rows, settings, updates, train):
    assert len(toy.updates(train(rows, batch_size=1, **BARE | settings))) == updates


@pytest.mark.parametrize(("eval_every", "steps"), [(4, [0, 2, 4]), (1, [0, 1, 2, 3, 4])])
def test_the_validation_interval_shrinks_too_but_never_to_zero(eval_every, steps, train, toy_logs):
    run = train(LOG, steps=8, shrink_steps=True, eval_every=eval_every, val=toy_logs)
    assert [row["step"] for row in toy.validations(run)] == steps


def test_a_run_that_never_improves_returns_the_starting_model(train, toy_pairs):
    nice = train(toy.pairs(), "nice", method="nll", steps=8, lr=0.01)
    unkind = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in toy.pairs()]
    run = train(unkind, method="nll", model=nice.path, val=toy_pairs, steps=4, lr=0.01)
    assert run.summary["best_step"] == 0
    torch.testing.assert_close(toy.weights(run), toy.weights(nice), rtol=0, atol=0)
    assert "starting model" in run.summary["verdict"]


@pytest.mark.parametrize("method", ["a_lol_kl", "r_lol"])
def test_each_kl_estimator_measures_its_own_distance(method, train, gpt2, tmp_path):
    other = tiny.save(tmp_path / "other", seed=1)
    ids, size = tiny.VOCABULARY, len(tiny.VOCABULARY)
    prompt = [ids["the"], ids["film"]]

    def table(model):
        """[position, token]: log-probs of every token at the two positions of 'great <eos>'."""
        groups = [(p, [[t] for t in range(size)]) for p in (prompt, [*prompt, ids["great"]])]
        flat = [row.item() for row in upweight.load_policy(model, dtype="float32").logprobs(groups)]
        return flat[:size], flat[size:]

    policy, reference = table(gpt2), table(other)
    gaps = [policy[at][token] - reference[at][token] for at, token in enumerate([ids["great"], 0])]
    everywhere = zip(chain(*policy), chain(*reference), strict=True)
    expected = {
        "kl": sum(gaps),
        "abs": sum(map(abs, gaps)),
        "mse": sum(gap**2 / 2 for gap in gaps),
        "full": sum(math.exp(p) * (p - q) for p, q in everywhere),
    }
    nll = -policy[0][ids["great"]] - policy[1][0]
    settings = BARE | {"method": method, "reference": other, "kl_weight": 0.3, "steps": 1}
    for estimator, kl in expected.items():
        # The one answer that is drawn has a reward, and an advantage, of 1.
        run = train(LOG[::3], estimator, kl_estimator=estimator, sampling="good_random", **settings)
        [row] = toy.updates(run)
        assert (row["kl"], row["loss"]) == approx((kl, nll + 0.3 * kl), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({"method": "a_lol"}, 0),
        ({"method": "a_lol_kl", "kl_estimator": "mse"}, 0),
        ({"method": "a_lol_kl"}, 3),
    ],
)
def test_only_the_full_kl_runs_the_reference_during_training(
    settings, passes, train, spy, monkeypatch
):
    uses = spy(Reference, "active")
    prepare = OfflineLoader.prepare
    monkeypatch.setattr(OfflineLoader, "prepare", lambda *args: (prepare(*args), uses.clear()))
    train(LOG, steps=3, **BARE | settings)
    assert len(uses) == passes


@pytest.mark.parametrize(
    ("rewards", "settings", "message"),
    [
        ([0.2] * 3, {}, "Every reward is 0.2"),
        ([0.1] * 3, {"reward": toy.reward}, "No answer has a positive advantage"),
        ([1] * 20, {"reward": toy.reward}, "No answer has a positive advantage"),
        ([0] * 3, {"method": "wbc"}, "No answer has a positive reward"),
        ([None] * 3, {}, "needs a reward for each answer"),
    ],
)
def test_nothing_to_learn_is_an_error(rewards, settings, message, train):
    logs = toy.logs(len(rewards), 1)
    rows = [row | {"reward": reward} for row, reward in zip(logs, rewards, strict=True)]
    with pytest.raises(UserError, match=message):
        train(rows, **BARE | settings)


@pytest.mark.parametrize("value_source", ["logs", "generations"])
def test_a_refresh_makes_the_best_policy_the_reference(value_source, train, spy):
    updates = spy(OfflineLoader, "update")
    settings = {"reward": toy.reward, "eval_temperature": 1, "eval_samples": 8, "test": "none"}
    settings |= {"steps": 8, "eval_every": 4, "lr": 0.005, "value_source": value_source}
    run = train(toy.logs(), refresh_threshold=0.01, **settings)
    importance = [row["importance_weight"] for row in toy.updates(run)]
    assert importance[3] > 1.2
    assert importance[4] == approx(1, abs=1e-4)

    def baselines(calls):
        """R - A of each draw, which is its prompt's value if weights went to the right rows."""
        draws = [draw for call in calls for draw in call.result.items]
        texts = [" ".join(WORD[t] for t in draw.group.completions[0][:-1]) for draw in draws]
        return [
            toy.niceness(text) - draw.advantages[0].item()
            for text, draw in zip(texts, draws, strict=True)
        ]

    before, after = baselines(updates[:4]), baselines(updates[4:])
    assert max(after) - min(after) < 0.2
    if value_source == "generations":
        assert min(after) > max(before)


def test_a_gain_below_the_threshold_keeps_the_reference(train):
    run = train(toy.logs(), steps=5, eval_every=4, lr=0.005, refresh_threshold=100)
    assert run.summary["best_step"] > 0
    assert toy.updates(run)[4]["importance_weight"] > 1.2


def test_a_policy_that_no_logged_answer_beats_trains_on_to_the_last_step(train, spy, caplog):
    updates = spy(OfflineLoader, "update")

    def perfect_once_trained(completions):
        return [float(bool(updates))] * len(completions)

    settings = {"value_source": "generations", "refresh_threshold": 0, "test": "none"}
    run = train(toy.logs(), reward=perfect_once_trained, steps=4, eval_every=2, **settings)
    assert "the reference stays" in caplog.text
    assert len(toy.updates(run)) == 4


def test_pairs_without_scores_are_scored_by_the_reward_at_hand(train, spy):
    updates = spy(OfflineLoader, "update")
    pairs = [{"prompt": "the film", "chosen": "good bad bad bad", "rejected": "bad"}]
    train(pairs, method="wbc", reward=toy.reward, steps=1, **BARE)
    assert [draw.advantages[0].item() for draw in updates[0].result.items] == [0.25]
