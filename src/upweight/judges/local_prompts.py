"""A request as a small model reads it: a line for each part, cut to fit, and the question last."""

import logging
import re
from bisect import bisect_right
from collections.abc import Sequence

from upweight.data.records import Example
from upweight.data.tokenizing.codec import TextCodec
from upweight.judges.records import Request
from upweight.judges.rubrics import Level, Scale
from upweight.runtime.terminal import counted

WORDING_VERSION = 1
"""Part of the cache's keys. Raise it with any change to the prompts."""

log = logging.getLogger(__name__)


class TooLong(Exception):
    """The rubric and the judged text alone do not fit."""


class Prompter:
    """Builds the token ids that a local judge reads, within its context length."""

    def __init__(self, codec: TextCodec, context: int) -> None:
        self._codec = codec
        self._context = context
        controls = [str(token) for token in codec.tokenizer.added_tokens_decoder.values()]
        marked = [re.escape(token) for token in controls if re.fullmatch(r"[^\w\s]\S+", token)]
        self._controls = re.compile("|".join(marked) or r"(?!)")
        self._has_warned = False

    def prompts(self, request: Request, room: int) -> list[Sequence[int]]:
        """One for each score or correction, which may take `room` tokens."""
        limit = self._context - (0 if self._codec.encoder_decoder else room)
        count = len(request.texts) if request.task == "sentences" else 1
        return [self._fitted(request, place, limit) for place in range(count)]

    def _fitted(self, request: Request, place: int, limit: int) -> Sequence[int]:
        """Only the context is cut, its longest part first. The judged text never is."""
        context = {
            "Question": self._line(request.question),
            "Right answer": self._line(" | ".join(request.reference)),
            "Earlier sentences": self._line(" ".join(request.texts[:place])),
        }

        def ids(characters: int) -> Sequence[int]:
            lines = [f"{name}: {_cut(text, characters)}" for name, text in context.items() if text]
            text = "\n".join([request.rubric, "", *lines, *self._ending(request, place)])
            return self._codec.uncut([Example(text, images=request.images)])[0].prompt

        longest = max(map(len, context.values()))
        if len(whole := ids(longest)) <= limit:
            return whole
        kept = bisect_right(range(longest), limit, key=lambda count: len(ids(count))) - 1
        if kept < 0:
            room = counted(self._context, "token")
            raise TooLong(f"cannot fit the rubric and this text into its {room}")
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The judge reads %s, so long questions and references lose their middle. "
                "The judged text is never cut.",
                counted(self._context, "token"),
            )
        return ids(kept)

    def _ending(self, request: Request, place: int) -> list[str]:
        texts = [self._line(text) for text in request.texts]
        if request.task == "correction":
            return [f"Answer: {texts[0]}", "", "Write the whole corrected answer."]
        if request.task == "pair":
            answers = [f"Answer A: {texts[0]}", f"Answer B: {texts[1]}"]
            return [*answers, "", "Which answer is better, A or B? Reply with one letter."]
        name = "sentence" if request.task == "sentences" else "answer"
        *lower, best = (level.label for level in levels_of(request))
        question = f"Is this {name} {', '.join(lower)} or {best}? Reply with one word."
        return [f"{name.capitalize()} to judge: {texts[place]}", "", question]

    def _line(self, text: str) -> str:
        """Keep user text on one line, and break up any special token that it spells."""
        line = " ".join(text.encode(errors="replace").decode().split())
        return self._controls.sub(lambda token: f"{token[0][0]} {token[0][1:]}", line)


def levels_of(request: Request) -> list[Level]:
    """The replies to choose among, with scores from 0 to 1."""
    if request.task == "pair":
        return [Level(0.0, "B"), Level(1.0, "A")]
    scale = Scale.of(request.rubric)
    return [Level(scale.to_unit(score), label) for score, label in scale.levels]


def _cut(text: str, characters: int) -> str:
    if len(text) <= characters:
        return text
    half = characters // 2
    return f"{text[:half]} ... {text[len(text) - half :]}"
