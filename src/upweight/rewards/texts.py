"""The text that a reward model reads: templates, and the placeholders that they can use."""

import re
from collections.abc import Callable

from upweight.data.messages import message_text
from upweight.data.prompt_templates import fill, plain_text
from upweight.data.records import Answer, as_messages
from upweight.data.thinking import SplitAnswer, opens_thinking, split_thinking

# The published A-LoL files keep separators, task affixes and fields inside their strings.
_SEPARATOR = r"<\|endoftext\|>|<EOU>"
_AFFIX = re.compile(r"^(?:Summarize: |translate English to German: )|TL;DR:\s*$")
_KNOWLEDGE = re.compile(r"Knowledge: (?P<knowledge>.*?)<\|endoftext\|>", re.DOTALL)
_TRIPLE = re.compile(r"<head> (?P<head>.*?) </head> <relation> (?P<relation>\w+) </relation>")

_MARKERS = {"user": "<|prompter|>", "assistant": "<|assistant|>", "system": "<|system|>"}
_RELATIONS = {
    "HinderedBy": "can be hindered by",
    "xNeed": "but before, PersonX needed",
    "xWant": "as a result, PersonX wants",
    "xIntent": "because PersonX wanted",
    "xReact": "as a result, PersonX feels",
    "xAttr": "so, PersonX is seen as",
    "xEffect": "as a result, PersonX",
}
# Fixed, where the published script draws them at random, so that a score can be repeated.
_NAMES = {"X": "Alex", "Y": "Jordan", "Z": "Casey"}


def without_separators(text: str) -> str:
    return re.sub(r" ?<EOU>", "", text).removesuffix("<|endoftext|>")


def bare_answer(text: str) -> str:
    return without_separators(text.rstrip()).strip()


def thinking_and_answer(answer: Answer) -> SplitAnswer:
    by_prompt = isinstance(answer.prompt, str) and opens_thinking(answer.prompt)
    split = split_thinking(bare_answer(answer.text), answer.thinking_opened or by_prompt)
    return split._replace(thinking=split.thinking or answer.reasoning)


def joined(answer: Answer) -> str:
    """The prompt and the answer as plain text, with a space between them if neither has one."""
    prompt, text = plain_text(answer.prompt), without_separators(answer.text)
    touching = prompt[-1:].strip() and text[:1].strip()
    return f"{prompt} {text}" if touching else prompt + text


def render(template: str, answer: Answer, eos: str) -> str:
    values = {
        **_columns(answer),
        **{name: make(answer, eos) for name, make in _DERIVED.items() if f"{{{name}}}" in template},
        "prompt": plain_text(answer.prompt),
        "completion": bare_answer(answer.text),
        "eos": eos,
    }
    return fill(template, values)


def _columns(answer: Answer) -> dict[str, object]:
    prompt = answer.prompt if isinstance(answer.prompt, str) else ""
    embedded = _KNOWLEDGE.match(prompt) or _TRIPLE.match(prompt)
    return {**(embedded.groupdict() if embedded else {}), **answer.columns}


def _turns(answer: Answer, eos: str) -> str:
    """The dialogue so far, without system messages or knowledge."""
    if isinstance(answer.prompt, str):
        knowledge = _KNOWLEDGE.match(answer.prompt)
        turns = re.split(_SEPARATOR, answer.prompt[knowledge.end() if knowledge else 0 :])
    else:
        turns = [message_text(message) for message in answer.prompt if message["role"] != "system"]
    return "".join(turn.strip() + eos for turn in turns if turn.strip())


def _marked_turns(answer: Answer, eos: str) -> str:
    turns = [
        _MARKERS.get(turn["role"], _MARKERS["user"]) + message_text(turn) + eos
        for turn in as_messages(answer.prompt)
    ]
    return "".join(turns) + _MARKERS["assistant"]


def _bare_prompt(answer: Answer, eos: str) -> str:
    return _AFFIX.sub("", "\n".join(m["content"] for m in as_messages(answer.prompt))).strip()


def _gold(answer: Answer, eos: str) -> str:
    """The data's own `gold` column if it has one, or else the first right answer."""
    if "gold" in answer.columns:
        return fill("{gold}", answer.columns)
    if not answer.gold:
        raise LookupError("no right answer fills {gold}. Name its column, as in {solution}")
    return bare_answer(answer.gold[0])


def _comet_inference(answer: Answer, eos: str) -> str:
    relation = render("{relation}", answer, eos)
    if relation not in _RELATIONS:
        raise LookupError(f"the critic knows {', '.join(_RELATIONS)}, but not {relation}")
    return _with_names(f"{_RELATIONS[relation]} {bare_answer(answer.text)}")


def _with_names(text: str) -> str:
    return re.sub(r"Person([XYZ])", lambda person: _NAMES[person[1]], text)


_DERIVED: dict[str, Callable[[Answer, str], str]] = {
    "gold": _gold,
    "turns": _turns,
    "marked_turns": _marked_turns,
    "bare_prompt": _bare_prompt,
    "comet_event": lambda answer, eos: _with_names(render("{head}", answer, eos)),
    "comet_inference": _comet_inference,
}
