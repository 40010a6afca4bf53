"""An update without signal changes nothing, and one with a real KL pull still does."""

import itertools

import pytest
import scenes
import tiny
import torch
import toy
from launching import launch
from vllm_mock import vllm  # noqa: F401

from upweight.errors import UserError
from upweight.models.reference import Reference
from upweight.sources.logs.group_baseline import GroupBaseline, Grouped
from upweight.sources.online.loader import RolloutLoader
from upweight.training.checkpoints import Checkpoints

pytestmark = pytest.mark.any_device

ONLINE = ["grpo", "rloo", "dapo", "gspo", "cispo", "dr_grpo", "ppo"]
HALVES = ["bfloat16", "float16"]


def tenth(completions):
    return [0.1] * len(completions)


def nearly_equal(completions):
    return [0.1 + 0.2 - 0.3 if len(text) % 2 else 0.0 for text in completions]


def nearly_equal_penalty(completions):
    return [-0.1 - 0.2 if len(text) % 2 else -0.3 for text in completions]


def spread_over_tokens(completion_ids):
    return [{"tokens": [0.1 / len(ids)] * len(ids)} for ids in completion_ids]


def of_the_prompt(prompts):
    return [len(prompt) / 20 for prompt in prompts]


def wavering():
    """A judge that never gives one answer the same score twice."""
    calls = itertools.count()
    return lambda completions: [next(calls) % 7 / 7 for _ in completions]


def informative_once():
    calls = itertools.count()
    return lambda completions: tenth(completions) if next(calls) else toy.reward(completions)


@pytest.fixture
def train(llama, toy_prompts, tmp_path):
    def run(method, out="run", **settings):
        usual = {"model": llama, "data": toy_prompts, "reward": tenth, "val": "none"}
        usual |= {"test": "none", "steps": 3, "batch_size": 2, "rollout_size": 4, "samples": 3}
        usual |= {"lr": 0.01, "weight_decay": 0.1, "kl_weight": 0.04, "micro_batch_tokens": 16}
        usual |= {"mask_truncated": False} if method == "dapo" else {}
        given = {key: value for key, value in (usual | settings).items() if value is not None}
        return toy.train(tmp_path / out, method=method, **given)

    return run


def weights(run, step):
    return Checkpoints.of_run(run.path).weights(step)


def has_moved(run, since=0):
    then, now = weights(run, since), weights(run, run.summary["steps"])
    return not all(torch.equal(then[name], now[name]) for name in then)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, {}) for method in ONLINE),
        *itertools.product(["grpo", "rloo", "ppo"], ({"dtype": dtype} for dtype in HALVES)),
        ("grpo", {"lora_rank": 0, "max_staleness": 1, "optimizer": "adafactor"}),
        ("rloo", {"scale_rewards": "group"}),
        ("ppo", {"samples": 1, "normalize_rewards": False, "critic": "separate"}),
        ("ppo", {"samples": 1, "batch_size": 1, "rollout_size": 1}),
        *itertools.product(
            ["grpo", "ppo"],
            ({"reward": one} for one in (nearly_equal, spread_over_tokens, of_the_prompt)),
        ),
        *itertools.product(["grpo", "ppo"], [{"reward": wavering(), "top_k": 1}]),
        *(("a_reg", {"rounds": 3, "dtype": dtype}) for dtype in ("float32", *HALVES)),
        ("a_reg", {"rounds": 3, "reward": nearly_equal}),
        ("a_reg", {"rounds": 3, "reward": nearly_equal_penalty}),
        ("a_reg", {"rounds": 3, "reward": of_the_prompt, "rollout_size": 30}),
        ("a_topr", {"rounds": 3, "reward": wavering(), "top_k": 1, "kl_weight": None}),
    ],
)
def test_rewards_that_tell_no_answers_apart_change_nothing(method, settings, train, caplog):
    assert not has_moved(train(method, **settings))
    assert "No update had anything to learn" in caplog.text


@pytest.mark.parametrize(
    ("method", "role", "settings"),
    [
        ("distill", "teacher", {}),
        ("distill", "teacher", {"dtype": "bfloat16", "lora_rank": 0}),
        ("distill", "teacher", {"dtype": "float16"}),
        ("grpo", "reference", {"dtype": "bfloat16", "lora_rank": 0}),
        ("rloo", "reference", {}),
        ("ppo", "reference", {}),
        ("a_reg", "reference", {"rounds": 3}),
    ],
)
def test_another_model_pulls_unless_it_is_a_copy(method, role, settings, train, tmp_path):
    settings = settings | ({"reward": None, "kl_weight": None} if role == "teacher" else {})
    copy, other = (tiny.save(tmp_path / f"model{seed}", "llama", seed=seed) for seed in (0, 1))
    assert not has_moved(train(method, "copy", **settings, **{role: copy}))
    assert has_moved(train(method, "other", **settings, **{role: other}))


