"""Which comparisons data gives, and what DPO and PRO make of them."""

import math

import pytest
import tiny
import torch
import toy
from pytest import approx

import upweight
from upweight.errors import UserError
from upweight.sources.comparisons.accuracy import accuracy
from upweight.sources.comparisons.rankings import pairs_of, rankings_of

ONCE = {"val": "none", "test": "none", "steps": 1}


@pytest.fixture
def train(gpt2, tmp_path):
    def run(rows, **settings):
        data = toy.write(tmp_path / "data.jsonl", rows)
        return toy.train(tmp_path / "run", model=gpt2, data=data, **ONCE | settings)

    return run


@pytest.fixture
def read(tmp_path):
    return lambda rows: upweight.read(toy.write(tmp_path / "data.jsonl", rows))


@pytest.fixture
def logprob(gpt2, tmp_path):
    """The starting model's summed log-prob of an answer to the data's prompt, end included."""
    policy = upweight.load_policy(gpt2, dtype="float32")

    def summed(answer):
        prompt = policy.codec.prompt_ids(upweight.read(tmp_path / "data.jsonl")[0])
        ids = [tiny.VOCABULARY[word] for word in answer.split()]
        return policy.logprobs([(prompt, [[*ids, 0]])])[0].sum().item()

    return summed


def spelt(examples, rankings):
    return ["".join(examples[r.example].completions[p].text for p in r.places) for r in rankings]


@pytest.mark.parametrize("one_row", [True, False])
@pytest.mark.parametrize(
    ("rewards", "rankings", "pairs"),
    [
        ([1, 3, 2], ["bca"], ["bc", "ba"]),
        ([1, 1, 0], ["ac", "bc"], ["ac", "bc"]),
        ([1, 0, 0], ["ab", "ac"], ["ab", "ac"]),
        ([2, 1, 1, 0], ["abd", "acd"], ["ab", "ad", "ac"]),
        ([2, 1, 0, 0], ["abc", "ad"], ["ab", "ac", "ad"]),
        ([1, 1], [], []),
    ],
)
def test_answers_of_equal_reward_are_never_compared(rewards, rankings, pairs, one_row, read):
    texts = list("abcd"[: len(rewards)])
    rows = [
        {"prompt": "p", "completion": t, "reward": r} for t, r in zip(texts, rewards, strict=True)
    ]
    examples = read(
        [{"prompt": "p", "completions": texts, "rewards": rewards}] if one_row else rows
    )
    assert spelt(examples, rankings_of(examples)) == rankings
    assert spelt(examples, pairs_of(rankings_of(examples))) == pairs


@pytest.mark.parametrize("scores", [(7, 7), (2, 9)])
def test_a_stated_choice_stands_whatever_its_scores(scores, read):
    row = {"prompt": "p", "chosen": "a", "rejected": "b"}
    examples = read([row | dict(zip(("score_chosen", "score_rejected"), scores, strict=True))] * 2)
    assert [one.reward for one in examples[0].completions[:2]] == list(scores)
    assert spelt(examples, pairs_of(rankings_of(examples))) == ["ab", "ab"]


def test_accuracy_stands_beside_the_longer_answer_baseline(read):
    texts = [("long", "s"), ("long", "s"), ("s", "long"), ("s", "t")]
    examples = read(
        [{"prompt": str(n), "chosen": a, "rejected": b} for n, (a, b) in enumerate(texts)]
    )
    rankings = rankings_of(examples)
    scores = torch.tensor([1, 0, 0, 1, 0, 1, 2.15, 2])  # The last two may be equal.
    measured = accuracy(examples, rankings, rankings, scores, torch.full((8,), 0.1))
    assert measured.metrics == {"accuracy": 1.5 / 4, "longer_wins": 2.5 / 4}


@pytest.mark.parametrize("method", ["dpo", "pro"])
def test_pairs_that_truncation_makes_identical_are_dropped_and_counted(method, train, caplog):
    alike = {"prompt": "a film", "chosen": "very very good", "rejected": "very very bad"}
    settings = {"method": method, "max_completion_tokens": 2, "batch_size": 1}
    settings |= {"steps": None, "epochs": 1}
    with pytest.raises(UserError, match="Raise --max-completion-tokens"):
        train([alike], **settings)
    assert len(toy.updates(train([*toy.pairs(3), alike, alike], **settings))) == 3
    assert "Left out 2 comparisons" in caplog.text


def test_data_without_comparisons_is_refused(train):
    with pytest.raises(UserError, match="holds none"):
        train(toy.logs(8, 1), method="dpo")


def test_reference_free_dpo_compares_the_policys_own_logprobs(train, logprob):
    pair = {"prompt": "the film", "chosen": "very good", "rejected": "bad"}
    [row] = toy.updates(train([pair], method="dpo", reference_free=True, beta=0.3))
    chosen, rejected = logprob("very good"), logprob("bad")
    assert (row["chosen_logprob"], row["rejected_logprob"]) == approx((chosen, rejected))
    assert row["loss"] == approx(math.log1p(math.exp(-0.3 * (chosen - rejected))))


def test_dpo_reports_held_out_accuracy(train):
    summary = train(toy.pairs(), method="dpo", test=None, steps=8, lr=0.01).summary
    assert summary["before"]["preference_loss"] == approx(math.log(2))
    assert (summary["before"]["accuracy"], summary["after"]["accuracy"]) == (0.5, 1)


def pro_row(answers, rewards, sft_index):
    prefix = [["<|prompter|>the film", "<|assistant|>"]] * len(answers)
    return {"prefix": prefix, "suffix": answers, "reward": rewards, "sft_index": sft_index}


def test_pro_ranks_three_answers(train, logprob):
    answers = ["very good", "long", "not fun ."]
    row = pro_row(answers, [2.0, 0.5, -1.0], sft_index=1)
    [logged] = toy.updates(train([row], method="pro"))
    a, b, c = (logprob(answer) / (len(answer.split()) + 1) for answer in answers)
    ranks = [[3 * a, 1.5 * b, 3 * c], [1.5 * b, 1.5 * c]]
    ranking = sum(torch.tensor(rank).logsumexp(0).item() - rank[0] for rank in ranks)
    assert logged["loss"] == approx(ranking - 0.05 * 2**2 * logprob("long"), abs=1e-4)


def test_pro_finds_the_supervised_answer_when_a_tie_splits_its_ranking(train, logprob):
    row = pro_row(["good", "bad", "dull"], [1.0, 0.0, 0.0], sft_index=2)
    [logged] = toy.updates(train([row], method="pro"))
    assert logged["loss/sft"] == approx(-0.05 * (logprob("good") + logprob("dull")) / 2)


def test_a_wrong_sft_index_is_refused_before_a_model_loads(train):
    with pytest.raises(UserError, match="sft_index is 2 in a ranking of 2"):
        train([pro_row(["good", "bad"], [1, 0], 2)], method="pro", dry_run=True)
