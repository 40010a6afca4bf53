"""A user's own method, from a file or from Python, and the registry that the others are in."""

import ast
import re
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import scenes
import torch
import toy
from alike import assert_close
from launching import launch
from pytest import approx
from using import SMALL, base, shell  # noqa: F401

import upweight
from upweight import Labels, Logs, Loss, Method, Pairs, Rollouts, Run, Settings, UserError
from upweight.methods.config import config_class
from upweight.methods.registry import registered
from upweight.planning.merging import train_settings, with_flags
from upweight.planning.recipes import load_recipe
from upweight.planning.request import Request
from upweight.settings.losses import PolicyGradientSettings

SOURCE = Path(upweight.__file__).parent
PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text("utf-8")
EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE.partition("## A method")[2], re.DOTALL)[0]
BARE = {"val": "none", "test": "none"}


def reinforce(batch, settings):
    return Loss(-(batch.advantages * batch.logprobs).sum(), per="token")


@pytest.fixture
def slic(gpt2, toy_pairs, tmp_path):
    (tmp_path / "slic.py").write_text(EXAMPLE)
    return {"method": f"{tmp_path}/slic.py:SLIC", "model": gpt2, "data": toy_pairs, "margin": 3}


def test_the_manuals_example_is_short_and_learns(slic, tmp_path):
    assert len(EXAMPLE.splitlines()) < 40
    run = toy.train(tmp_path / "run", steps=8, lr=0.01, **slic)
    assert run.summary["method"] == "slic"
    assert run.summary["after"]["accuracy"] > max(run.summary["before"]["accuracy"], 0.9)
    assert toy.updates(run)[-1]["hinge"] < toy.updates(run)[0]["hinge"] / 2


def test_it_resumes_by_its_folder_alone_and_trains_alike_in_two_processes(slic, tmp_path):
    settings = slic | {"steps": 4, "optimizer": "sgd", "lr": 0.05, "batch_size": 5}
    whole, out = toy.train(tmp_path / "whole", **settings), tmp_path / "parts"
    stopped = launch(scenes.stop_after, 2, signal.SIGTERM, out, settings)
    assert [type(error) for error in stopped] == [KeyboardInterrupt] * 2
    with pytest.raises(UserError, match="--margin was 3"):
        upweight.train(out=out, resume=True, margin=4)
    assert_close(upweight.train(out=out, resume=True), whole)


def test_its_settings_are_flags_and_its_defaults_apply(shell):  # noqa: F811
    Path("slic.py").write_text(EXAMPLE)
    assert "By how many nats" in shell("train --method slic.py:SLIC --help")
    train = f"train --model tiny --data pairs.jsonl --out run {SMALL} --dry-run"
    printed = shell(f"{train} --method=slic.py:SLIC --margin 2")
    assert all(line in printed for line in ("margin: 2.0", "imitation: 0.1", "lr: 0.0005"))
    for flags, told in {
        "--method slic.py:SLIC --margin wide": "--margin: Input should be a valid number",
        "--method slic.py:SLIC --beta 1": "slic does not take --beta",
        "--method slic.py:SLOC": "It has: SLIC",
        "--method absent.py:SLIC": "absent.py does not exist",
        "--method dpo --margin 2": "--margin",
    }.items():
        assert told in shell.refused(f"{train} {flags}")


def test_reinforce_from_python_has_grpos_first_gradient(gpt2, toy_prompts, tmp_path):
    settings = BARE | {"model": gpt2, "data": toy_prompts, "reward": toy.reward, "steps": 1}
    settings |= {"optimizer": "sgd", "lr": 1, "batch_size": 4}
    own = toy.train(tmp_path / "own", method=Method("own", Rollouts(), reinforce), **settings)
    grpo = toy.train(tmp_path / "grpo", method="grpo", **settings)
    assert toy.updates(own)[0]["grad_norm"] > 0.01
    torch.testing.assert_close(toy.weights(own), toy.weights(grpo))


def test_an_object_resumes_when_it_is_passed_again(gpt2, toy_logs, tmp_path):
    def failing(row):
        if row["step"] == 2:
            raise OSError("no tracker")

    settings = {
        "method": Method("own", Logs(), reinforce),
        "model": gpt2,
        "data": toy_logs,
        "steps": 4,
    }
    with pytest.raises(OSError, match="no tracker"):
        toy.train(tmp_path / "run", callbacks=[failing], **settings)
    with pytest.raises(UserError, match="Pass it again from Python"):
        upweight.train(out=tmp_path / "run", resume=True)
    resumed = toy.train(tmp_path / "run", resume=True, **settings)
    assert resumed.summary["select"] == "agreement"
    assert_close(resumed, toy.train(tmp_path / "whole", **settings))


