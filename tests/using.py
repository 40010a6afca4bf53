"""Fixtures for using upweight as its users do: from a working folder, by the command line."""

import json
import logging
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import toy

from upweight.cli.app import main

SMALL = "--device cpu --dtype float32 --max-completion-tokens 4"
REWARDS = """
def nice(completions, **kwargs):
    return [sum(w in ("good", "great", "fun") for w in text.split()) / 4 for text in completions]

def broken(completions, **kwargs):
    return [None] * len(completions)
"""


def rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def weights(run):
    """The bytes of a run's trained weights."""
    (file,) = Path(run, "model").glob("*model.safetensors")
    return file.read_bytes()


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@dataclass
class Shell:
    capsys: pytest.CaptureFixture
    caplog: pytest.LogCaptureFixture

    def __call__(self, line):
        """Run a command, and return what it printed and logged."""
        self.caplog.clear()
        self.capsys.readouterr()
        main(shlex.split(line))
        return self.capsys.readouterr().out + "\n".join(self.caplog.messages)

    def refused(self, line):
        """Run a command that must end with status 2, and return its message."""
        with pytest.raises(SystemExit) as ending:
            self(line)
        assert ending.value.code == 2
        return self.capsys.readouterr().err


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), n_layer=1)


@pytest.fixture(scope="session")
def trained(base, tmp_path_factory):
    """A finished a_lol run with a reward, beside the files that it was made from."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "r.py").write_text(REWARDS)
    return toy.train(
        folder / "run",
        model=base,
        data=toy.write(folder / "logs.jsonl", toy.logs(20)),
        val=toy.write(folder / "val.jsonl", toy.prompts(44)[32:]),
        test=toy.write(folder / "test.jsonl", toy.logs(32, answers=1)[20:]),
        reward=f"{folder}/r.py:nice",
        eval_temperature=1.0,
        eval_samples=4,
        steps=12,
        lr=0.02,
        validations=2,
        value_epochs=1,
    )


@pytest.fixture
def shell(base, tmp_path, monkeypatch, capsys, caplog):
    """The command line, in a folder that holds a model, data of each kind and rewards."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "upweight")
    Path("tiny").symlink_to(base)
    Path("r.py").write_text(REWARDS)
    toy.write("logs.jsonl", toy.logs(12))
    toy.write("pairs.jsonl", toy.pairs(12))
    toy.write("prompts.jsonl", toy.prompts(18)[12:])
    return Shell(capsys, caplog)
