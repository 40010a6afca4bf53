from pathlib import Path

import pytest
import toy
from using import SMALL, snapshot

from upweight.run import Run

TRAIN = "train --model tiny --data logs.jsonl --out run"
ROW = '{"prompt": "a", "completion": "good", "reward": 1}\n'


@pytest.mark.parametrize(
    ("contents", "named"),
    [
        ('{"asked": "a", "completion": "b"}', ["bad.jsonl, line 1", "--prompt-column"]),
        ('{"prompt": "a"}', ["bad.jsonl", "--completion-column"]),
        ('{"prompt": "a", "completion": "b"}', ["bad.jsonl", "--reward-column"]),
        (ROW + "{broken\n" + ROW, ["bad.jsonl, line 2", "not valid JSON"]),
        (ROW + ROW.replace("1", "NaN"), ["bad.jsonl, line 2, column 'reward'"]),
        ("", ["bad.jsonl is empty"]),
        (ROW + ROW.replace("good", "bad"), ["no answer has a positive advantage"]),
    ],
)
def test_bad_data_is_named_and_leaves_no_folder(shell, contents, named):
    Path("bad.jsonl").write_text(contents)
    message = shell.refused("train --method a_lol --model tiny --data bad.jsonl --out run")
    assert all(part in message for part in named), message
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("trian", "train"),
        ("train --model tiny --out run", "--data is required"),
        ("train --model absent/ --data logs.jsonl --out run", "Cannot load the model 'absent/'"),
        ("train --model tiny --data absent.csv --out run", "absent.csv does not exist"),
        ("train imdb-smal --data logs.jsonl --out run", "Did you mean 'imdb-small'"),
        ("train --model tiny --data '' --out run", "--data: "),
        ("train --out run --resume", "holds no run to resume"),
        (f"{TRAIN}{'n' * 300}", "name too long"),
        (f"{TRAIN} --method nll --reference absent/", "'absent/'"),
        (f"{TRAIN} --stpes 3", "--steps"),
        (f"{TRAIN} --steps", "--steps"),
        (f"{TRAIN} --steps 0", "--steps: Input should be greater than 0"),
        (f"{TRAIN} --lr nan", "--lr: Input should be a finite number"),
        (f"{TRAIN} --clip never", "--clip: Input should be 'off'"),
        (f"{TRAIN} --steps 2 --epochs 1", "not both"),
        (f"{TRAIN} --method a_lool", "'a_lol'"),
        (f"{TRAIN} --method a_lol --beta 0.5", "a_lol does not take --beta"),
        (f"{TRAIN} --method grpo", "needs a --reward"),
        (f"{TRAIN} --method grpo --reward length --samples 1", "--samples to 2"),
        (f"{TRAIN} --quantize nf4 --lora-rank 0", "4-bit weights cannot be trained"),
        (f"{TRAIN} --reward lenght", "Did you mean 'length'"),
        (f"{TRAIN} --reward length,weight=x", "--reward weight: Input should be a valid number"),
        (f"{TRAIN} --reward length --select reward/lenght", "Did you mean 'reward/length'"),
        (f"{TRAIN} --select reward", "--select takes: loss, perplexity, agreement."),
        (f"{TRAIN} --val prompts.jsonl", "only prompts"),
        (f"{TRAIN} --task imbd", "Did you mean 'imdb'"),
        (f"{TRAIN} --chat-template absent.jinja", "--chat-template: give Jinja source"),
        (f"{TRAIN} --chat-template r.py", "holds no Jinja"),
        (f"{TRAIN} --knowledge-column facts", "no column 'facts'"),
        (f"{TRAIN} --device abacus", "--device abacus"),
        (f"{TRAIN} --set sft.lr=1", "--set is for recipes with stages"),
        ("generate --model tiny --data prompts.jsonl --out run.csv", "Name a .jsonl file"),
        ("generate --model tiny --data prompts.jsonl --out run --samples 2 --beams 2", "Beam"),
        ("score logs.jsonl --reward length --out .", "Name a .jsonl file"),
        ("score logs.jsonl --out run", "--reward"),
        ("evaluate --model tiny --data logs.jsonl --out run --reference absent/", "'absent/'"),
        ("compare tiny", "at least two"),
        ("prepare hh", "--source"),
    ],
)
def test_a_mistake_names_its_cause_and_writes_nothing(shell, line, named):
    before = set(Path().iterdir())
    assert named in shell.refused(line)
    assert set(Path().iterdir()) == before


def test_control_characters_in_a_message_are_spelt_out(shell):
    assert "\\x1b[2J" in shell.refused("inspect \x1b[2J.csv")


@pytest.mark.parametrize(
    "command",
    [
        "train --model tiny --data logs.jsonl",
        "train --model tiny --data logs.jsonl --resume",
        "train squad-small --data logs.jsonl",
        "generate --model tiny --data logs.jsonl",
        "evaluate --model tiny --data logs.jsonl",
        "score logs.jsonl --reward length",
        "prepare gsm8k logs.jsonl",
        "demo",
    ],
)
def test_nothing_is_overwritten(shell, trained, command):
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("mine")
    before = snapshot(".") | snapshot(trained)
    for out in ("pairs.jsonl", "pairs.jsonl/below", "notes", trained):
        assert Path(out).name in shell.refused(f"{command} --out {out}")
    assert snapshot(".") | snapshot(trained) == before


@pytest.mark.parametrize(
    "failing",
    [
        "--reward r.py:absent",
        "--reward r.py:broken",
        "--reward r.py:broken --val none --lora-rank 2",  # after the first checkpoint
    ],
)
@pytest.mark.parametrize("again", ["", "--resume --lora-rank 4"])
def test_a_folder_is_free_again_after_a_failure_before_the_first_update(shell, failing, again):
    command = f"{TRAIN} {SMALL} --method grpo --samples 2 --batch-size 2 --steps 1"
    shell.refused(f"{command} {failing}")
    shell(f"{command} --reward r.py:nice {again}")
    assert Run.at("run").finished
    assert len(toy.updates("run")) == 1