@pytest.mark.parametrize("name", registered())
def test_a_copy_of_any_method_of_ours_is_a_method(name):
    fields = config_class(replace(registered()[name], name="own")).model_fields
    assert fields.keys() == config_class().model_fields.keys()


@pytest.mark.parametrize(
    ("source", "given", "fields"),
    [
        (Logs(), {}, "reference_logprobs rewards sentences"),
        (Logs(reference=False), {}, "rewards sentences"),
        (Logs(reference=False), {"kl_weight": 1}, "reference_logprobs rewards sentences"),
        (Logs(exact_kl=True), {"kl_weight": 1}, "kl rewards sentences"),
        (Pairs(), {}, "reference_logprobs rewards labels"),
        (Pairs(reference=False), {"kl_weight": 1}, "rewards labels"),
        (Labels(), {}, "reference_logprobs labels"),
        (Rollouts(), {"entropy_weight": 1}, "sampled_logprobs rewards entropy"),
        (Rollouts(reference=True), {}, "sampled_logprobs rewards reference_logprobs"),
        (Rollouts("gae"), {"kl_weight": 1}, "sampled_logprobs rewards reference_logprobs values"),
    ],
)
def test_a_batch_has_the_fields_that_the_manual_says(
    source, given, fields, gpt2, toy_logs, toy_pairs, toy_prompts, tmp_path
):
    seen = []

    def recording(batch, settings):
        seen.append({key for key, value in vars(batch).items() if value is not None})
        return reinforce(batch, settings)

    data = {"data": toy_pairs if isinstance(source, Pairs) else toy_logs}
    if isinstance(source, Rollouts):
        data = {"data": toy_prompts, "reward": toy.reward}
    method = Method("m", source, recording, PolicyGradientSettings)
    toy.train(tmp_path, method=method, model=gpt2, steps=1, **data, **given, **BARE)
    always = "logprobs mask advantages old_logprobs group_sizes mismatched_kl max_tokens"
    assert seen and all(one == {*always.split(), *fields.split()} for one in seen)


class Shadowing(Settings):
    batch_size: int = 3


@pytest.mark.parametrize(
    ("method", "told"),
    [
        (Method("m", Pairs(), lambda batch, _: batch.logprobs.sum()), "must return Loss"),
        (Method("m", Pairs(), lambda batch, _: Loss(batch.logprobs)), "must return Loss"),
        (Method("m", Pairs(), lambda b, _: Loss(b.logprobs.sum(), {"a": b.logprobs})), "Mean.of"),
        (Method("m", Pairs(False), lambda b, _: Loss(b.log_ratios.sum())), "reference=True"),
        (Method("m", Logs(), lambda b, _: Loss(b.pairs(b.logprobs)[0].sum())), r"Pairs\(\)"),
        (Method("m", Pairs(), reinforce, Shadowing), "--batch-size is already a setting"),
        (Method("m", Pairs(), reinforce, defaults={"rate": 1}), "Unknown setting 'rate'"),
    ],
)
def test_a_mistake_in_a_method_is_explained(method, told, gpt2, toy_pairs, tmp_path):
    with pytest.raises(UserError, match=told):
        toy.train(tmp_path, method=method, model=gpt2, data=toy_pairs, steps=1, **BARE)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Logs("advantages"),
        lambda: Logs(draw="best"),
        lambda: Rollouts("GAE"),
        lambda: Pairs("no"),
        lambda: Method("m", Pairs, reinforce),
        lambda: Method("m", Pairs(), reinforce, dict),
    ],
)
def test_a_misspelt_part_is_refused(build):
    with pytest.raises(ValueError, match=r"should be|must be"):
        build()


class Natural(Settings):
    """Names that other methods use for something else."""

    beta: float | None = None
    gamma: float = 2.0
    kl_weight: float = 0.1
    entropy_weight: float = 0.1


def penalized(batch, settings):
    terms = settings.kl_weight * batch.log_ratios - settings.entropy_weight * batch.entropy
    return Loss((terms - batch.advantages * batch.logprobs).sum())


