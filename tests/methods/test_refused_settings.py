"""A method takes only the settings that it reads."""

import sys
from pathlib import Path

import pytest
import torch
import toy

import upweight
from upweight.errors import UserError
from upweight.losses.batch import Batch, Values
from upweight.methods.config import TrainConfig
from upweight.methods.registry import refused_keys, registered
from upweight.settings.base import Settings
from upweight.settings.sources import BaselineSettings, DrawSettings, ImitationSettings
from upweight.sources.source import keys_of

METHODS = registered()
SOURCE = Path(upweight.__file__).parent


def watch_reads(monkeypatch, *folders):
    """The attributes of settings that code in these folders reads from now on."""
    read, places = set(), tuple(str(SOURCE / folder) for folder in folders)

    def reading(self, name):
        if sys._getframe(1).f_code.co_filename.startswith(places):
            read.add(name)
        return object.__getattribute__(self, name)

    monkeypatch.setattr(Settings, "__getattribute__", reading, raising=False)
    return read


@pytest.mark.parametrize("name", [name for name in METHODS if name != "reward_model"])
def test_a_loss_reads_each_of_its_settings(name, monkeypatch):
    method, ones = METHODS[name], torch.ones(2, 3)
    by_token = dict.fromkeys(("reference_logprobs", "kl", "entropy", "teacher_kl"), -ones)
    by_answer = {"rewards": torch.tensor([1.0, 0.0]), "labels": torch.tensor([True, False])}
    own = {"values": Values(ones, ones, ones), "sentences": 0 * ones.long(), "group_sizes": [2]}
    batch = Batch(-ones, ones.bool(), ones, -ones, max_tokens=3, **by_token | by_answer | own)
    keys = set(method.settings.model_fields)
    usual = {key: value for key, value in method.defaults_for({}).items() if key in keys}
    with_kl = usual | dict.fromkeys(keys & {"kl_weight"}, 0.1)
    robust = usual | dict.fromkeys(keys & {"dpo_loss"}, "robust")
    variants = [method.settings.parse(values) for values in (usual, with_kl, robust)]
    read = watch_reads(monkeypatch, "methods", "losses", "settings/losses.py")
    for settings in variants:
        method.loss(batch, settings)
    # ppo and rloo take the KL penalty off the rewards, which is their source's work.
    assert keys - read <= method.source.takes(False) & {"kl_weight"}


@pytest.mark.parametrize("name", ["nll", "wbc", "a_lol", "a_topr"])
def test_a_run_on_logs_reads_each_setting_that_its_source_takes(name, gpt2, tmp_path, monkeypatch):
    rows = [row | {"reward": number % 3 / 2} for number, row in enumerate(toy.logs(8, 1))]
    data = toy.write(tmp_path / "data.jsonl", rows)
    read = watch_reads(monkeypatch, "sources", "models/value_estimator.py")
    toy.train(tmp_path / "run", method=name, model=gpt2, data=data, val=data, steps=1, test="none")
    taken = METHODS[name].takes() & keys_of(BaselineSettings, DrawSettings, ImitationSettings)
    # The threshold is read only after a gain, which test_offline.py brings about.
    assert taken - read <= {"refresh_threshold"}


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        ("sft wbc r_gold a_lol_kl a_lol_ref_free", {"clip": 0.9}),
        ("sft wbc r_gold r_lol", {"value_source": "logs", "value_lr": 0.1, "shrink_steps": True}),
        ("sft", {"reward_scale": "none", "max_value": 1, "sampling": "none"}),
        ("wbc a_topr dpo", {"imitate": "all"}),
        ("reward_model", {"judge_timeout": 5, "reward_timeout": 5, "max_image_size": 64}),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(names, settings):
    for name in names.split():
        for key, value in settings.items():
            with pytest.raises(UserError, match=f"does not take --{key.replace('_', '-')}"):
                TrainConfig.of({"method": name, "model": "m", "data": "d", "out": "o", key: value})


def test_no_method_has_a_default_for_a_setting_that_it_refuses():
    for method in METHODS.values():
        assert not method.defaults_for({}).keys() & refused_keys(method), method.name
