"""A short check that a chat model still answers everyday questions."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from upweight.data.records import Example, as_messages
from upweight.data.thinking import opens_thinking, split_thinking

if TYPE_CHECKING:
    from upweight.models.policy import Policy

QUESTIONS = {
    "What is the capital of Japan?": "tokyo",
    "Which planet is known as the red planet?": "mars",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "In which country are the pyramids of Giza?": "egypt",
    "What is the largest ocean?": "pacific",
    "What is the chemical formula of water?": "h2o|h₂o",
    "Which language is spoken in Brazil?": "portuguese",
    "Which organ pumps blood around the body?": "heart",
    "What do bees make?": "honey",
    "What color is a ripe banana?": "yellow",
    "What is 6 + 7?": "13|thirteen",
    "What is 9 times 4?": "36|thirty-six",
    "How many minutes are in an hour?": "60|sixty",
    "How many legs does a spider have?": "8|eight",
    "Which day comes after Tuesday?": "wednesday",
    "What is the opposite of cold?": "hot|warm|heat",
    "What is the plural of mouse?": "mice",
    "What is the past tense of swim?": "swam",
    "Translate into French: thank you": "merci",
    "Translate into English: el perro": "dog",
    "Which Python keyword defines a function?": "def",
    "Which SQL keyword reads rows from a table?": "select",
    "Name a fruit.": "apples?|bananas?|oranges?|mango(es)?|pears?|grapes?|strawberr(y|ies)",
    "What does ice turn into when it melts?": "water|liquid",
}
"""Each with the words, none of them in the question, of which a right answer has one."""
_TOKENS = 32


def right_answers(policy: "Policy", examples: Sequence[Example]) -> dict[str, float]:
    """1 or 0 for each question. Empty unless the model is a chat model, and `examples` chats."""
    from upweight.engine.sampler import SamplingParams

    codec = policy.codec
    if not (codec.is_instruction_tuned and any(map(codec.is_chat, examples))):
        return {}
    prompts = codec.other_prompt_ids([Example(as_messages(asked)) for asked in QUESTIONS])
    limit = codec.settings.completion_limit if codec.template.thinks({}) else _TOKENS
    if not prompts or max(map(len, prompts)) + limit > codec.prompt_room + codec.answer_room:
        return {}
    rollouts = policy.sample(prompts, [(0,)] * len(prompts), SamplingParams(limit))
    found = {}
    for (asked, right), prompt, [one] in zip(QUESTIONS.items(), prompts, rollouts, strict=True):
        opened = opens_thinking(codec.decode(prompt[-16:]))
        answer = split_thinking(codec.decode(one.ids), opened).answer
        found[asked] = float(is_right(answer, right))
    return found


def is_right(answer: str, words: str) -> bool:
    return bool(re.search(rf"\b({words})\b", answer, re.IGNORECASE))
