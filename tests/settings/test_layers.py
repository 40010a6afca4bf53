import pytest

from upweight.errors import UserError
from upweight.planning.merging import command_settings, train_settings, with_flags
from upweight.planning.recipes import load_recipe
from upweight.settings.commands import GenerateSettings
from upweight.settings.stored import store_settings


@pytest.fixture
def given(tmp_path):
    stored = {"chat": True, "max_prompt_tokens": 1, "max_completion_tokens": 1, "stop": ["1"]}
    store_settings(stored, tmp_path)
    return {"model": tmp_path, "data": "d", "out": "o"}


@pytest.fixture(params=["train", "generate"])
def layered(request, given, tmp_path):
    def settings(recipe, **flags):
        (path := tmp_path / "recipe.yaml").write_text(recipe)
        if request.param == "generate":
            return command_settings(GenerateSettings, given | flags | {"recipe": path})
        return train_settings(with_flags(load_recipe(path), given | flags))

    return settings


def test_stored_then_task_then_recipe_then_flags(layered):
    settings = layered("task: hh\nmax_completion_tokens: 3\nstop: '3'", stop="4")
    assert (settings.chat, settings.max_prompt_tokens) == (True, 640)
    assert (settings.max_completion_tokens, settings.stop) == (3, ["4"])


def test_null_hides_the_layers_beneath(layered):
    settings = layered("task: hh\nmax_prompt_tokens: null\nchat_template: null")
    assert (settings.max_prompt_tokens, settings.chat_template) == (None, None)


def test_a_recipes_rollouts_do_not_make_generation_random(given):
    settings = command_settings(GenerateSettings, given | {"recipe": "hh-ppo"})
    assert settings.sampling_temperature == 0


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("nll", {"sampling": None, "value_epochs": 10}),
        ("a_lol_kl", {"kl_weight": 0.2, "value_epochs": 3, "sampling": "good_priority"}),
        ("grpo", {"clip": 0.2, "sampling": None}),
        ("reward_model", {"reward": [], "stop": []}),
    ],
)
def test_another_method_leaves_behind_what_was_set_for_the_old(given, method, expected):
    config = train_settings(given | {"reward": "length", "value_epochs": 3, "lr": 0.5}).resolved()
    settings = train_settings(with_flags(config, {"method": method}))
    assert {key: getattr(settings, key) for key in expected} == expected
    assert settings.lr == 0.5


def test_a_recipes_own_mistake_is_not_left_behind(given):
    with pytest.raises(UserError, match="does not take --beta"):
        train_settings(with_flags({"method": "a_lol", "beta": 1}, given | {"method": "a_lol"}))


def test_only_paths_are_made_absolute(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("shared", "none", "d"):
        (tmp_path / name).mkdir()
    flags = {"method": "ppo", "reward": "hf:owner/name:good", "val": "none", "test": "d:dev"}
    config = train_settings(given | flags).resolved()
    assert (config["critic"], config["val"]) == ("shared", "none")
    assert (config["test"], config["reward"]) == (f"{tmp_path}/d:dev", ["hf:owner/name:good"])


@pytest.mark.parametrize(
    ("contents", "named"), [("{", "damaged"), ('{"format_version": 2, "settings": {}}', "newer")]
)
def test_stored_settings_that_cannot_be_read_are_not_ignored(given, contents, named):
    (given["model"] / "upweight.json").write_text(contents)
    with pytest.raises(UserError, match=named):
        train_settings(given)
