"""A run that was stopped, in whatever way, goes on as if it had not been."""

import gc
import json
import signal
import weakref

import pytest
import tiny
import toy
from alike import assert_same

from upweight.errors import UserError
from upweight.training.learner import PolicyLearner
from upweight.training.metrics_log import MetricsLog

pytestmark = pytest.mark.any_device

SAMPLED = {"reward": toy.reward, "eval_temperature": 1, "eval_samples": 8, "test": "none"}
REFRESHING = SAMPLED | {"refresh_threshold": 0.01, "steps": None, "epochs": 1.5}
PPO = {"method": "ppo", "batch_size": 4, "rollout_size": 8, "adaptive_kl": 1, "kl_weight": 0.1}


class Crash(BaseException):
    """Like a power cut, it leaves no chance to save."""


def crash():
    raise Crash


@pytest.fixture
def train(gpt2, toy_logs, tmp_path):
    def run(out="run", **settings):
        usual = {"model": gpt2, "data": toy_logs, "steps": 6, "eval_every": 3, "lr": 0.005}
        return toy.train(tmp_path / out, **usual | settings)

    return run


@pytest.fixture
def after_row(monkeypatch):
    """Do something once, as soon as the update or the validation of a step is logged."""
    add, plans = MetricsLog.add, {}

    def adding(self, row, *samples):
        written = add(self, row, *samples)
        plans.pop((row["step"], "loss" not in row), lambda: None)()
        return written

    monkeypatch.setattr(MetricsLog, "add", adding)
    return lambda step, act, validation=False: plans.update({(step, validation): act})


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "a_lol", "warmup_steps": 2},
        {"method": "a_lol", "value_source": "logs"} | REFRESHING,
        {"method": "a_lol_kl", "value_source": "generations"} | REFRESHING,
        {"method": "a_reg"},
        {"method": "auto", "rounds": 3, "rollout_size": 4} | SAMPLED,  # saved within the second
        {"method": "a_lol", "rounds": 2, "rollout_size": 4} | SAMPLED,  # saved between them
        {"method": "nll", "lora_dropout": 0.3, "dtype": "float16"},
        {"method": "dpo", "lora_rank": 0},
        {"method": "reward_model"},
        PPO | SAMPLED,  # four updates to a rollout, so the checkpoint falls within one
        PPO | SAMPLED | {"critic": "separate"},
    ],
    ids=lambda settings: settings["method"],
)
def test_a_resumed_run_equals_an_uninterrupted_one(settings, train, after_row, caplog):
    whole = train("whole", **settings)
    assert ("update 3 is the new reference" in caplog.text) == ("refresh_threshold" in settings)
    after_row(4, crash)
    with pytest.raises(Crash):
        train(**settings)
    assert_same(train(resume=True, **settings), whole)
    assert "Resuming after update 3." in caplog.text


@pytest.mark.parametrize("settings", [{"method": "a_reg"}, PPO | SAMPLED])
def test_a_finished_run_goes_on_as_if_it_had_been_longer(settings, train):
    settings = settings | {"schedule": "constant"}
    train(steps=3, **settings)
    assert_same(train(resume=True, **settings), train("whole", **settings))
    with pytest.raises(UserError, match="--steps was 6, and is now 5"):
        train(resume=True, steps=5, **settings)


@pytest.mark.parametrize(("step", "validation"), [(2, False), (3, False), (3, True), (6, True)])
def test_sigterm_saves_before_any_further_update(step, validation, train, after_row, caplog):
    handler = signal.getsignal(signal.SIGTERM)
    after_row(step, lambda: signal.raise_signal(signal.SIGTERM), validation)
    with pytest.raises(KeyboardInterrupt):
        train(method="nll")
    assert f"Saved after update {step}. Continue with --resume." in caplog.text
    assert signal.getsignal(signal.SIGTERM) is handler
    assert_same(train(resume=True), train("whole", method="nll"))


@pytest.mark.parametrize("failing_call", [1, 2], ids=["validation", "refresh"])
def test_a_reward_that_fails_between_updates_loses_none(failing_call, train, after_row, caplog):
    outage = []

    def service(completions):
        if outage and outage.pop():
            raise UserError("The service is down.")
        return toy.reward(completions)

    settings = REFRESHING | {"reward": service, "value_source": "generations"}
    whole = train("whole", **settings)
    after_row(3, lambda: outage.extend([True, False][:failing_call]))
    with pytest.raises(UserError, match="is down"):
        train(**settings)
    assert_same(train(resume=True, **settings), whole)
    assert "Resuming after update 3." in caplog.text


@pytest.fixture
def crashed(train, after_row, tmp_path):
    """The folder of a run with checkpoints after updates 4 and 5."""
    after_row(6, crash)
    with pytest.raises(Crash):
        train(method="nll", save_every=1)
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("state-5", lambda content: content[:-100]),
        ("state-5", lambda content: content.replace(b"pinned", b"pinhed")),
        ("weights-5", lambda content: b""),
        ("weights-5", lambda content: content[:-100] + bytes(100)),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(file, damage, crashed, train, caplog):
    path = crashed / "checkpoints" / f"{file}.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert_same(train(resume=True), train("whole", method="nll"))
    assert "checkpoint of step 5 is damaged" in caplog.text
    assert "Resuming after update 4." in caplog.text


