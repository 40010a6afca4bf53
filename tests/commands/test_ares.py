"""The whole ARES pipeline, from ScienceQA's own files, on tiny models."""

from pathlib import Path

import science
import tiny
import toy
from tokenizers.normalizers import Lowercase
from using import rows

from upweight import Run
from upweight.planning.recipes import load_recipe

RECIPE = """
extends: ares-small
model: t5
image_features: vit
device: cpu
rounds: 2
stages:
  - name: sft
    reward: &judge
      - {use: "judge:hf:t5", sentences: true, rubric: "Is it so?", column: right_answer}
  - {name: ppo, reward: *judge, rollout_size: 4, batch_size: 4}
  - {name: corrections, teacher: "hf:t5"}
  - {name: corrected, reward: *judge}
"""
TRAIN = "train recipe.yaml --data science --out out --steps 2 --max-completion-tokens 6"


def test_one_command_runs_every_stage_and_a_second_one_none(shell):
    tiny.save("t5", "t5", num_layers=1)
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = Lowercase()  # A judge may reply "Good".
    tokenizer.save_pretrained("t5")
    tiny.save_vision("vit")
    science.write("science", science.problems())
    Path("recipe.yaml").write_text(RECIPE)
    table = shell(TRAIN).rpartition("\nstage ")[2]

    trained = ["sft", "ppo-1", "corrected-1", "ppo-2", "corrected-2", "answers"]
    assert [line.split()[0] for line in table.splitlines() if line[0] != " "] == trained
    starts = [Path(load_recipe(f"out/{name}/config.yaml")["model"]).name for name in trained]
    assert starts == ["t5", *trained[:-1]]
    assert all(len(toy.updates(f"out/{name}")) == 2 for name in trained)

    def ids(file):
        return {row["pid"]: row.get("image") for row in rows(file)}

    assert ids("out/corrections-2.jsonl") == ids("out/problems/train.jsonl")
    assert any(ids("out/corrections-2.jsonl").values())
    assert ids("out/questions/test.jsonl") == ids("out/problems/test.jsonl")
    written = {row["pid"]: row["completion"] for row in rows("out/rationales.jsonl")}
    for row in rows("out/questions/test.jsonl"):
        assert row["prompt"].partition("slate")[2].split() == [
            *written[row["pid"]].split(),
            "Answer:",
        ]

    assert any(row["sentences"] for row in rows("out/ppo-2/outputs/gold.jsonl"))
    answers = Run.at("out/answers")
    assert (answers.model / "adapter_config.json").is_file()
    after = answers.summary["after"]  # The tiny vocabulary cannot spell an answer.
    assert (after["reward"], after["num_fail"]) == (0, answers.summary["prompts"])
    assert {one["column"] for one in answers.summary["breakdown"]} == {"subject", "given", "grades"}
    assert shell(TRAIN).count("already finished") == 13