@pytest.mark.parametrize("method", ["grpo", "rloo", "ppo"])
def test_the_kl_penalty_alone_draws_the_model_to_its_reference(method, train, tmp_path):
    other = tiny.save(tmp_path / "other", "llama", seed=1)
    sizes = {"steps": 12, "batch_size": 8, "rollout_size": 8, "samples": 8, "rollout_epochs": 1}
    rows = toy.updates(train(method, reference=other, micro_batch_tokens=None, **sizes))
    assert rows[-1]["kl"] < 0.7 * rows[0]["kl"]


@pytest.mark.parametrize("method", ["grpo", "ppo"])
@pytest.mark.parametrize("kl_weight", [0.0, 0.04])
def test_after_the_last_signal_only_a_kl_penalty_moves_the_weights(method, kl_weight, train):
    sizes = {"rollout_size": 2, "rollout_epochs": 1, "samples": 8, "steps": 2, "save_every": 1}
    run = train(method, reward=informative_once(), kl_weight=kl_weight, **sizes)
    assert has_moved(run)
    assert has_moved(run, since=1) == bool(kl_weight)


def test_ppo_whitens_only_the_update_that_holds_the_one_failure(train, spy):
    def one_failure(completions):
        return [0.0] + [1.0] * (len(completions) - 1)

    updates = spy(RolloutLoader, "update")
    train("ppo", reward=one_failure, samples=1, rollout_size=6, rollout_epochs=1)
    taught = [any(one.advantages.any() for one in call.result.items) for call in updates]
    assert sorted(taught) == [False, False, True]


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_continued_run_knows_that_its_model_has_not_moved(method, train):
    train(method, steps=1)
    assert not has_moved(train(method, steps=3, resume=True))


def test_ratings_that_differ_only_by_rounding_are_refused(train, tmp_path):
    rewards = itertools.cycle([-0.3, -0.1 - 0.2])
    data = toy.write(tmp_path / "logs.jsonl", [r | {"reward": next(rewards)} for r in toy.logs(4)])
    with pytest.raises(UserError, match=r"Every reward is -0\.3"):
        train("a_reg", data=data, reward=None, samples=None, rollout_size=None)


def test_equal_siblings_have_no_advantage_however_many_they_are():
    rated = Grouped.of([("easy", 1.0)] * 2 + [("usual", 0.6)] * 6 + [("hard", 0.1)] * 3)
    assert GroupBaseline.fit(rated).advantages(rated) == [0] * 11


@pytest.mark.parametrize("method", ["dpo", "ipo", "kto"])
@pytest.mark.parametrize(
    ("dtype", "lr", "error"),
    [("bfloat16", 0, 1.0), ("bfloat16", 1e-12, 5e-3), ("float32", 1e-12, 5e-6)],
)
def test_margins_that_are_only_rounding_are_ties(method, dtype, lr, error, train, monkeypatch):
    """However large the error, for a model that has not moved."""
    exact = Reference.cached_logprobs

    def rounded(*args):
        return [row + error * (-1) ** number for number, row in enumerate(exact(*args))]

    monkeypatch.setattr(Reference, "cached_logprobs", rounded)
    offline = dict.fromkeys(
        ["reward", "samples", "rollout_size", "kl_weight", "micro_batch_tokens"]
    )
    pairs = toy.pairs(12)
    run = train(method, data=pairs[:4], val=pairs[4:], dtype=dtype, lr=lr, steps=1, **offline)
    assert [row["val/accuracy"] for row in toy.validations(run)] == [0.5, 0.5]
    assert not lr or [row["val/agreement"] for row in toy.validations(run)] == [0.5, 0.5]


def test_a_served_copy_of_the_student_teaches_nothing(train, llama, vllm):  # noqa: F811
    alone = {"reward": None, "kl_weight": None}
    assert not has_moved(train("distill", teacher=vllm(model=llama).address, **alone))


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_several_processes_change_nothing_either(parallel, llama, toy_prompts, tmp_path):
    settings = {"method": "ppo", "model": llama, "reference": llama, "data": toy_prompts}
    settings |= {"reward": tenth, "val": "none", "test": "none", "steps": 2, "batch_size": 3}
    settings |= {"parallel": parallel, "weight_decay": 0.1}
    assert launch(scenes.train, tmp_path, settings) == [str(tmp_path)] * 2
    assert [row["grad_norm"] for row in toy.updates(tmp_path)] == [0, 0]
