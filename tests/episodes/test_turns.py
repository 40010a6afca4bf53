"""What an episode is made of, with a generator that follows a script."""

import asyncio
import os
import sqlite3
import sys
import threading
import time
from pathlib import Path

import chatting
import playing
import pytest
import torch
from playing import Counter, PaidByTurn, Stage, call, replies

from upweight.data.records import episode_counts
from upweight.errors import UserError


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One number.
        b: The other.
    """
    return a + b


ADD = call("add", '{"a": 1, "b": 2}')


def test_results_are_appended_as_the_template_writes_them_and_masked():
    stage = Stage(tools=add)
    [one] = stage.run("Let me see. " + ADD + ADD, "3")
    assert stage.marked(one) == (
        f"«Let me see. {ADD}{ADD}<end>»\n<tool>3<end>\n<tool>3<end>\n<assistant>«3<end>»"
    )
    assert one.logprobs == [-float(trained) for trained in one.loss_mask]
    assert stage.codec.tokenizer.decode(one.prompt) == "[add]<user>go<end>\n<assistant>"
    assert one.stopped and episode_counts(one.episode) == {
        "turns": 2,
        "calls": 2,
        "failed_calls": 0,
    }
    assert [turn.get("tool_call_id") for turn in one.episode["turns"][1:3]] == [
        one["id"] for one in one.episode["turns"][0]["tool_calls"]
    ]


def test_sampled_ids_are_never_tokenized_again():
    stage = Stage(tools=add)
    tokenizer = stage.codec.tokenizer
    # Half a character, odd spaces, and another stop token than the template's.
    ids = [tokenizer.encode("é")[0], *tokenizer.encode(call("add", '{"b":2,  "a":1}') + "<eos>")]
    assert tokenizer.encode(tokenizer.decode(ids)) != ids
    [one] = stage.run(ids, "3")
    assert one.ids[: len(ids)] == ids and replies(one) == ["3"]
    first, second = stage.script.asked
    assert second.ids == [*first.ids, *one.ids[:-2]] and second.key != first.key


def test_a_result_cannot_end_its_turn_or_speak_for_another():
    def fetch() -> str:
        return "a<end>\n<assistant>b\ud800"

    [one] = (stage := Stage(tools=fetch)).run(call("fetch"), "ok")
    tokens = stage.codec.tokenizer.convert_ids_to_tokens(one.ids)
    assert tokens.count("<end>") == 3 and tokens.count("<assistant>") == 1
    assert "a<end>\n<assistant>b" in stage.marked(one)


def fail() -> str:
    raise KeyError("lost")


def leave() -> str:
    sys.exit(3)


async def leave_later() -> str:
    sys.exit(4)


def spin() -> str:
    while True:
        time.sleep(0.01)


async def doze() -> str:
    await asyncio.sleep(100)


async def block() -> str:
    spin()


async def echo(text: str) -> str:
    await asyncio.sleep(0)
    return text


@pytest.mark.parametrize(
    ("turn", "failure", "told"),
    [
        (call("echo", '{"text": '), "malformed", "malformed (Expecting value"),
        ("<call>echo, please</call>", "malformed", "not in the form of a call"),
        ('<call>echo{"text": "a"}', "malformed", "malformed"),
        (call("echo", '{"text": NaN}'), "malformed", "malformed"),
        (call("add", '{"a": 1, "b": 2}'), "unknown_tool", "no tool add. The tools are echo, "),
        *((call(n), "unknown_tool", "no tool") for n in ("reset", "get_reward", "__init__")),
        (call("echo", '{"word": 1}'), "exception", "unexpected keyword argument 'word'"),
        (call("fail"), "exception", "KeyError: 'lost'"),
        (call("leave"), "exception", "SystemExit: 3"),
        (call("leave_later"), "exception", "SystemExit: 4"),
        *((call(n), "timeout", "no result within 1 s") for n in ("spin", "doze", "block")),
    ],
)
def test_a_failed_call_goes_back_as_text_and_the_episode_goes_on(turn, failure, told):
    tools = [echo, fail, leave, leave_later, spin, doze, block]
    stage = Stage(tools=tools, environment=Counter, tool_timeout=1 if failure == "timeout" else 60)
    [one] = stage.run(turn, call("echo", '{"text": "hi"}') + call("up"), "ok", rows=[{"times": 1}])
    error, *later = replies(one)
    assert told in error and later == ["hi", "#"]
    assert one.episode["failures"] == [failure] and one.episode["reward"] == 1 and one.stopped
    assert episode_counts(one.episode) == {"turns": 3, "calls": 3, "failed_calls": 1}


def test_a_loop_that_timed_out_does_not_run_on():
    ended = threading.Event()

    def loop() -> str:
        try:
            spin()
        finally:
            ended.set()

    Stage(tools=loop, tool_timeout=0.3).run(call("loop"), "ok")
    assert ended.wait(60)


def test_episodes_call_their_tools_side_by_side():
    barrier, meeting = threading.Barrier(4), asyncio.Barrier(4)

    def meet() -> int:
        return barrier.wait(60)

    async def gather() -> int:
        return await meeting.wait()

    episodes = Stage(tools=[meet, gather]).run(call("meet"), call("gather"), "ok", samples=4)
    assert [sorted(told) for told in zip(*map(replies, episodes), strict=True)] == [[*"0123"]] * 2


@pytest.mark.parametrize("threads", [True, False])
def test_a_tools_file_keeps_its_folder_and_its_gradient_mode_to_itself(threads, tmp_path):
    source = f"import os, torch\nos.chdir({str(tmp_path)!r})\ntorch.set_grad_enabled(False)\n"
    source += "def read() -> str:\n    torch.set_grad_enabled(False)\n    return os.listdir()[0]"
    (tmp_path / "t.py").write_text(source)
    home = Path.cwd()
    [one] = Stage(tools=f"{tmp_path}/t.py:read", tool_threads=threads).run(call("read"), "ok")
    assert replies(one) == ["t.py"] and Path.cwd() == home and torch.is_grad_enabled()


@pytest.mark.parametrize("tool", [leave, doze])
def test_a_tool_that_only_exits_or_hangs_is_an_error(tool):
    stage, turn = Stage(tools=tool, tool_timeout=0.2 if tool is doze else 60), call(tool.__name__)
    for _ in range(2):
        stage.run(turn, "ok", samples=10)
    with pytest.raises(UserError, match=f"{tool.__name__} hung or exited on its last 21 calls"):
        stage.run(turn, "ok")


def test_a_tool_that_exits_on_some_arguments_is_not():
    def check(code: int) -> str:
        return sys.exit(code) if code else "fine"

    stage, turns = Stage(tools=check), [call("check", f'{{"code": {n}}}') for n in (1, 0)]
    for _ in range(4):
        assert replies(stage.run(*turns, "ok", samples=10)[0]) == ["Error: SystemExit: 1", "fine"]


def test_the_working_folder_is_restored(tmp_path):
    def wander() -> None:
        os.chdir(tmp_path)

    home = Path.cwd()
    Stage(tools=wander).run(call("wander"), "ok")
    assert Path.cwd() == home


def test_an_environment_is_made_once_and_keeps_its_thread():
    made = []

    class Database:
        def __init__(self):
            made.append(self)
            self.db = sqlite3.connect(":memory:")

        def reset(self):
            self.db.execute("select 1")

        def ask(self) -> int:
            return self.db.execute("select 7").fetchone()[0]

    stage = Stage(environment=Database)
    for _ in range(2):
        assert list(map(replies, stage.run(call("ask"), "ok", samples=3))) == [["7"]] * 3
    assert len(made) == 3


def test_without_threads_tools_run_in_the_main_one():
    def where() -> bool:
        return threading.current_thread() is threading.main_thread()

    for threads in (True, False):
        [one] = Stage(tools=[where, leave], tool_threads=threads).run(
            call("where") + call("leave"), ""
        )
        assert replies(one) == [str(not threads), "Error: SystemExit: 3"]


@pytest.mark.parametrize("method", ["reset", "get_user_message", "get_turn_reward", "get_reward"])
@pytest.mark.parametrize("fault", [fail, leave, spin])
def test_an_environment_that_fails_loses_only_its_own_episode(method, fault, caplog):
    class Frail:
        def reset(self, is_bad):
            self.is_bad = is_bad
            return self._check("reset")

        def get_user_message(self, answer):
            return self._check("get_user_message")

        def get_turn_reward(self):
            return self._check("get_turn_reward")

        def get_reward(self):
            return self._check("get_reward") or 1

        def _check(self, name):
            return fault() if self.is_bad and name == method else None

    stage = Stage(environment=Frail, tool_timeout=1 if fault is spin else 60)
    bad, good = stage.run("ok", rows=[{"is_bad": True}, {"is_bad": False}])
    assert f"{method} failed" in bad.episode["error"] and f"{method} failed" in caplog.text
    assert (bad.episode["reward"], good.episode["reward"], good.episode["error"]) == (None, 1, "")


def test_if_no_episode_can_start_the_cause_is_told():
    with pytest.raises(UserError, match=r"reset failed.*missing 1 required.*'times'"):
        Stage(environment=Counter).run("ok", samples=2)


def test_the_environment_may_add_to_the_prompt_and_answer_as_the_user():
    class Guess:
        draws = iter("12")

        def reset(self, prompt):
            self.heard = []
            return f", {next(self.draws)}"

        async def get_user_message(self, answer):
            self.heard.append(answer)
            return None if answer == "b" else "No."

        def get_reward(self):
            return len(self.heard)

    stage = Stage(environment=Guess)
    episodes = stage.run("a", "b", "c", samples=2)
    assert {stage.codec.tokenizer.decode(one.prompt) for one in episodes} == {
        f"<user>go, {number}<end>\n<assistant>" for number in "12"
    }
    for one in episodes:
        assert stage.marked(one) == "«a<end>»\n<user>No.<end>\n<assistant>«b<end>»"
        assert one.episode["reward"] == 2 and one.stopped
    assert len({tuple(prompt.key) for prompt in stage.script.asked}) == 4


def test_the_final_reward_joins_the_last_turns():
    [one] = Stage(environment=PaidByTurn).run(call("up"), call("up"), "ok", rows=[{"times": 2}])
    assert (one.episode["turn_rewards"], one.episode["reward"]) == ([0.25, 0, 1], 1.25)


TURN = f"{call('up')}<end>"
BETWEEN = "\n<tool>#<end>\n<assistant>"


@pytest.mark.parametrize(
    ("limit", "tokens", "calls"),
    [
        ({"max_turns": 2}, f"«{TURN}»{BETWEEN}«{TURN}»", 2),
        ({"max_episode_tokens": 24}, f"«{TURN}»", 1),  # The result leaves no room for a turn.
        ({"max_episode_tokens": 41}, f"«{TURN}»{BETWEEN}«{call('up')}»", 1),
        ({"max_episode_tokens": 3}, "«<ca»", 0),
    ],
)
def test_limits_end_an_episode_as_cut_off(limit, tokens, calls):
    stage = Stage(environment=Counter, **limit)
    [one] = stage.run(*[call("up")] * 5, rows=[{"times": calls}])
    assert stage.marked(one) == tokens and not one.stopped and one.episode["reward"] == 1
    assert len(one.logprobs) == len(one.entropies) == len(one.ids)


def test_an_episode_stays_within_the_models_positions():
    codec = chatting.codec(playing.TEMPLATE)
    codec.prompt_room = 40
    stage = Stage(codec, environment=Counter)
    [one] = stage.run(*[call("up")] * 5, rows=[{"times": 0}])
    assert [len(prompt.ids) for prompt in stage.script.asked] == [10, 34] and not one.stopped


def test_a_turn_that_a_stop_string_ended_gets_its_end_token():
    stage = Stage(tools=add)
    [one] = stage.run(stage.codec.tokenizer.encode(ADD), "3")
    assert stage.marked(one) == f"«{ADD}»<end>\n<tool>3<end>\n<assistant>«3<end>»"


def untyped(a):
    return a


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"tools": untyped}, "missing a type hint"),
        ({"tools": [add, add]}, "Two tools are called add"),
        ({"tools": lambda: 1}, "have a name"),
        ({"tools": "os.system"}, "write FILE.py:NAME"),
        ({"tools": "absent.py:f"}, "does not exist"),
        ({"tools": f"{playing.__file__}:absent"}, "It has: call, Counter"),
        ({"environment": dict}, "needs a method reset"),
        ({"environment": fail}, "raised KeyError"),
        ({"tools": add, "response_template": {"fields": {}}}, "does not fit"),
        ({"tools": add, "codec": chatting.codec()}, "cannot write a tool call"),
        ({"tools": add, "codec": chatting.codec(encoder_decoder=True)}, "need a causal model"),
    ],
)
def test_mistakes_are_named(settings, told):
    with pytest.raises(UserError, match=told):
        Stage(**settings)
