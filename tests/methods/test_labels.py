"""kto: which answers count as desirable, and its estimate of the KL."""

import pytest
import tiny
import toy
from pytest import approx

import upweight
from upweight.sources.offline import OfflineLoader

WORD = {index: word for word, index in tiny.VOCABULARY.items()}
STARS = {"great": 5, "good": 4, "dull": 2, "bad": 1}


def rated(rewards):
    return [
        {"prompt": p, "completion": w, "reward": r}
        for p, (w, r) in zip(["the", "a", "film", "plot"], rewards.items(), strict=False)
    ]


@pytest.fixture
def train(gpt2, tmp_path):
    def run(rows, **settings):
        usual = {"model": gpt2, "data": toy.write(tmp_path / "data.jsonl", rows), "steps": 1}
        return toy.train(
            tmp_path / "run", method="kto", val="none", test="none", **usual | settings
        )

    return run


@pytest.mark.parametrize(
    ("rows", "settings", "desirable", "others"),
    [
        (rated(STARS), {}, "good great", "bad dull"),
        (rated(STARS), {"desirable_above": 4}, "great", "bad dull good"),
        (rated({"good": True, "fun": True, "bad": False, "no": None}), {}, "fun good", "bad"),
        (
            [
                {"prompt": "a", "completion": w, "label": v}
                for w, v in {"fun": True, "bad": False, "no": None}.items()
            ],
            {},
            "fun",
            "bad",
        ),
        ([{"prompt": "the", "chosen": "fun", "rejected": "bad"}], {}, "fun", "bad"),
    ],
)
def test_labels(rows, settings, desirable, others, train, spy):
    settings = settings | {"desirable_weight": 1}  # or the rarer kind would be weighed up
    updates = spy(OfflineLoader, "update")
    run = train(rows, **settings)
    found = {WORD[i.group.completions[0][0]]: i.labels.item() for i in updates[0].result.items}
    assert found == dict.fromkeys(desirable.split(), True) | dict.fromkeys(others.split(), False)
    assert toy.updates(run)[0]["loss"] == approx(0.5, abs=1e-5)


def test_the_kl_is_estimated_on_other_prompts_answers(train, gpt2, tmp_path):
    other, ids = tiny.save(tmp_path / "other", seed=1), tiny.VOCABULARY
    [row] = toy.updates(train(rated({"good": 1, "bad": 0}), reference=other))
    swapped = [([ids["the"]], [[ids["bad"], 0]]), ([ids["a"]], [[ids["good"], 0]])]
    new, old = (
        sum(upweight.load_policy(m, dtype="float32").logprobs(swapped)).sum() for m in (gpt2, other)
    )
    assert row["mismatched_kl"] == approx((new - old).item() / 2, abs=1e-4)


def test_one_kind_of_label_is_refused(train):
    with pytest.raises(upweight.UserError, match="both desirable and undesirable"):
        train(rated({"good": 0.1, "fun": 0.1, "great": 0.1}))
