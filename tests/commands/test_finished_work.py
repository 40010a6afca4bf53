"""Finished work is never lost, and what was built on it finds it again."""

from pathlib import Path

import pytest
import tiny
import toy
from using import SMALL, rows, snapshot, weights

import upweight
from upweight.models.decoder import Decoder

TRAIN = f"train --data logs.jsonl --val none --batch-size 2 --lr 0.02 {SMALL}"
FIRST = f"{TRAIN} --model tiny --method nll --reward r.py:nice --steps 1 --out first"


def _files(folder):
    return {path.relative_to(folder): data for path, data in snapshot(folder).items()}


def test_a_longer_run_keeps_the_finished_one_and_its_owners_edits(shell):
    shell(FIRST)
    run, card = upweight.Run.at("first"), Path("first/model/README.md")
    old_verdict = run.summary["verdict"]
    card.write_text(f"My café's model.\n\n{card.read_text()}\nLicence: mine.\n")
    Path("first/model/generation_config.json").write_text('{"max_new_tokens": 77}')
    finished, report = _files(run.model), run.report.read_bytes()

    shell("train --resume --out first --steps 12")
    [earlier] = run.earlier_results
    assert _files(earlier.model) == finished and earlier.report.read_bytes() == report
    assert (earlier.summary["steps"], run.summary["steps"]) == (1, 12)
    assert weights(run) != weights(earlier)
    text = card.read_text()
    assert text.startswith("My café's model.") and text.endswith("Licence: mine.\n")
    assert run.summary["verdict"] in text and old_verdict not in text
    assert "77" in Path("first/model/generation_config.json").read_text()


@pytest.mark.parametrize("place", ["training.loop.Loop._apply", "commands.trainer.final_results"])
def test_an_interrupted_continuation_leaves_the_results_in_place(shell, monkeypatch, place):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    shell(FIRST)
    run = upweight.Run.at("first")
    results = run.summary, run.report.read_bytes(), weights(run)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"upweight.{place}", interrupt)
        upweight.train(out="first", resume=True, steps=3)
    assert "progress.html" in shell("report first")
    assert (run.summary, run.report.read_bytes(), weights(run)) == results and not run.finished
    shell("train --resume --out first")
    assert run.finished and run.summary["steps"] == 3 and len(run.earlier_results) == 1
    assert not Path("first/progress.html").exists()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_later_run_finds_the_model_that_it_began_from(shell, rank):
    def evaluated(out):
        shell(f"evaluate --model second --data logs.jsonl --out {out} {SMALL}")
        summary = upweight.Run.at(out).summary
        return summary["before"]["perplexity"], summary["after"]["perplexity"]

    shell(f"{FIRST} --lora-rank {rank}")
    second = f"{TRAIN} --model first --method nll --schedule constant"
    shell(f"{second} --steps 1 --out second")
    shell(f"{second} --steps 2 --out whole")
    was = evaluated("was")
    shell("train --resume --out first --steps 6")
    assert evaluated("now") == was
    shell("train --resume --out second --steps 2")
    assert weights("second") == weights("whole")


def test_a_resumed_run_keeps_the_reward_model_that_it_began_with(shell):
    shell(f"{TRAIN} --model tiny --method reward_model --steps 1 --out scorer")
    online = f"{TRAIN} --model tiny --method grpo --reward hf:scorer --schedule constant"
    shell(f"{online} --steps 1 --out half")
    shell(f"{online} --steps 2 --out whole")
    shell("train --resume --out scorer --steps 4")
    shell("train --resume --out half --steps 2")
    assert weights("half") == weights("whole")
    Path("scorer/earlier").rename("gone")
    assert "weights of --reward" in shell.refused("train --resume --out half --steps 3")


def test_a_replaced_starting_model_is_not_compared_with_in_silence(shell):
    tiny.save("own", n_layer=1)
    shell(f"{TRAIN} --model own --method nll --lora-rank 0 --steps 1 --out run")
    stages = "[{name: a, command: generate, model: own}]"
    Path("one.yaml").write_text(f"{{max_completion_tokens: 2, stages: {stages}}}")
    shell(staged := "train one.yaml --data prompts.jsonl --out staged")
    tiny.save("own", n_layer=1, seed=1)
    line = f"evaluate --model run --data logs.jsonl --out measured {SMALL}"
    assert "own have changed since run started" in shell.refused(line)
    assert "Before is own" in shell(f"{line} --reference own")
    assert "weights of --model have changed" in shell.refused(staged)


@pytest.mark.parametrize("is_replaced", [False, True])
@pytest.mark.parametrize(
    ("command", "answers"), [(upweight.generate, ""), (upweight.evaluate, "outputs/after.jsonl")]
)
def test_an_interrupted_command_goes_on(shell, monkeypatch, command, answers, is_replaced):
    decode, decoded, stop_after = Decoder._decode, [], 1

    def counting(self, prompts, *arguments):
        if len(decoded) == stop_after:
            raise KeyboardInterrupt
        decoded.append(len(prompts))
        return decode(self, prompts, *arguments)

    monkeypatch.setattr(Decoder, "_decode", counting)
    given = {"model": tiny.save("own", n_layer=1), "data": toy.write("many.jsonl", toy.prompts(40))}
    given |= {
        "max_completion_tokens": 4,
        "micro_batch_tokens": 2,
        "temperature": 1,
        "device": "cpu",
    }
    with pytest.raises(KeyboardInterrupt):
        command(out="twice.jsonl", **given)
    kept, stop_after = sum(decoded), None
    assert 0 < kept < 40 and not Path("twice.jsonl").exists()
    if is_replaced:
        tiny.save("own", n_layer=1, seed=1)
    command(out="twice.jsonl", **given)
    assert sum(decoded) == 40 + kept * is_replaced
    command(out="once.jsonl", **given)
    assert rows(Path("twice.jsonl", answers)) == rows(Path("once.jsonl", answers))
    assert not list(Path().glob(".*"))
