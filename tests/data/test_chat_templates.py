"""Generated conversations against every chat template that TRL ships, read where it is installed.

The expected text comes from transformers' own `apply_chat_template`. Every message holds a word
that no other does, so a mask can be read off the words that it covers.
"""

import json
import random
import re
from functools import cache
from importlib.util import find_spec
from itertools import count, tee
from pathlib import Path

import chatting
import pytest
from chatting import assistant, user

from upweight.data.records import Completion, Example
from upweight.data.tokenizing.codec import TextCodec
from upweight.errors import UserError
from upweight.settings.prompts import PromptSettings

TEMPLATES = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
CONVERSATIONS = 2
# What the models of these templates declare as their stop tokens.
STOPS = [
    *("<eos>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    *("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<|user|>", "<|observation|>"),
    *("</s>", "</assistant>", "<|content_model_end_sampling|>"),
]
CONTROLS = [*STOPS, "<|END_RESPONSE|>", "<|end_message|>", "<|im_start|>", "<|start_header_id|>"]
WORD = re.compile(r"w\d+x")


def conversation(draws, exchanges, system, reasoning, calls):
    """`reasoning` is where an answer keeps it: in a "field", "inline" or nowhere."""
    words = (f"w{number}x" for number in count())

    def text():
        return next(words) + draws.choice(["", " and more.", ', "é"\n漢 <b>'])

    def answer(**fields):
        content = "" if fields else text()
        if reasoning == "inline" and not fields:
            return assistant(f"<think>\n{text()}\n</think>\n\n{content}")
        if reasoning == "field":
            fields["reasoning_content"] = text()
        return assistant(content, **fields)

    name = next(words)
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
    function = {"name": name, "description": "Looks", "parameters": schema | {"required": ["key"]}}
    messages = [{"role": "system", "content": text()}] * system
    for exchange in range(exchanges):
        messages.append(user(text()))
        if calls and (exchange == 0 or draws.random() < 0.5):
            ids = {"id": f"call{exchange:05}", "type": "function"}
            call = ids | {"function": {"name": name, "arguments": {"key": next(words)}}}
            result = {"role": "tool", "tool_call_id": ids["id"], "name": name}
            messages += [answer(tool_calls=[call]), result | {"content": next(words)}]
        messages.append(answer())
    return messages, {"tools": [{"type": "function", "function": function}]} if calls else {}


def words_of(value):
    return set(WORD.findall(json.dumps(value)))


class Reference:
    """The template through transformers alone."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def texts(self, messages, columns, **options):
        """What it writes for each way of spelling the messages. It refuses some of them."""
        for spelling in (lambda message: message, _with_text_arguments, _in_parts, _with_a_field):
            try:
                yield self.tokenizer.apply_chat_template(
                    list(map(spelling, messages)), tokenize=False, **columns, **options
                )
            except Exception:  # A template may raise anything.
                continue

    def loses_something(self, messages, columns):
        """Whether some answer cannot be written whole after its prompt, however it is spelt."""
        for place in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
            heard = words_of([m for m in messages[:place] if m["role"] != "assistant"] + [columns])
            prompts = [*self.texts(messages[:place], columns, add_generation_prompt=True)]
            if not any(
                whole.startswith(prompt)
                and heard <= words_of(prompt)
                and words_of(messages[place]) <= words_of(whole[len(prompt) :])
                for whole in self.texts(messages[: place + 1], columns)
                for prompt in prompts
                if not prompt.rstrip().endswith("</think>") or "<think>" not in whole[len(prompt) :]
            ):
                return True
        return False


def _in_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_text_arguments(message):
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def _with_a_field(message):
    found = re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", message["content"], re.DOTALL)
    return message | {"reasoning_content": found[1], "content": found[2]} if found else message


def check(codec, messages, columns):
    """Returns why the conversation was refused, if it was."""
    reference, tokenizer = Reference(codec.tokenizer), codec.tokenizer
    answer = Completion("", turns=messages[-1:], whole_conversation=True)
    try:
        sequences = chatting.sequences(codec, [Example(messages[:-1], [answer], columns)])
    except UserError as error:
        assert reference.loses_something(messages, columns), error
        return str(error)

    turns = []
    for ids, mask in sequences:
        runs = chatting.runs(tokenizer, ids, mask)
        assert not runs[0][1] and runs[-1][1]
        turns += [("".join(t for t, _ in runs[:n]), runs[n][0]) for n in range(1, len(runs), 2)]
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    for place, (context, reply) in zip(places, turns, strict=True):
        history, message = messages[:place], messages[place]
        assert context in reference.texts(history, columns, add_generation_prompt=True)
        assert words_of([m for m in history if m["role"] != "assistant"]) <= words_of(context)
        assert words_of(columns) <= words_of(context)
        assert words_of(reply) == words_of(message)
        assert (context + reply).count("</think>") - context.count("</think>") <= 1
        assert reply.endswith(tuple(STOPS)) or "tool_calls" in message
        assert is_own_text(context, reply, reference.texts([*history, message], columns))
    return None


def is_own_text(context, reply, wholes):
    """All but an end token that the template leaves to the next turn is the template's text."""
    unended = re.sub(r"(<\|user\|>|<\|observation\|>)\Z", "", reply)
    first, again = tee(wholes)
    if any(whole.startswith(context + unended) for whole in first):
        return True
    wholes = list(again)
    # Otherwise the template writes the finished turn in another way than it asks for it, or
    # strips the reasoning. Then the reply closes the block, and goes on as the template does.
    rest = unended.rpartition("</think>")[2].lstrip()
    is_rewritten = not any(w.startswith(context) and words_of(reply) <= words_of(w) for w in wholes)
    is_closed = not context.rstrip().endswith("<think>") or "</think>" in reply
    return is_rewritten and is_closed and any(rest in whole for whole in wholes)


@cache
def shared_tokenizer():
    return chatting.characters(controls=CONTROLS)


@cache
def documented():
    """For each template in the table of docs/chat.md, what it is said to refuse."""
    page = (Path(__file__).parents[2] / "docs" / "chat.md").read_text(encoding="utf-8")
    page, found = page.partition("## What templates refuse")[2], {}
    for kind, names in re.findall(
        r"^\| (Tools|Reasoning|System)\b.*\| (`.*) \|$", page, re.MULTILINE
    ):
        for name in re.findall(r"`(\w+)`", names):
            found.setdefault(name, set()).add(kind)
    return found


def codec_for(path):
    tokenizer = shared_tokenizer()
    tokenizer.chat_template = path.read_text(encoding="utf-8")
    # gpt-oss closes its reasoning and the user's turns with <|end|>, and does not stop there.
    stops = [
        stop for stop in STOPS if stop != "<|end|>" or "<|return|>" not in tokenizer.chat_template
    ]
    settings = PromptSettings(max_prompt_tokens=10**6, max_completion_tokens=10**6)
    stop_ids = tokenizer.convert_tokens_to_ids(stops)
    return TextCodec(tokenizer, settings, encoder_decoder=False, stop_ids=stop_ids)


def refusals(codec, draws):
    kinds = {
        "Plain": (2, False, None, False),
        "System": (1, True, None, False),
        "Reasoning": (1, False, "field", False),
        "Tools": (1, False, None, True),
    }
    found = {kind: check(codec, *conversation(draws, *shape)) for kind, shape in kinds.items()}
    return {kind: why for kind, why in found.items() if why}


def test_all_of_trls_templates_are_here():
    assert len(TEMPLATES) == 202
    assert documented().keys() <= {path.stem for path in TEMPLATES}


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_the_sequence_is_the_templates_text_and_the_mask_the_assistants_tokens(path):
    codec, draws = codec_for(path), random.Random(path.stem)
    # TRL's variant for training is listed apart only where it differs from the original.
    listed = documented().get(
        path.stem, documented().get(path.stem.removesuffix("_training"), set())
    )
    assert refusals(codec, draws).keys() == listed

    for _ in range(CONVERSATIONS):
        reasoning = draws.choice([None, "field", "inline"])
        shape = draws.randint(1, 3), draws.random() < 0.5, reasoning, draws.random() < 0.5
        check(codec, *conversation(draws, *shape))


def test_the_mask_is_trls_assistant_mask_but_for_the_line_break_after_a_turn():
    codec = codec_for(TEMPLATES[0].with_name("smollm2_training.jinja"))
    messages, _ = conversation(random.Random(0), 3, system=False, reasoning=None, calls=False)
    example = Example(messages[:-1], [Completion(messages[-1]["content"], whole_conversation=True)])
    [(ids, mask)] = chatting.sequences(codec, [example])
    theirs = codec.tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    assert ids == theirs["input_ids"][:-1]
    marked = chatting.marked(codec.tokenizer, theirs["input_ids"], theirs["assistant_masks"])
    assert chatting.marked(codec.tokenizer, ids, mask) + "\n" == marked.replace("\n»", "»\n")
