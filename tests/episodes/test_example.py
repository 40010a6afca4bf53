"""The shipped order desk, and the manual's environment."""

import re
import runpy
from pathlib import Path

import chatting
import pytest
from playing import Stage, call, replies
from using import rows

import upweight
from upweight.data.tokenizing.codec import TextCodec
from upweight.data.tokenizing.dialogue import Dialogue
from upweight.settings.prompts import PromptSettings

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "orders"
LOOK, REFUND = (call(name, '{"order": 7}') for name in ("look_up", "refund"))


@pytest.mark.parametrize(
    ("turns", "if_lost", "if_delivered"),
    [
        ([LOOK, REFUND], 1, 0),
        ([LOOK], 0, 1),
        ([REFUND, LOOK], 0, 0),
        ([], 0, 0),
        ([LOOK.replace("7", "8")], 0, 0),
    ],
)
def test_the_desk_rewards_only_an_informed_decision(turns, if_lost, if_delivered):
    tasks = [{"order": 7, "status": status} for status in ("lost", "delivered")]
    episodes = Stage(environment=f"{EXAMPLE}/desk.py:OrderDesk").run(*turns, "ok", rows=tasks)
    assert [one.episode["reward"] for one in episodes] == [if_lost, if_delivered]


def test_the_warm_up_teaches_calls_that_can_be_parsed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    runpy.run_path(EXAMPLE / "make_data.py")["main"](tmp_path)
    seen, unseen = (
        {row["order"] for row in rows(tmp_path / f"{n}.jsonl")} for n in ("train", "test")
    )
    assert len(unseen) == 100 and not seen & unseen
    tokenizer = chatting.characters(None, ["<|im_start|>", "<|im_end|>"])
    settings = PromptSettings(chat_template=str(EXAMPLE / "template.jinja"))
    codec = TextCodec(tokenizer, settings, encoder_decoder=False)
    example = next(e for e in upweight.read(tmp_path / "warm_up.jsonl") if len(e.prompt) > 1)
    group = codec.group(example)
    first = group.completions[0][: group.turn_ends[0]]
    [made] = (
        Dialogue(codec, example.columns["tools"]).parse(group.prompt, first).message["tool_calls"]
    )
    assert made["function"] == example.prompt[1]["tool_calls"][0]["function"]


def test_the_manuals_environment_runs():
    namespace = {}
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.S)[1], namespace
    )
    turns = call("guess", '{"number": 2}'), "2?", call("guess", '{"number": 3}'), "3."
    [one] = Stage(environment=namespace["Guess"]).run(*turns, rows=[{"secret": 3}])
    assert replies(one) == ["higher", "Keep trying.", "right"] and one.episode["reward"] == 0.5
