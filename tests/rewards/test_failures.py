"""What a failure is put down to, what it counts as, and what is asked again."""

import socket
import subprocess
from urllib.error import HTTPError

import pytest
from rewarding import answers, load, totals

from upweight.data.records import Answer
from upweight.rewards.failures import RewardFailure


def number(completions):
    return [None if text == "none" else float(text) for text in completions]


def counted(rewards, *texts, **options):
    return [score.total for score in rewards.counted(rewards.score(answers(*texts)), **options)]


def ranks(prompts, completions):
    """The share of a prompt's answers that each is at least as large as."""
    rows = list(zip(prompts, map(float, completions), strict=True))
    groups = [[other for p, other in rows if p == prompt] for prompt, _ in rows]
    return [
        sum(own >= other for other in group) / len(group)
        for (_, own), group in zip(rows, groups, strict=True)
    ]


def grouped(**texts):
    return [Answer(prompt, text) for prompt, own in texts.items() for text in own]


def test_a_failure_that_the_answer_caused_counts_as_the_worst_score():
    rewards = load(number)
    assert counted(rewards, "oops") == [None]  # Nothing shows yet that the reward works.
    assert counted(rewards, "3", "oops", "nan", "none") == [3, 0, 0, None]
    assert counted(rewards, "-2", "oops") == [-2, -2]
    resumed = load(number)
    resumed.load_state(rewards.state())
    assert counted(resumed, "-1", "oops") == [-1, -2]
    assert counted(resumed, "-1", "oops", afresh=True) == [-1, -1]


def test_a_failed_penalty_is_the_largest():
    rewards = load({"use": number, "weight": -1}, "length")
    failed = rewards.counted(rewards.score(answers("4", "0", "oops")))[-1]
    assert (failed.total, failed.components) == (-3, {"number": 4, "length": 1})


def test_training_puts_a_failure_below_a_reward_that_is_always_zero():
    assert counted(load(number), "0", "oops", for_training=True) == [0, -1]


def test_online_a_failure_earns_no_more_than_poor_sentences():
    def by_sentence(completions):
        return [float("nan" if "Oops" in text else 0) for text in completions]

    rewards = load({"use": by_sentence, "sentences": True})
    poor, failed = rewards.counted(rewards.score(answers("Bad one. Worse one.", "Oops.")))
    assert failed.total - failed.sentence_part == sum(s.credit for s in poor.sentences) == -1


def wrapped(error):
    outer = RuntimeError("no score")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ConnectionRefusedError(), "outage"),
        (wrapped(socket.gaierror()), "outage"),
        (HTTPError("", 429, "busy", {}, None), "outage"),
        (HTTPError("", 400, "filtered", {}, None), "answer"),
        (subprocess.TimeoutExpired("tests", 1), "answer"),
        (BrokenPipeError(), "answer"),
        (KeyError("field"), "answer"),
    ],
)
def test_an_outage_is_told_from_a_bad_answer(error, cause):
    def reward(completions):
        if "x" in completions:
            raise error
        return [1] * len(completions)

    rewards = load(reward)
    _, failed = rewards.counted(rewards.score(answers("a", "x")))
    assert (failed.cause, failed.had_outage) == (cause, cause == "outage")
    assert failed.total == (None if cause == "outage" else 0)


def test_a_reward_that_fails_on_what_it_had_scored_has_an_outage():
    down = []

    def reward(completions):
        assert not down
        return number(completions)

    rewards = load(reward)
    assert counted(rewards, "1") + counted(rewards, "oops", "nan") == [1, 0, 0]
    down.append(True)
    assert counted(rewards, "2", "3") == [None, None]


def test_prompts_that_no_reward_applies_to_stop_nothing_unless_they_are_all():
    rewards = load({"use": number, "optional": True}, max_failures=0.5)
    assert counted(rewards, "none", "none") == [None, None]
    rewards.require_healthy()
    rewards.score(answers(*["none"] * 200))
    with pytest.raises(RewardFailure):
        rewards.require_healthy()
    assert counted(rewards, "1", "none") == [1, None]
    rewards.score(answers(*["none"] * 200))
    rewards.require_healthy()


def test_after_a_failed_call_answers_are_still_scored_side_by_side():
    sizes = []

    def busy(prompts, completions):
        sizes.append(len(prompts))
        if len(sizes) <= 2:
            raise ConnectionError
        return ranks(prompts, completions)

    assert totals(busy, *grouped(a="12", b="43")) == [0.5, 1, 1, 0.5]
    assert sizes == [4, 2, 2, 2]
    assert totals(ranks, *grouped(a="1x2", b="43")) == [0.5, None, 1, 1, 0.5]


def test_the_cache_keeps_a_score_only_for_the_same_rivals(tmp_path):
    def cached(texts):
        return totals({"use": ranks, "cache": True}, *grouped(a=texts), cache=tmp_path)

    assert cached("12") == [0.5, 1]
    assert cached("23") == [0.5, 1]
    assert cached("1223") == cached("1223") == [0.25, 0.75, 0.75, 1]


@pytest.mark.parametrize("is_lazy", [False, True])
def test_an_edit_to_an_imported_module_is_scored_again(is_lazy, tmp_path):
    name = f"marks_{is_lazy}"
    (package := tmp_path / name).mkdir()
    (package / "__init__.py").write_text("from .scale import TOP")
    lines = [f"from {name} import TOP", "def mark(completions):", " return [TOP]"]
    lines[:2] = [lines[1], f" {lines[0]}"] if is_lazy else lines[:2]
    (tmp_path / "r.py").write_text("\n".join(lines))
    reward, fingerprints = f"{tmp_path}/r.py:mark,cache=true", set()
    for top in (1, 2, 1):
        (package / "scale.py").write_text(f"import json\nTOP = {top}")
        assert totals(reward, "a", cache=tmp_path) == [top]
        fingerprints.add(load(reward).fingerprint)
    assert len(fingerprints) == 2


def test_no_column_passes_for_what_the_model_wrote():
    given = {}

    def reward(**keywords):
        given.update(keywords)
        return [1]

    own = {"thinking": "Hm", "final_answers": "Yes.", "truncated": False}
    columns = dict.fromkeys([*own, "sentences", "trainer_state", "log_metric"], "data")
    totals(reward, Answer("", "<think>Hm</think>Yes.", columns))
    assert {name: given[name][0] for name in own} == own
    assert given["data_thinking"] == given["data_sentences"] == ["data"] != given["sentences"]
    assert given["trainer_state"].global_step == 0 and callable(given["log_metric"])
