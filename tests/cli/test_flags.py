import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import upweight
from upweight.methods.config import config_class
from upweight.settings.base import flag
from upweight.settings.commands import (
    ChatSettings,
    EvaluateSettings,
    ExportSettings,
    GenerateSettings,
    InspectSettings,
)
from upweight.settings.rewards import ScoreSettings

DRY = "train --model tiny --data logs.jsonl --out run --dry-run"


def resolved(shell, flags):
    printed = shell(f"{DRY} {flags}")
    return yaml.safe_load(printed[printed.index("method:") :])


def modules_after(*commands):
    """The top-level packages that a fresh process has imported once these commands have ended."""
    code = f"""
import contextlib, sys
from upweight.cli.app import main
for command in {commands!r}:
    with contextlib.suppress(SystemExit):
        main(command.split())
print(*{{name.partition(".")[0] for name in sys.modules}})
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split()), done.stderr


def test_help_imports_nothing_slow():
    modules, _ = modules_after("--help")
    assert "cyclopts" in modules
    assert not modules & {"torch", "numpy", "transformers", "pydantic", "yaml"}


def test_mistakes_in_settings_and_data_are_found_before_torch_loads(shell):
    Path("broken.jsonl").write_text("{broken\n")
    train = "train --model tiny --out run --data"
    mistakes = [
        f"{train} broken.jsonl",
        f"{train} logs.jsonl --val broken.jsonl",
        f"{train} logs.jsonl --select rewrd",
        f"{train} logs.jsonl --reward absent.py:f",
        f"{train} logs.jsonl --prompt-template {{absent}}",
        "train squad-small --data broken.jsonl --out tiny",
        "generate --model tiny --data broken.jsonl --out answers.jsonl",
        "evaluate --model tiny --data broken.jsonl --out run",
        "score broken.jsonl --reward sentiment --out scored.jsonl",
        "inspect broken.jsonl --model tiny",
    ]
    modules, errors = modules_after(*mistakes)
    assert errors.count("Error: ") == len(mistakes)
    assert not modules & {"torch", "transformers"}


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("train", config_class()),
        ("chat", ChatSettings),
        ("generate", GenerateSettings),
        ("evaluate", EvaluateSettings),
        ("score", ScoreSettings),
        ("inspect", InspectSettings),
        ("export", ExportSettings),
    ],
)
def test_every_setting_is_a_described_flag(shell, command, settings):
    shown = set(re.findall(r"--[\w-]+", shell(f"{command} --help")))
    assert {flag(name) for name in settings.model_fields} <= shown
    assert all(field.description for field in settings.model_fields.values())


def test_a_runs_own_flags_come_first_with_their_placeholders(shell):
    shown = shell("train --help").partition("All flags follow")[2]
    wanted = ["--method NAME", "--data DATA", "--steps N", "--model MODEL", "--lr NUMBER"]
    assert sorted(wanted, key=shown.index) == wanted
    assert " STR" not in shown


def test_the_common_flags_fit_the_first_screen(shell, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = shell("train --help")
    first, rest = "\n".join(shown.splitlines()[:24]), shown.partition("All flags follow")[2]
    common = re.findall(r"^  (--[\w-]+(?: [A-Z]+\b)?)", first, re.MULTILINE)
    assert "All flags follow" in first and len(common) == 13
    assert [one for one in common if one not in rest] == []
    assert "--lr" not in shell("--help")


def test_the_commands_and_the_version_are_shown(shell):
    listed = re.findall(r"^\W ([a-z]+)  ", shell("--help"), re.MULTILINE)
    assert " ".join(listed) == (
        "demo inspect prepare score train report chat generate evaluate compare judge correct "
        "export serve"
    )
    assert shell("--version").strip() == upweight.__version__


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--stop '\n' ' .'", {"stop": ["\n", " ."]}),
        ("--stop --- '- ' -- --seed 3", {"stop": ["---", "- ", "--"], "seed": 3}),
        ("--stop=--end --stop none 1 a=b", {"stop": ["--end", "none", "1", "a=b"]}),
        ("--add-tokens '[X]' '[\"y\"]' '{}'", {"add_tokens": ["[X]", '["y"]', "{}"]}),
        ("--prompt-template '- {prompt}\n'", {"prompt_template": "- {prompt}\n"}),
        ("--val none --test none --clip off", {"val": "none", "test": "none", "clip": "off"}),
        ("--sampling none --quantize none", {"sampling": "none", "quantize": "none"}),
        ("--method sft --lora-rank 0", {"method": "nll", "lora_rank": 0, "lr": 2e-5}),
        ("--lr=1e-3 --epochs 0.5 --batch_size 3", {"lr": 1e-3, "epochs": 0.5, "batch_size": 3}),
        ("--chat --no-double-quantize", {"chat": True, "double_quantize": False}),
        ("--task sentiment --reward", {"reward": [], "max_completion_tokens": 32}),
        (
            "--reward tfidf length,weight=-0.5 --reward 'regex,pattern=a{1,2}'",
            {
                "reward": [
                    "tfidf",
                    {"use": "length", "weight": -0.5},
                    {"use": "regex", "pattern": "a{1,2}"},
                ]
            },
        ),
    ],
)
def test_values_arrive_as_they_were_typed(shell, flags, expected):
    settings = resolved(shell, flags)
    assert {key: settings[key] for key in expected} == expected
    assert not Path("run").exists()


def test_a_spelt_out_newline_is_kept_with_a_warning(shell):
    assert resolved(shell, r"--stop '\n'")["stop"] == ["\\n"]
    assert "For a newline, write" in shell.caplog.text


def test_an_interrupt_ends_with_status_130(shell):
    Path("stop.py").write_text("def now(completions):\n    raise KeyboardInterrupt")
    with pytest.raises(SystemExit) as ending:
        shell("score logs.jsonl --reward stop.py:now --out scored.jsonl")
    assert ending.value.code == 130