def test_with_no_whole_checkpoint_the_run_is_not_silently_begun_again(crashed, train):
    for path in crashed.glob("checkpoints/state-*"):
        path.write_bytes(b"")
    for _ in range(2):
        with pytest.raises(UserError, match="No checkpoint"):
            train(resume=True)


@pytest.mark.parametrize("file", ["checkpoints/weights-0.safetensors", "run.json", "plan.json"])
def test_what_every_checkpoint_shares_is_made_again(file, crashed, train, caplog):
    (crashed / file).write_bytes(b"")
    assert_same(train(resume=True), train("whole", method="nll"))
    assert "damaged" in caplog.text


def test_damaged_best_weights_give_way_to_later_ones(crashed, train, caplog):
    (crashed / "checkpoints/weights-3.safetensors").write_bytes(b"")
    assert train(resume=True).summary["best_step"] == 6
    assert "Update 3's weights are damaged" in caplog.text


def test_lost_metrics_do_not_cost_the_run(crashed, train, caplog):
    (crashed / "metrics.jsonl").unlink()
    assert [row["step"] for row in toy.updates(train(resume=True))] == [6]
    assert "metrics.jsonl has lost 7 rows" in caplog.text


def test_a_run_is_continued_only_on_request_and_only_as_it_began(crashed, train, tmp_path):
    files = {path: path.read_bytes() for path in crashed.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=r"already holds a run.*--resume"):
        train(method="nll")
    with pytest.raises(UserError, match=r"--lr was 0.005, and is now 0.1"):
        train(resume=True, lr=0.1)
    with pytest.raises(UserError, match="--top-k was None, and is now 5"):
        train(resume=True, top_k=5)
    assert {path: path.read_bytes() for path in files} == files
    assert train(resume=True, micro_batch_tokens=32, save_every=2).finished


def test_changed_data_is_named(train, after_row, tmp_path):
    data = toy.write(tmp_path / "data.jsonl", toy.logs())
    after_row(4, crash)
    with pytest.raises(Crash):
        train(method="nll", data=data)
    toy.write(data, toy.logs()[1:])
    with pytest.raises(UserError, match=r"data has changed.*with 160 answers.*with 159 answers"):
        train(resume=True, data=data)
    toy.write(data, [toy.logs()[0] | {"completion": "no no"}, *toy.logs()[1:]])
    with pytest.raises(UserError, match="--data still has 40 prompts with 160 answers, but"):
        train(resume=True, data=data)


@pytest.mark.parametrize("key", ["model", "reference"])
def test_a_replaced_model_is_named(key, train, after_row, tmp_path):
    settings = {"method": "dpo", key: tiny.save(tmp_path / "own")}
    after_row(4, crash)
    with pytest.raises(Crash):
        train(**settings)
    tiny.save(tmp_path / "own", seed=1)
    with pytest.raises(UserError, match=f"weights of --{key} have changed"):
        train(resume=True, **settings)
    tiny.save(tmp_path / "own")
    assert train(resume=True, **settings).finished


def test_reward_failures_are_counted_across_a_resume(train, after_row):
    def flaky(completions):
        return [None if place == 0 else len(text) for place, text in enumerate(completions)]

    settings = {"method": "grpo", "reward": flaky, "max_reward_failures": 1, "batch_size": 2}
    after_row(4, crash)
    with pytest.raises(Crash):
        train(**settings)
    notes = train(resume=True, **settings).summary["notes"]
    assert "A reward failed on" in json.dumps(notes)
    assert notes == train("whole", **settings).summary["notes"]


def test_a_finished_run_lets_go_of_its_weights(train, monkeypatch):
    start, held = PolicyLearner.__init__, []

    def watching(self, *args, **options):
        start(self, *args, **options)
        held.extend(map(weakref.ref, self.model.parameters()))

    monkeypatch.setattr(PolicyLearner, "__init__", watching)
    monkeypatch.setattr("upweight.commands.trainer._WORTH_COLLECTING", 0)
    gc.disable()
    try:
        train(method="nll")
        assert {weight() is None for weight in held} == {True}
    finally:
        gc.enable()


def test_a_run_that_made_no_update_leaves_its_folder_to_the_next_try(train):
    settings = {"method": "grpo", "steps": 1, "val": "none", "test": "none"}
    with pytest.raises(UserError, match="returned 0 scores"):
        train(reward=lambda completions: [], **settings)
    assert train(reward=toy.reward, **settings).finished


def test_two_runs_cannot_share_a_folder(train, after_row, tmp_path):
    def intrude():
        with pytest.raises(UserError, match="Another run is writing"):
            train(resume=True)
        with pytest.raises(UserError, match="already holds a run"):
            train(method="nll")
        (tmp_path / "refused").touch()

    after_row(4, intrude)
    assert_same(train(method="nll"), train("whole", method="nll"))
    assert (tmp_path / "refused").exists()
