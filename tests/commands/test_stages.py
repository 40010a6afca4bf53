import re
import shutil
from pathlib import Path

import pytest
import science
import tiny
import toy
import transformers
from using import snapshot

from upweight import Run
from upweight.commands.stages.plan import plan_stages
from upweight.planning.recipes import load_recipe, shipped_recipes

RECIPE = """
model: tiny
dtype: float32
device: cpu
steps: 2
batch_size: 2
validations: 1
stages:
  - name: sft
    method: sft
    imitate: all
    prompt_template: '${prompt} :'
    max_completion_tokens: 4
  - name: reward_model
    method: reward_model
    data: pairs.jsonl
    steps: 3
  - name: ppo
    method: ppo
    model: ${sft}
    rollout_size: 2
    rollout_epochs: 1
    reward:
      - hf:${reward_model}
      - flaky.py:reward,train=false
"""
FLAKY = """
import os
def reward(completions):
    if os.path.exists("interrupt") and os.path.exists("out/ppo/checkpoints/state-1.safetensors"):
        raise KeyboardInterrupt
    return [0] * len(completions)
"""
TRAIN = "train recipe.yaml --data logs.jsonl --out out"


@pytest.fixture(autouse=True)
def recipe(shell):
    Path("recipe.yaml").write_text(RECIPE)
    Path("flaky.py").write_text(FLAKY)


def test_a_pipeline_runs_resumes_and_skips_what_is_finished(shell):
    Path("interrupt").touch()
    with pytest.raises(SystemExit, match="130"):
        shell(f"{TRAIN} --save-every 1")
    Path("interrupt").unlink()
    earlier = snapshot("out/sft/model") | snapshot("out/reward_model/model")
    printed = shell(TRAIN)
    assert printed.count("already finished") == 2
    assert "Resuming after update 1" in printed
    assert snapshot("out/sft/model") | snapshot("out/reward_model/model") == earlier
    assert [len(toy.updates(f"out/{name}")) for name in ("sft", "reward_model", "ppo")] == [2, 3, 2]
    assert load_recipe("out/ppo/config.yaml")["prompt_template"] == "${prompt} :"  # from sft
    assert load_recipe("out/ppo/config.yaml")["reward"][0]["output"] == "logit"
    assert shell(TRAIN).count("already finished") == 3

    shell("evaluate --recipe recipe.yaml --model out/ppo --data prompts.jsonl --out judged")
    assert "reward/reward_model" in Run.at("judged").summary["after"]
    assert "--lr was" in shell.refused(f"{TRAIN} --set ppo.lr=0.5")
    shutil.rmtree("out/sft")
    assert "earlier sft stage" in shell.refused(TRAIN)


def test_flags_reach_every_stage_but_leave_its_wiring():
    flags = {"data": "d", "out": "/o", "epochs": 4, "model": "big", "reward": "length", "lr": 1}
    stages = plan_stages(load_recipe("recipe.yaml"), flags, {"ppo.lr": 2})
    sft, judge, ppo = (stage.values for stage in stages)
    assert [(s["epochs"], s.get("steps"), s["lr"]) for s in (sft, judge, ppo)] == [
        (4, None, 1),
        (4, None, 1),
        (4, None, 2),
    ]
    assert [stage["model"] for stage in (sft, judge, ppo)] == ["big", "big", "/o/sft"]
    assert (sft["reward"], judge.get("reward")) == ("length", None)
    assert ppo["reward"][0] == "hf:/o/reward_model"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--set ppo.lr=fast", "--lr"),
        ("--set ppo.lrr=1", "Did you mean 'lr'"),
        ("--set pop.lr=1", "The stages are: sft, reward_model, ppo"),
        ("--set ppo.select=rewrd", "Did you mean 'reward'"),
        ("--set reward_model.data=absent.jsonl", "absent.jsonl does not exist"),
        ("--set reward_model.data=prompts.jsonl", "learns from answers"),
        ("--set sft.model=${ppo}", "names no earlier stage"),
        ("--beta 0.5", "No stage of this recipe takes --beta"),
    ],
)
def test_a_mistake_in_any_stage_shows_before_the_first_one_runs(shell, flags, named):
    assert named in shell.refused(f"{TRAIN} {flags}")
    assert not Path("out").exists()


@pytest.fixture(scope="module")
def small_models(tmp_path_factory):
    """By a word in the names of the published models that they stand in for."""
    folder = tmp_path_factory.mktemp("models")
    causal = tiny.save(folder / "causal", n_layer=1, n_positions=1024)
    template = "{% for turn in messages %}{{ turn.content }} {{ eos_token }} {% endfor %}"
    Path(causal, "chat_template.jinja").write_text(template)
    encoder = tiny.save(folder / "bert", "bert", auto=transformers.AutoModel)
    return {"t5|flan": tiny.save(folder / "t5", "t5"), "bert": encoder, "gpt|instruct": causal}


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_passes_a_dry_run(shell, name, small_models):
    recipe = load_recipe(name)
    for model in {part.get("model", "") for part in (recipe, *recipe.get("stages", []))}:
        for words, small in small_models.items():
            if re.search(words, model, re.IGNORECASE) and not Path(model).exists():
                Path(model).parent.mkdir(exist_ok=True)
                Path(model).symlink_to(small)  # A folder's name hides the hub's.
    columns = {"head": "h", "relation": "r", "knowledge": "k", "answers": ["a"]}
    columns |= {"question": "q", "context": "c"}
    Path("data/pairs").mkdir(parents=True)
    for folder in ("data", "data/pairs"):
        toy.write(f"{folder}/train.jsonl", [row | columns for row in toy.pairs(12)])
    data = science.write("science", science.problems()) if name.startswith("ares") else "data"
    # What these stand in for, WordNet and a hub data set, would have to be downloaded.
    flags = {
        "squad": "--set reward_model.data=pairs.jsonl",
        **dict.fromkeys(("xsum", "cnn_dailymail", "iwslt"), "--metrics bleu --select bleu"),
        **dict.fromkeys(("hh", "hh-dpo", "hh-pro", "hh-ppo"), "--optimizer adamw"),
    }
    printed = shell(f"train {name} --data {data} --out out --dry-run {flags.get(name, '')}")
    shown = printed.count("\nmethod: ") + printed.count("\ncommand: ")
    assert shown == len(recipe.get("stages", [recipe]))
    assert "not estimated" not in printed or not Path(recipe["model"]).exists()
    assert not Path("out").exists()
