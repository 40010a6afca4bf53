import json
import subprocess
import sys

import pytest

from upweight.commands.inputs import rewards_for
from upweight.errors import UserError
from upweight.rewards.catalog import MODELS
from upweight.runtime.cache import Cache
from upweight.settings.rewards import CLASSIFIERS, RewardSettings


def parse(reward):
    return RewardSettings.parse({"reward": reward})


def test_options_follow_commas_and_may_hold_commas_themselves():
    model, regex = parse(
        [
            "hf:org/rm:GOOD,weight=0.5,name=x,train=false,template='{prompt}, {completion}'",
            "regex,pattern=^a{1,3}=b",
        ]
    ).reward
    assert (model.use, model.weight, model.name, model.train) == ("hf:org/rm:GOOD", 0.5, "x", False)
    assert model.template == "{prompt}, {completion}"
    assert regex.pattern == "^a{1,3}=b"


def test_default_names():
    specs = parse(["hf:org/rm:GOOD", "hf:runs/first/model", "a/b.py:polite", lambda: 0]).reward
    assert [spec.name for spec in specs] == ["rm", "first", "polite", "lambda"]


def test_settings_are_saved_compactly_and_read_back_equal():
    given = ["tfidf", "f.py:g", {"use": "fluency", "label": 0, "weight": 2.0, "train": False}]
    saved = json.loads(parse(given).model_dump_json())
    assert saved["reward"] == given
    assert RewardSettings.parse(saved) == parse(given)
    assert parse(parse(given).reward) == parse(given)


def test_a_callable_is_saved_as_its_file():
    assert parse(parse).model_dump(mode="json")["reward"] == [f"{__file__}:parse"]


def test_a_callable_without_a_file_explains_itself_when_loaded():
    saved = RewardSettings.parse(parse(lambda completions: []).model_dump(mode="json"))
    with pytest.raises(UserError, match=r"<lambda>.*Pass it again from Python"):
        rewards_for(saved, (), Cache(None), "cpu")


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("fluncy", "Did you mean 'fluency'"),
        ("rewards.py", "FILE.py:FUNCTION"),
        ("tfidf,label=1", "takes no option 'label'"),
        ("length,wieght=2", "takes no option 'wieght'"),
        ("length,weight=nan", "finite"),
        ("regex", "needs a pattern"),
        ("regex,pattern=(", "not a regular expression"),
        ("hf:", "hf:MODEL"),
        ("hf:m:a,label=b", "one label"),
        ({"weight": 2}, "`use`"),
        (3, "a string, a callable or a mapping"),
    ],
)
def test_mistakes_are_named(reward, message):
    with pytest.raises(UserError, match=message):
        parse(reward)


@pytest.mark.parametrize(("reward", "message"), [("safe", "model=FOLDER"), ("no.py:f", "no.py")])
def test_a_mistake_in_one_reward_shows_before_another_loads_its_model(tmp_path, reward, message):
    with pytest.raises(UserError, match=message):
        rewards_for(parse([f"hf:{tmp_path}", reward]), (), Cache(None), "cpu")


def test_every_built_in_model_is_declared():
    assert set(MODELS) == {*CLASSIFIERS, "text_sim"}


def test_rewards_without_a_model_import_no_torch():
    code = "import sys, upweight.commands.score; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
