import subprocess
import sys

import pytest
import tiny

from upweight.data.records import Example
from upweight.data.tokenizing.codec import TextCodec
from upweight.errors import UserError
from upweight.settings.train import TrainSettings
from upweight.tasks.registry import TASKS, get_task

TURNS = [{"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Yes?")]]
TURNS.append({"role": "user", "content": "Go"})


def settings(task):
    return TrainSettings.parse({"model": "m", "data": "d", "out": "o", **get_task(task).defaults})


@pytest.mark.parametrize("task", TASKS)
def test_defaults_are_settings(task):
    assert settings(task).model_fields_set >= TASKS[task].defaults.keys()


@pytest.mark.parametrize(
    ("task", "example", "expected"),
    [
        (
            "hh",
            Example(TURNS),
            "A chat between a curious human and an artificial intelligence assistant. The "
            "assistant gives helpful, detailed, and polite answers to the user's questions.\n"
            "### Human: Hi ### Assistant: Yes? ### Human: Go ### Assistant:",
        ),
        (
            "wow",
            Example([{"role": "system", "content": "K."}, *TURNS]),
            "Knowledge: K.<eos>Hi<eos>Yes?<eos>Go<eos>",
        ),
        ("reddit_neg", Example(TURNS[:1]), "Hi<eos>"),
        (
            "comet",
            Example("", columns={"head": "X eats", "relation": "xNeed"}),
            "<head> X eats </head> <relation> xNeed </relation> [GEN] ",
        ),
        ("xsum", Example("News."), "News.TL;DR:"),
        ("iwslt", Example("Hi"), "translate English to German: Hi"),
    ],
)
def test_prompts_are_laid_out_as_published(task, example, expected):
    codec = TextCodec(tiny.tokenizer(), settings(task), encoder_decoder=False)
    assert codec.prompt_text(example) == expected


def test_an_unknown_task_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean 'squad'"):
        get_task("sqad")


def test_tasks_import_no_torch():
    code = "import sys, upweight.commands.prepare; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
