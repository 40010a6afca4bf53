"""Conversations through the commands: defaults that fit the model, and what the user is shown."""

import json
from pathlib import Path

import chatting
import pytest
import tiny
import torch
import toy
import transformers
import yaml
from chatting import PLAIN, THINKING, WITH_TOOLS, assistant, user
from using import rows

import upweight
from upweight.data.tokenizing.sequences import sequences_of
from upweight.errors import UserError

CPU = "--device cpu --dtype float32"
ONCE = f"{CPU} --steps 1 --val none"
TALK = [user("a"), assistant("bb"), user("c"), assistant("d")]
TEXT = [{"prompt": "a", "completion": "b"}]
AS_CHAT = "<user>a<end>\n<assistant>«b<end>»"
TOOLS = [{"type": "function", "function": {"name": "map"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "map", "arguments": {"to": "Oslo"}}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat_models")
    dated = "{{ strftime_now('%Y-%m-%d') }}" + PLAIN
    return {
        "instruct": chatting.save(folder / "instruct", WITH_TOOLS),
        "base": chatting.save(folder / "base", stops=["<eos>"]),
        "thinker": chatting.save(folder / "thinker", THINKING),
        "short": chatting.save(folder / "short", dated, positions=700),
    }


def shown(data, **settings):
    tokenizer = chatting.characters()
    found = upweight.tokenize(data, **settings)
    return [chatting.marked(tokenizer, one.ids, one.loss_mask) for one in found]


def config(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def planned(shell, line):
    printed = shell(f"train {line} {CPU} --val none --out unused --dry-run")
    return yaml.safe_load(printed[printed.index("\nmethod:") :].split("\n#")[0]), printed


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("name", ["instruct", "thinker"])
def test_each_trained_token_is_scored_in_its_own_sequence(models, name, engine):
    policy = tiny.policy(models[name], engine=engine)
    other = [TALK[0], assistant("x"), user("yy"), assistant("z")]
    [example] = upweight.read([{"chosen": TALK, "rejected": other}])
    group = policy.codec.group(example)
    assert bool(group.restarts) == (name == "thinker")

    for answer, logprobs in zip(group.split(), policy.logprobs([group]), strict=True):
        expected = []
        for sequence in sequences_of(answer):
            ids, mask = torch.tensor(sequence.ids), torch.tensor(sequence.loss_mask)
            scores = policy.model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
            expected.append(scores.gather(1, ids[1:, None])[mask[1:], 0])
        tiny.assert_close(logprobs[answer.loss_mask], torch.cat(expected))


def test_the_loss_is_that_of_the_tokens_that_tokenize_shows(models, tmp_path):
    data, settings = [{"messages": TALK}], {"model": models["thinker"], "method": "sft"}
    model = transformers.AutoModelForCausalLM.from_pretrained(models["thinker"])
    total = count = 0
    for sequence in upweight.tokenize(data, **settings):
        ids, mask = torch.tensor([sequence.ids]), torch.tensor([sequence.loss_mask])
        total += model(ids, labels=ids.where(mask, -100)).loss.item() * mask.sum().item()
        count += mask.sum().item()
    run = toy.train(
        tmp_path, data=data, val="none", steps=1, max_completion_tokens=None, **settings
    )
    assert count == len("</think>bb.</think>d.")
    assert toy.updates(run)[0]["loss"] == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("method", ["dpo", "kto", "a_reg"])
def test_methods_train_on_answers_of_several_sequences(models, tmp_path, method):
    def talk(last):
        return [user("a"), assistant(last), user("c"), assistant(last)]

    data = [{"chosen": talk("b"), "rejected": talk("x")}]
    settings = {"val": "none", "test": "none", "steps": 6, "lr": 0.01, "max_completion_tokens": 16}
    run = toy.train(tmp_path, model=models["thinker"], data=data, method=method, **settings)

    def margin(model):
        policy = tiny.policy(str(model))
        better, worse = policy.logprobs([policy.codec.group(upweight.read(data)[0])])
        return better.sum() - worse.sum()

    assert margin(run.model) > margin(models["thinker"]) + 0.1


def test_tokenize_shows_only_what_a_named_method_trains(models):
    pair = [{"prompt": TALK[:1], "chosen": "b", "rejected": "x"}]
    assert shown(pair, model=models["base"]) == [AS_CHAT, AS_CHAT.replace("«b", "«x")]
    assert shown(pair, model=models["base"], method="sft") == [AS_CHAT]
    assert shown([{"prompt": TALK[:1]}], model=models["base"]) == ["<user>a<end>\n<assistant>"]
    scored_later = shown([{"messages": TALK}], model=models["base"], reward=toy.reward)
    assert scored_later == ["<user>a<end>\n<assistant>bb<end>\n<user>c<end>\n<assistant>«d<end>»"]


def test_plain_prompts_are_chats_for_an_instruction_tuned_model(models):
    assert shown(TEXT, model=models["instruct"]) == [AS_CHAT]
    assert shown(TEXT, model=models["instruct"], chat=False) == ["a«b<eos>»"]
    assert shown(TEXT, model=models["base"]) == ["a«b<eos>»"]
    laid_out = [{"prompt": "<user>a<end>\n<assistant>", "completion": "b"}]
    assert shown(laid_out, model=models["instruct"])[0].count("<user>") == 1
    assert shown(TEXT, model=models["instruct"], method="sft") == [AS_CHAT]


def test_generate_asks_an_instruction_tuned_model_as_a_chat(shell, models):
    def answers(name, flag=""):
        given = f"--data prompts.jsonl --max-completion-tokens 8 --temperature 1 {CPU} {flag}"
        shell(f"generate --model {models['instruct']} {given} --out {name}.jsonl")
        return Path(f"{name}.jsonl").read_text()

    assert answers("unset") == answers("chat", "--chat") != answers("plain", "--no-chat")


def test_a_model_trained_on_chats_is_asked_as_a_chat_with_its_arguments(shell, models):
    toy.write("talk.jsonl", [{"messages": TALK}])
    given = "--chat-template-kwargs quick=true --max-completion-tokens 3"
    shell(f"train --model {models['thinker']} --data talk.jsonl {given} {ONCE} --out run")
    policy = upweight.load_policy("run", device="cpu")
    asked = policy.tokenizer.decode(policy.codec.prompt_ids(upweight.Example("a")))
    assert asked == "<user>a<end>\n<assistant><think></think>"


def test_limits_come_from_the_data_and_stay_with_the_run_and_its_model(shell, models):
    data = [{"prompt": f"{n}", "completion": "b" * (300 if n == 401 else 2)} for n in range(600)]
    toy.write("long.jsonl", data)
    command = f"train --model {models['short']} --data long.jsonl {ONCE} --out run"
    shell(command)
    limits = {"max_prompt_tokens": 700 - 384, "max_completion_tokens": 384, "chat": True}
    assert limits.items() <= config("run").items()
    stored = json.loads(Path("run/model/upweight.json").read_text())["settings"]
    assert (stored["max_completion_tokens"], stored["chat"]) == (384, True)
    assert "max_prompt_tokens" not in stored
    assert not upweight.Run(Path("run")).summary["warnings"]

    begun = config("run") | {"chat_template_date": "2020-01-02"}
    assert config("run")["chat_template_date"]
    Path("run/config.yaml").write_text(yaml.safe_dump(begun))
    assert "already finished" in shell(command + " --resume")


@pytest.mark.parametrize(
    ("name", "flags", "tokens"),
    [
        ("base", "", 256),
        ("instruct", "", 512),
        ("thinker", "", 2048),
        ("thinker", "--chat-template-kwargs quick=true", 512),
    ],
)
def test_answers_that_are_yet_to_be_sampled_get_room(shell, models, name, flags, tokens):
    line = f"--model {models[name]} --data prompts.jsonl --reward r.py:nice {flags}"
    assert planned(shell, line)[0]["max_completion_tokens"] == tokens


def test_an_outlier_sets_no_limit_and_the_dry_run_and_the_verdict_warn_of_cuts(shell, models):
    data = [{"prompt": f"{n}", "completion": "b" * (3000 if n == 7 else 5)} for n in range(200)]
    line = f"--model {models['base']} --data {toy.write('long.jsonl', data)}"
    settings, printed = planned(shell, line)
    assert settings["max_completion_tokens"] == 2304
    assert "1 of the 200 logged answers is cut off at 2,304 tokens" in printed

    shell(f"train {line} {ONCE} --max-completion-tokens 3 --out run")
    [warning] = upweight.Run(Path("run")).summary["warnings"]
    assert "200 of the 200" in warning and "--max-completion-tokens" in warning


@pytest.mark.parametrize(("ratings", "is_said"), [([1, 5, 4], True), ([5, 5, 5], False)])
def test_imitating_badly_rated_answers_is_said(shell, models, ratings, is_said):
    toy.write("rated.jsonl", [TEXT[0] | {"rating": rating} for rating in ratings])
    _, printed = planned(
        shell, f"--method sft --imitate all --model {models['base']} --data rated.jsonl"
    )
    assert ("imitates 1 of 3 answers that is rated badly" in printed) == is_said
    assert ("rated badly" in printed) == is_said


def test_a_template_that_cannot_write_the_data_stops_training_but_not_generation(shell, models):
    toy.write("thoughts.jsonl", [{"messages": [user("a"), assistant("b", reasoning="r")]}])
    given = f"--model {models['base']} --data thoughts.jsonl"
    assert "cannot write an answer's reasoning" in shell.refused(f"train {given} {ONCE} --out run")
    assert not Path("run").exists()
    assert "Perplexity is not measured" in shell(
        f"evaluate {given} {CPU} --max-completion-tokens 2 --out measured"
    )


def test_score_and_generate_write_tool_rows_back_whole(shell, models):
    called = [user("a"), assistant(reasoning_content="r", tool_calls=[CALL])]
    answered = [*called, {"role": "tool", "tool_call_id": "1", "name": "map", "content": "3"}]
    data = [{"messages": messages, "tools": TOOLS} for messages in (called, answered)]
    toy.write("calls.jsonl", data)

    def knows_oslo(completions, thinking):
        assert thinking == ["r", "r"]
        return [float("Oslo" in answer[0]["content"]) for answer in completions]

    scored = rows(upweight.score("calls.jsonl", reward=knows_oslo, out="scored.jsonl"))
    assert [{key: row[key] for key in data[0]} for row in scored] == data
    assert [row["reward"] for row in scored] == [1, 1]

    given = f"--model {models['instruct']} --data calls.jsonl --max-completion-tokens 2"
    shell(f"generate {given} {CPU} --out new.jsonl")
    written = rows("new.jsonl")
    assert [(row["prompt"], row["tools"]) for row in written] == [
        (called[:1], TOOLS),
        (answered, TOOLS),
    ]


def test_generate_says_when_it_cuts_prompts(shell):
    given = "--model tiny --data prompts.jsonl --max-completion-tokens 2 --max-prompt-tokens 1"
    assert "6 of 6 prompts are cut" in shell(f"generate {given} {CPU} --out new.jsonl")


@pytest.mark.parametrize("flag", ["--model", "--tokenizer"])
def test_inspect_shows_the_trained_tokens(shell, models, monkeypatch, flag):
    line = f"inspect {toy.write('talk.jsonl', [{'messages': TALK}])} {flag} {models['instruct']}"
    assert r"<user>a<end>\n<assistant>⟦bb<end>⟧\n<user>c<end>\n<assistant>⟦d<end>⟧" in shell(line)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32m⟦bb<end>⟧\x1b[0m" in shell(line)


def test_an_image_in_a_later_turn_begins_a_sequence(tmp_path):
    policy = tiny.policy(tiny.save_vlm(tmp_path / "vlm", "llava"))
    red, blue = (tiny.picture(tmp_path / f"{name}.png", name) for name in ("red", "blue"))

    def logprobs(second):
        turns = [user("<image>a"), assistant("good"), user("<image>film"), assistant("fun")]
        [example] = upweight.read([{"messages": turns, "images": [red.path, second.path]}])
        group = policy.codec.group(example)
        assert len(group.sequences()) == 2
        return policy.logprobs([group])[0][group.loss_mask]

    same, changed = logprobs(red), logprobs(blue)
    tiny.assert_close(same[:2], changed[:2])
    assert (same[2:] - changed[2:]).abs().max() > 1e-4


@pytest.mark.parametrize("given", ["quick", "{bad json}", "1=2"])
def test_template_arguments_are_checked(models, given):
    with pytest.raises(UserError, match="write NAME=VALUE"):
        upweight.tokenize(TEXT, model=models["base"], chat_template_kwargs=given)
