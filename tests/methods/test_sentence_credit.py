"""Sentence scores reach the tokens that earned them, online and offline."""

import math
from statistics import fmean

import pytest
import tiny
import torch
import toy
from pytest import approx

import upweight
from upweight.sources.offline import OfflineLoader
from upweight.sources.online.loader import RolloutLoader

BARE = {"val": "none", "test": "none"}
PPO = {"method": "ppo", "rollout_size": 4, "rollout_epochs": 1, "kl_weight": 0, "gae_lambda": 1}
WORD = {index: word for word, index in tiny.VOCABULARY.items()}
HIDDEN = ("<eos>", "<bos>")


def ids_of(text):
    return [tiny.VOCABULARY[word] for word in text.split()]


def by_place(sentences):
    """0.9 for the first sentence, 0.8 for the second, and so on."""
    return [{"sentences": [0.9 - 0.1 * place for place in range(len(row))]} for row in sentences]


@pytest.fixture
def roll_out(gpt2, toy_prompts, tmp_path, spy):
    def run(**settings):
        updates = spy(RolloutLoader, "update")
        usual = {"reward": by_place, "batch_size": 4, "samples": 16, "steps": 1, "temperature": 5}
        usual |= {"model": gpt2, "data": toy_prompts, "max_completion_tokens": 12, **BARE}
        [row] = toy.updates(toy.train(tmp_path / "run", **usual | settings))
        return updates[0].result.items, row

    return run


def assert_on_last_tokens(answers, rewards_of):
    """Checked from the tokens alone: a sentence ends at a mark, or at the last word."""
    for answer in answers:
        words, rewards = [WORD[token] for token in answer.group.completions[0]], rewards_of(answer)
        shown = [place for place, word in enumerate(words) if word not in HIDDEN]
        places = [place for place, reward in enumerate(rewards) if abs(reward) > 1e-5]
        if not shown:
            assert rewards == approx([0] * (len(words) - 1) + [-0.5])
            continue
        assert [rewards[p] for p in places] == approx([0.4, 0.3, 0.2, 0.1][: len(places)], abs=1e-5)
        assert places[-1] == shown[-1]
        assert all(words[place] in ".?:" for place in places[:-1])
    assert any(answer.token_rewards.count_nonzero() > 1 for answer in answers)


def test_ppo_puts_score_minus_neutral_on_each_last_token(roll_out):
    answers, row = roll_out(**PPO, normalize_rewards=False)
    assert_on_last_tokens(answers, lambda answer: answer.token_rewards.tolist())
    assert [a.returns[0] for a in answers] == approx(
        [a.token_rewards.sum().item() for a in answers], abs=1e-5
    )
    assert 0.7 < row["reward"] < 0.9 and row["sentences"] > 1
    assert row["clipped_share"] == 0 < row["loss/value"]


def test_normalising_scales_sentences_alike_and_centres_only_whole_answers(roll_out):
    answers, _ = roll_out(**PPO, gamma=0, reward=[by_place, lambda prompts: [7] * len(prompts)])
    size = math.sqrt(fmean(a.sentence_rewards.square().sum().item() for a in answers))
    assert_on_last_tokens(answers, lambda answer: (size * answer.returns).tolist())


def test_group_methods_compare_the_sums(roll_out):
    answers, _ = roll_out(method="rloo", kl_weight=0, batch_size=1, samples=64)
    assert_on_last_tokens(answers, lambda answer: answer.token_rewards.tolist())
    sums = torch.stack([answer.token_rewards.sum() for answer in answers])
    expected = (sums - sums.mean()) * 64 / 63
    assert [answer.advantages[0] for answer in answers] == approx(expected.tolist(), abs=1e-5)


def logged(prompt, *sentences):
    return {
        "prompt": prompt,
        "completion": " ".join(text for text, _ in sentences),
        "reward": fmean(reward for _, reward in sentences),
        "sentence_rewards": [{"text": text, "reward": reward} for text, reward in sentences],
    }


@pytest.fixture
def learn(gpt2, tmp_path):
    def run(rows, **settings):
        usual = {"model": gpt2, "data": toy.write(tmp_path / "log.jsonl", rows), **BARE}
        return toy.train(tmp_path / "run", **usual | {"max_completion_tokens": 8} | settings)

    return run


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"method": "wbc"}, [0, 0, 0, 0.9, 0.9, 0.9]),
        ({"method": "wbc", "max_completion_tokens": 4}, [0, 0, 0, 0.9]),
        ({"method": "wbc", "max_completion_tokens": 3}, None),
        # The other answer's 0.6 is the baseline. This one's mean is below it, but not all of it is.
        ({"method": "a_lol", "sampling": "none"}, [0, 0, 0, 0.3, 0.3, 0.3]),
    ],
)
def test_a_token_is_weighted_by_its_sentence(settings, weights, learn, spy):
    updates = spy(OfflineLoader, "update")
    rows = [logged("the", ("very bad .", 0), ("good .", 0.9))]
    learn([*rows, {"prompt": "the", "completion": "fun", "reward": 0.6}], steps=1, **settings)
    found = {WORD[d.group.completions[0][0]]: d.advantages for d in updates[0].result.items}
    assert set(found) == ({"very", "fun"} if weights else {"fun"})
    if weights:
        assert found["very"].tolist() == approx(weights)
        assert len(set(found["fun"].tolist())) == 1


@pytest.mark.parametrize(
    "method", ["wbc", "r_gold", "r_lol", "a_lol", "a_lol_ref_free", "a_lol_seq", "a_lol_kl"]
)
def test_the_good_sentence_of_a_mixed_answer_is_learnt_and_the_bad_one_is_not(method, learn, gpt2):
    good, bad = ("great fun .", 1), ("dull plot ?", 0)
    rows = [logged("the film", good, bad), logged("the film", bad, good)]
    run = learn(rows, method=method, steps=12, lr=0.01, batch_size=2, lora_rank=0)
    group = [(ids_of("the film"), [ids_of(good[0]), ids_of(bad[0])])]
    old, new = (upweight.load_policy(m, dtype="float32").logprobs(group) for m in (gpt2, run.model))
    assert new[0].sum() > old[0].sum() + 4
    assert new[1].sum() < old[1].sum()


def test_one_round_of_scoring_is_stored_and_gives_the_weights_of_scoring_afresh(
    learn, spy, tmp_path
):
    updates, reward = spy(OfflineLoader, "update"), "regex,pattern=good,sentences=true"
    rows = [{"prompt": "the", "completion": "bad . good ? bad"}]
    scored = upweight.score(
        toy.write(tmp_path / "raw.jsonl", rows), reward=reward, out=tmp_path / "s.jsonl"
    )
    learn(rows, method="wbc", steps=1, data=str(scored))
    (tmp_path / "run").rename(tmp_path / "first")
    learn(rows, method="wbc", steps=1, reward=reward)
    assert [c.result.items[0].advantages.tolist() for c in updates] == [[0, 0, 1, 1, 0, 0]] * 2
