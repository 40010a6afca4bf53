import re

import pytest
import yaml

from upweight.commands.stages.plan import plan_stages
from upweight.data.records import Completion, Example
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.methods.registry import auto_choices, find_method
from upweight.planning.merging import train_settings
from upweight.planning.recipes import load_recipe, shipped_recipes
from upweight.planning.selection import require_selectable
from upweight.tasks.registry import TASKS


@pytest.fixture
def load(tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_text(text, encoding=encoding)
        return load_recipe(tmp_path / "recipe.yaml")

    return run


def test_values_mean_what_they_look_like(load):
    text = "lr: 1e-5\nclip: off\nstop: [no, 010, 1:30, 2024-01-02]\nval: none\nchat: true\ntest:\n"
    assert load(text + "batch-size: 1_000\nbeta: .5") == {
        "lr": 1e-5,
        "clip": "off",
        "stop": ["no", "010", "1:30", "2024-01-02"],
        "val": "none",
        "chat": True,
        "test": None,
        "batch_size": 1000,
        "beta": 0.5,
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_are_honoured(load, encoding):
    assert load("stop: é\r\n", encoding) == {"stop": "é"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_size: 1\nbatch-size: 2", "line 2: 'batch-size' is set twice"),
        ("lr: 1\nprompt_template: {prompt} A:", "line 2: not valid YAML"),
        ("model: !!python/name:os.getcwd", "not valid YAML"),
        ("steps: !!int many", "not valid YAML"),
        ("", "holds no settings"),
        ("extends: recipe.yaml", "extending itself"),
        ("extends: [a, b]", "one recipe's name"),
        ("extends: imdb-smal", "Did you mean 'imdb-small'"),
        ("stages: {sft: {}}", "takes a list"),
        ("stages: [{name: a}, {name: a}]", "stage 2 needs a `name`"),
        ("stages: [{name: a, repeat: 3}]", "as `rounds: 3`"),
        ("stages: [{name: ../a}]", "stage 1 needs a `name`"),
    ],
)
def test_faults_name_their_cause(load, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(text)


def test_another_encoding_is_detected(load):
    text = "Répondez en français, et évitez les détails inutiles."
    assert load(f"system_prompt: {text}", "cp1252") == {"system_prompt": text}


def test_extending_pairs_stages_by_name_and_replaces_the_budget(load, tmp_path):
    stages = [{"name": "a", "lr": 1}, {"name": "b", "epochs": 2, "lr": 2}]
    (tmp_path / "base.yaml").write_text(yaml.dump({"seed": 1, "epochs": 3, "stages": stages}))
    assert load("extends: base.yaml\nsteps: 5\nstages: [{name: b, steps: 7}, {name: c}]") == {
        "seed": 1,
        "steps": 5,
        "stages": [{"name": "a", "lr": 1}, {"name": "b", "steps": 7, "lr": 2}, {"name": "c"}],
    }


def test_every_task_has_a_recipe_and_every_recipe_a_small_form():
    full = {name for name in shipped_recipes() if not name.endswith("-small")}
    within_ares = {stage.get("task") for stage in load_recipe("ares")["stages"]}
    others = {"hh-dpo", "hh-pro", "hh-ppo", "gsm8k-grpo", "ares", "ares-large"}
    assert full == TASKS.keys() - within_ares | others
    assert set(shipped_recipes()) - full == {f"{name}-small" for name in full - {"ares-large"}}


def trainings(name):
    """The values of each stage that trains, or of a recipe without stages."""
    recipe, flags = load_recipe(name), {"data": "d", "out": "o"}
    stages = plan_stages(recipe, flags, {}) if "stages" in recipe else []
    return [stage.values for stage in stages if stage.command == "train"] or [recipe | flags]


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_leaves_nothing_that_changes_its_result_to_be_chosen(name):
    for values in trainings(name):
        settings = train_settings(values)
        task = TASKS[values["task"]].defaults if "task" in values else {}
        stated = {key for key, value in {**task, **values}.items() if value is not None}
        assert {"method", "lr", "batch_size", "seed"} <= stated
        assert stated & {"steps", "epochs"}
        # The tasks that have a template are conversations, which always go through one.
        assert "chat" in stated or "chat_template" in task or settings.method == "reward_model"
        assert "quantize" in stated or settings.lora_rank == 0
        assert "kl_weight" in stated or settings.method != "grpo"
        if settings.method == "nll" and values.get("task") != "gsm8k":  # which has no ratings
            assert settings.imitate == "all"


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_stage_of_a_shipped_recipe_is_valid(name):
    for settings in map(train_settings, trainings(name)):
        own = (find_method(settings.method) or auto_choices("scores")[0]).source.val_metrics(
            settings
        )
        require_selectable(settings, Splits([], val=[Example("p", [Completion("c")])]), own)
        if name.endswith("-small"):
            assert settings.beams == 1
            assert "meteor" not in settings.metrics
