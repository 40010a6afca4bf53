"""What has changed under a run, a model or a stage is named."""

import shutil
from pathlib import Path

import pytest
import tiny
import toy
from using import SMALL

import upweight
from upweight.errors import UserError

TRAIN = f"train --data logs.jsonl --val none --test none --batch-size 2 {SMALL}"


def test_an_adapter_knows_its_base(shell):
    tiny.save("own", n_layer=1)
    shell(f"{TRAIN} --model own --method nll --steps 1 --out run")
    shell(f"{TRAIN} --model own --method reward_model --steps 1 --out scorer")
    first = upweight.score("logs.jsonl", reward="hf:scorer", out="first.jsonl")
    tiny.save("own", n_layer=1, seed=1)
    second = upweight.score("logs.jsonl", reward="hf:scorer", out="second.jsonl")
    assert first.read_bytes() == second.read_bytes()  # A reward model has its own copy of the base.
    Path("scorer/model/model.safetensors").unlink()
    for line in (
        "export run --merge --out merged",
        "score logs.jsonl --reward hf:scorer --out s.jsonl",
    ):
        assert "own have changed since the adapter" in shell.refused(line)
    upweight.load_policy("run", base_model="own")
    shell("export run --base-model own --out moved")
    upweight.load_policy("moved")
    with pytest.raises(UserError, match="--base-model"):
        upweight.load_policy("run")
    tiny.save("own", n_layer=1)
    upweight.load_policy("run")


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_reward_that_was_edited_before_a_resume_is_named(is_edited, shell):
    shell(f"{TRAIN} --model tiny --method grpo --reward r.py:nice --steps 1 --out run")
    Path("r.py").write_text(Path("r.py").read_text().replace("/ 4", "/ 2" if is_edited else "/ 4"))
    assert ("r.py was edited since" in shell("train --resume --out run")) == is_edited
    for resumes in range(2):
        Path("run/summary.json").unlink()
        assert ("start in another --out" in shell("train --resume --out run")) == (
            is_edited and not resumes
        )
        warnings = upweight.Run.at("run").summary["warnings"]
        assert sum("r.py was edited after update 1" in one for one in warnings) == is_edited


def test_a_run_is_made_longer_however_it_ended_while_it_has_its_checkpoints(shell):
    given = {"model": "tiny", "data": "logs.jsonl", "method": "nll", "val": "none", "epochs": 1}
    run = toy.train("run", callbacks=[lambda row: True], imitate="all", **given)
    for flag, steps in (("--epochs 2", 6), ("--steps 7", 7), ("--steps 7", 7)):
        shell(f"train --resume --out run {flag}")
        assert run.summary["steps"] == len(toy.updates(run)) == steps
    shutil.rmtree("run/checkpoints")
    assert "checkpoints are gone" in shell.refused("train --resume --out run --steps 8")
    assert run.finished


def test_a_stage_is_made_longer_only_while_no_later_one_has_used_it(shell):
    stages = "[{name: a, method: nll}, {name: b, model: '${a}'}]"
    Path("two.yaml").write_text(f"{{model: tiny, steps: 1, stages: {stages}}}")
    line = f"train two.yaml --data logs.jsonl {SMALL} --out out"
    shell(line)
    assert "Resuming after update 1" in shell(f"{line} --set b.steps=2")
    assert len(toy.updates("out/b")) == 2
    assert "was made from" in shell.refused(f"{line} --steps 2") and len(toy.updates("out/a")) == 1


@pytest.mark.parametrize(
    ("stage", "before", "after"),
    [
        ("command: generate, model: tiny", "had 30 rows", "now has 31 rows"),
        ("command: evaluate, model: tiny", "had 30 rows", "now has 31 rows"),
        ("command: prepare, task: gsm8k", "had 1,210 bytes in 1 file", "now has 1,251 bytes"),
        ("method: nll, model: tiny, steps: 1, val: none, test: none", "had 30 prompts", "has 31"),
    ],
)
def test_a_finished_stage_whose_data_grew_is_named(stage, before, after, shell):
    sums = [{"question": f"{n}?", "answer": f"#### {n}"} for n in range(31)]
    Path("one.yaml").write_text(f"{{max_completion_tokens: 2, stages: [{{name: a, {stage}}}]}}")
    line = f"train one.yaml --data {toy.write('sums.jsonl', sums[:30])} --out out"
    shell(line)
    toy.write("sums.jsonl", sums)
    message = shell.refused(line)
    assert before in message and after in message
    toy.write("sums.jsonl", sums[:30])
    assert "already finished" in shell(line)
    Path("sums.jsonl").rename("moved.jsonl")
    assert "already finished" in shell(line)