def test_its_settings_are_its_own_whatever_their_names(gpt2, toy_logs, tmp_path):
    method = Method("m", Logs(draw="good"), penalized, Natural, {"epochs": 3})
    given = {"method": method, "model": gpt2, "data": toy_logs, "value_epochs": 1}
    run = toy.train(tmp_path / "run", steps=1, gamma=None, **given)
    resumed = Request.of({"method": method, "out": run.path, "resume": True}).settings
    assert dict(resumed.loss_settings()) == dict(Natural())
    repeated = with_flags(load_recipe(run.config) | {"gamma": 5}, {"method": method})
    assert train_settings(repeated).gamma == 5
    assert with_flags({"method": "gone.py:M"}, {"method": "dpo"}) == {"method": "dpo"}


def test_the_held_out_loss_is_minimised_under_any_name(gpt2, toy_logs, tmp_path):
    method = Method("m", Logs("one", reference=False, val_metric="cross_entropy"), reinforce)
    run = toy.train(tmp_path, method=method, model=gpt2, data=toy_logs, steps=4, lr=0.01)
    assert run.summary["best_step"] == 4


@pytest.mark.parametrize("old", registered())
def test_a_runs_config_under_another_method_takes_that_methods_defaults(old):
    given = {"model": "m", "data": "d", "out": "o"}

    def resolved(name, recipe):
        reward = {} if name == "reward_model" else {"reward": "length"}
        teacher = {"teacher": "t"} if name == "distill" else {}
        config = train_settings(with_flags(recipe, {"method": name} | reward | teacher)).resolved()
        return {key: value for key, value in config.items() if key != "rollout_size"}

    stored = resolved(old, given)
    for new in registered():
        assert resolved(new, stored) == resolved(new, given), new


def test_a_setting_newer_than_a_run_cannot_change_on_resuming(gpt2, toy_prompts, tmp_path):
    given = {"model": gpt2, "data": toy_prompts, "reward": "length", "steps": 1} | BARE
    run = toy.train(tmp_path, method="rloo", batch_size=2, **given)
    lines = run.config.read_text().splitlines(keepends=True)
    run.config.write_text("".join(line for line in lines if not line.startswith("scale_rewards")))
    assert upweight.train(out=run, resume=True).finished
    with pytest.raises(UserError, match="--scale-rewards was 'none'"):
        upweight.train(out=run, resume=True, scale_rewards="group")


def test_a_callback_sees_every_row_and_can_end_the_run(gpt2, toy_logs, tmp_path):
    rows = []
    run = toy.train(
        tmp_path,
        method="nll",
        model=gpt2,
        data=toy_logs,
        steps=20,
        callbacks=[rows.append, lambda row: 7, lambda row: torch.tensor(row["step"]) == 3],
    )
    assert rows == toy.metrics(run)
    assert [row["step"] for row in toy.validations(run)] == [0, 3]
    assert (run.finished, run.summary["steps"]) == (True, 3)
    assert "A callback ended the run after 3 of 20 updates." in run.summary["notes"]


def test_one_processs_callback_ends_them_all(gpt2, toy_logs, tmp_path):
    settings = {"model": gpt2, "data": toy_logs, "method": "nll", "callbacks": [scenes.at_step_two]}
    assert launch(scenes.train, tmp_path, settings | {"steps": 9}) == [str(tmp_path)] * 2
    assert Run(tmp_path).summary["steps"] == 2


def test_a_reward_sees_the_run_go_on(gpt2, toy_prompts, tmp_path):
    seen = []

    def watching(completions, trainer_state):
        state = trainer_state
        seen.append((state.global_step, state.max_steps, state.epoch, len(state.log_history)))
        return toy.reward(completions)

    settings = {"reward": watching, "batch_size": 10, "samples": 2, "steps": 3} | BARE
    toy.train(tmp_path, method="grpo", model=gpt2, data=toy_prompts, **settings)
    assert seen == [(step, 3, approx(step / 4), step) for step in range(3)]


def test_no_code_outside_the_methods_names_one():
    # nll is also a metric, and pro a file layout.
    names = registered().keys() - {"nll", "pro"}
    found = [
        f"{path.relative_to(SOURCE)}: {node.value}"
        for path in SOURCE.rglob("*.py")
        if path.parent.name != "methods"
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in names
    ]
    assert not found
