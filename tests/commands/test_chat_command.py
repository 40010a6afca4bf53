"""`chat` and `generate --prompt`."""

import io
import json
from functools import partial
from pathlib import Path

import chatting
import pytest
import toy
from chatting import assistant, user
from rich.console import Console
from using import rows

import upweight
from upweight.cli import chat_view
from upweight.cli.app import main
from upweight.engine.sampler import Rollout
from upweight.models.decoder import Decoder
from upweight.runtime.terminal import printable

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has learnt to answer "ok", with a template and limits of its own."""
    folder = tmp_path_factory.mktemp("chat")
    chats = [{"messages": [SYSTEM, user(text), assistant("ok")]} for text in "abcdefg"]
    return toy.train(
        folder / "run",
        method="sft",
        model=chatting.save(folder / "base"),
        data=[*chats, {"messages": [user("h"), assistant("ok")]}],
        chat_template=f"#{chatting.PLAIN}",
        max_prompt_tokens=24,
        max_completion_tokens=12,
        val="none",
        test="none",
        lora_rank=0,
        lr=0.02,
        steps=20,
    )


@pytest.fixture
def chat(shell, monkeypatch, capsys, spy):
    """Returns the standard output, and the prompts that the models read."""
    calls = spy(Decoder, "stream")

    def talk(typed, *words):
        calls.clear()
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        main(["chat", *map(str, words)])
        return capsys.readouterr().out, [c.args[0].codec.tokenizer.decode(c.args[1]) for c in calls]

    return talk


@pytest.fixture
def says(monkeypatch):
    """`says(text)` has every model sample that text, a byte at a time."""

    def script(text, after_token=lambda: None):
        def decode(decoder, prompts, keys, params, has_ended, *_):
            rollout = Rollout()
            for token in decoder.codec.tokenizer.encode(f"{text}<end>"):
                rollout.ids.append(token)
                rollout.stopped = has_ended(rollout.ids)
                after_token()
                if rollout.stopped:
                    break
            return [rollout]

        monkeypatch.setattr(Decoder, "_decode", decode)

    return script


@pytest.mark.parametrize("engine", ["auto", "static", "plain"])
def test_a_conversation_is_laid_out_as_in_training_and_kept(run, chat, engine):
    printed, prompts = chat("a\n\nb\r\n/new\nc\n/exit\nd\n", run, "--engine", engine)
    opening = "#<system>Be brief.<end>\n<user>"
    assert printed == "ok\nok\nok\n"
    assert prompts == [
        f"{opening}a<end>\n<assistant>",
        f"{opening}a<end>\n<assistant>ok<end>\n<user>b<end>\n<assistant>",
        f"{opening}c<end>\n<assistant>",
    ]


def test_what_the_limits_cut_is_said(run, chat, caplog):
    limits = ["--max-prompt-tokens", 24, "--max-completion-tokens", 1]
    printed, prompts = chat("a\nb\n", run, "--system-prompt", "Be loud.", *limits)
    assert (printed, prompts[1]) == ("o\no\n", "#<system>Be loud.<end>\n<user>b<end>\n<assistant>")
    assert caplog.text.count("oldest text") == 1 and caplog.text.count("cut off at 1 ") == 2


def test_the_starting_model_has_its_own_conversation(run, chat):
    printed, prompts = chat("a\nb\n", run, "--compare")
    base = run.path.parent / "base"
    asked = {"system_prompt": "Be brief.", "chat_template": f"#{chatting.PLAIN}"}
    [first] = upweight.generate(model=base, prompt="a", max_completion_tokens=12, **asked)
    assert first != "ok"
    assert printed.startswith(f"You: a\nBefore: {printable(first.lstrip())}\nAfter: ok\n")
    assert f"<assistant>{first.strip()}<end>" in prompts[2] and "<assistant>ok<end>" in prompts[3]
    assert chat("a\nb\n", run, "--reference", base)[0] == printed


def test_an_answer_streams_in_whole_characters_and_without_its_stop_string(run, chat, says, capsys):
    pieces = []
    says("a€-b--c", lambda: pieces.append(capsys.readouterr().out))
    chat("a\n", run, "--stop", "--")
    assert pieces == ["a", "", "", "€", "", "-b", "", ""]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_control_characters_and_markup_stay_text(run, chat, says, monkeypatch, is_terminal):
    says("\x1b]0;x\x07 [red]:cat:\r")
    monkeypatch.setattr(chat_view, "Console", partial(Console, force_terminal=is_terminal))
    printed, _ = chat("a\n", run, "--compare")
    assert printed.count(r"\x1b]0;x\x07 [red]:cat:") >= 2 and "\x07" not in printed
    assert ("│" in printed) == is_terminal


def test_ctrl_c_forgets_one_exchange(run, chat, says, monkeypatch, capsys):
    interrupts = [KeyboardInterrupt]

    def interrupt_once():
        if interrupts:
            raise interrupts.pop()

    says("<think>hm</think>yes", interrupt_once)
    monkeypatch.setattr(chat_view, "_is_typed", lambda: True)
    _, prompts = chat("a\nb\nc\n", run, "--system-prompt", "")
    assert prompts[-1] == "#<user>b<end>\n<assistant>yes<end>\n<user>c<end>\n<assistant>"


def test_a_model_of_plain_text_gets_each_line_alone(chat):
    _, prompts = chat("the film\nthe plot\n", "tiny", "--prompt-template", "{prompt} was")
    assert prompts == ["the film was", "the plot was"]


def test_one_prompt_is_answered_as_chat_answers_it(run, chat, shell, capsys):
    main(["generate", "--model", str(run), "--prompt", "- a", "--temperature", "9"])
    assert capsys.readouterr().out.strip() == chat("- a\n", run, "--temperature", 9)[0].strip()
    shell(f"generate --model {run} --prompt a --out one.jsonl")
    assert rows("one.jsonl") == [{"prompt": [SYSTEM, user("a")], "completion": "ok"}]


def test_data_without_a_system_prompt_gets_the_one_of_training(run, shell):
    toy.write("bare.jsonl", [{"prompt": "a"}])
    toy.write("own.jsonl", [{"prompt": [SYSTEM | {"content": "Be loud."}, user("a")]}])
    shell(f"generate --model {run} --data bare.jsonl --out given.jsonl")
    assert rows("given.jsonl")[0]["prompt"] == [SYSTEM, user("a")]
    shell(f"evaluate --model {run} --data bare.jsonl --out measured")
    for side in ("before", "after"):
        assert rows(f"measured/outputs/{side}.jsonl")[0]["prompt"] == [SYSTEM, user("a")]
    shell(f"generate --model {run} --data bare.jsonl --out none.jsonl --system-prompt ''")
    assert rows("none.jsonl")[0]["prompt"] == "a"
    shell(f"generate --model {run} --data own.jsonl --out kept.jsonl")
    assert rows("kept.jsonl")[0]["prompt"] == rows("own.jsonl")[0]["prompt"]
    line = f"generate --model {run} --data own.jsonl --out o.jsonl --system-prompt a"
    assert "its own system prompts" in shell.refused(line)


def test_a_system_prompt_that_few_rows_have_is_not_kept(run, shell):
    chats = [[SYSTEM, user("a")], [SYSTEM | {"content": "Be loud."}, user("a")]]
    toy.write("two.jsonl", [{"prompt": chat, "completion": "ok"} for chat in chats])
    shell(f"train --method sft --model {run} --data two.jsonl --val none --test none --out two")
    assert "system_prompt" not in json.loads(Path("two/model/upweight.json").read_text())


def test_mistakes_are_refused(shell, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8"))
    for line, message in [
        ("chat tiny", "not UTF-8"),
        ("chat tiny --compare", "Name it with --reference"),
        ("chat tiny --beams 2", "cannot stream"),
        ("chat tiny --prompt-template '{topic}: {prompt}'", "{topic} from a column"),
        ("chat tiny --system-prompt caf\udce9", "--system-prompt"),
        ("generate --model tiny --prompt caf\udce9", "--prompt"),
        ("generate --model tiny", "either --data or --prompt"),
        ("generate --model tiny --prompt a --data logs.jsonl", "either --data or --prompt"),
    ]:
        assert message in shell.refused(line)
