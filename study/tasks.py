"""Rated logs whose truth is known. The ratings are all that a run is given."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

import upweight
from study import generated
from study.generated import Chat
from study.rows import Row, read

CHATS, TEST_PROMPTS, WRONG_RATINGS, ANSWER_TOKENS = 240, 64, 0.15, 32

_STARS = {True: (4, 5), False: (1, 2, 3)}
_THINGS = """apple bridge candle desert engine forest garden hammer island jacket kitten ladder
mirror needle ocean pencil rabbit river saddle tiger umbrella violin window zebra anchor basket
camel dolphin eagle feather glacier harbor igloo lantern magnet onion parrot rocket spider tunnel"""
_REQUESTS = """Describe the {}.|Tell me about the {}.|Say something about the {}.|Explain the {}.|\
What do you know of the {}?|Give me a fact about the {}.|Define the word {}.|Write about the {}."""


class Downloads(NamedTuple):
    sst2: Path
    """SST-2's stsa.binary.train."""
    dailydialog: Path
    """DailyDialog's dialogues_text.txt."""


class Case(NamedTuple):
    """A prompt, the answer that was logged for it, and what tells a right answer."""

    prompt: str
    logged: str
    """Empty if the model is yet to write it."""
    is_right: Callable[[str], bool]

    @property
    def asked(self) -> Row:
        return {"system": "Assist.", "prompt": self.prompt}


@dataclass(frozen=True)
class Task:
    cases: Callable[[Random, Downloads], Sequence[Case]]
    """`CHATS` for the logs, and then the test's. No two have the same prompt."""
    is_held_out: bool = False
    """Whether it played no part in designing the default."""
    stars: bool = False

    def draw(
        self, seed: int, downloads: Downloads, model: str, folder: Path
    ) -> tuple[list[Row], list[Case], list[Case]]:
        """The rated rows, their cases, and the test's. The model's answers are kept in `folder`."""
        cases = self.cases(draws := Random(seed), downloads)
        logged, test = list(cases[:CHATS]), list(cases[CHATS:])
        if not logged[0].logged:
            logged = _answered(logged, model, folder / "own.jsonl", seed)
        return [self._rated(draws, case) for case in logged], logged, test

    def mean_rating(self, liked_share: float) -> float:
        good, bad = map(fmean, _STARS.values()) if self.stars else (1, 0)
        return bad + liked_share * (good - bad)

    def _rated(self, draws: Random, case: Case) -> Row:
        is_liked = case.is_right(case.logged) != (draws.random() < WRONG_RATINGS)
        row = case.asked | {"completion": case.logged}
        if self.stars:
            return row | {"stars": draws.choice(_STARS[is_liked])}
        return row | {"thumbs": "up" if is_liked else "down"}


def _answered(cases: list[Case], model: str, out: Path, seed: int) -> list[Case]:
    if not out.exists():
        sampling = {"temperature": 0.7, "seed": 100 + seed, "max_completion_tokens": ANSWER_TOKENS}
        upweight.generate(model=model, data=[one.asked for one in cases], out=out, **sampling)
    texts = (row["completion"].strip() for row in read(out))
    return [one._replace(logged=text) for one, text in zip(cases, texts, strict=True)]


def _one_right(
    chat: Callable[[Random], Chat], shares: tuple[float, float, float] = (0.45, 0.3, 0.25)
) -> Callable[[Random, object], list[Case]]:
    """`shares` are those of right answers, near misses and curt answers in the logs."""

    def cases(draws: Random, _: object) -> list[Case]:
        found: dict[str, Case] = {}
        while len(found) < CHATS + TEST_PROMPTS:
            prompt, right, near_miss = chat(draws)
            [logged] = draws.choices((right, near_miss, draws.choice(generated.CURT)), shares)
            found.setdefault(prompt, Case(prompt, logged, right.__eq__))
        return list(found.values())

    return cases


def _reviews(draws: Random, downloads: Downloads) -> list[Case]:
    lines = [line for line in _lines(downloads.sst2) if 6 <= len(line.split()) <= 13]

    def chat(draws: Random) -> Chat:
        label, review = draws.choice(lines).split(" ", 1)
        words = ("good", "bad") if label == "1" else ("bad", "good")
        return Chat(review, *map("They found it {}.".format, words))

    return _one_right(chat, (0.55, 0.35, 0.1))(draws, downloads)


def _own_answers(draws: Random, _: object) -> list[Case]:
    """Raters want one short sentence that names the thing."""
    asked = [(form.format(it), it) for form in _REQUESTS.split("|") for it in _THINGS.split()]
    return [
        Case(f"{request} Use one short sentence.", "", partial(_is_brief, thing))
        for request, thing in draws.sample(asked, CHATS + TEST_PROMPTS)
    ]


def _is_brief(thing: str, answer: str) -> bool:
    is_one_sentence = re.fullmatch(r"[^.!?\n]+[.!]", answer) and 5 <= len(answer.split()) <= 20
    return bool(is_one_sentence) and thing in answer.casefold()


def _replies(is_right: Callable[[str], bool], draws: Random, downloads: Downloads) -> list[Case]:
    exchanges = dict(_exchanges(downloads.dailydialog))
    drawn = draws.sample(sorted(exchanges), CHATS + TEST_PROMPTS)
    return [Case(said, exchanges[said], is_right) for said in drawn]


def _asks(answer: str) -> bool:
    return answer.endswith("?") and len(answer.split()) <= 14


def _speaks_of_self(answer: str) -> bool:
    return bool(re.search(r"\bI\b.*[.!]$", answer)) and len(answer.split()) <= 14


def _exchanges(source: Path) -> Iterator[tuple[str, str]]:
    for dialogue in _lines(source):
        # DailyDialog sets its punctuation apart, which no one would type.
        typed = re.sub(r" (?=[.,!?])", "", dialogue.replace(" \u2019 ", "'"))
        for said, reply in pairwise(turn.strip() for turn in typed.split("__eou__")):
            if all(3 <= len(turn.split()) <= 12 for turn in (said, reply)):
                yield said, reply


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


_FEW_GOOD, _MOSTLY_GOOD = (0.2, 0.5, 0.3), (0.8, 0.12, 0.08)
TASKS = {
    "facts": Task(_one_right(partial(generated.fact, generated.GYM))),
    "routing": Task(_one_right(generated.routing)),
    "own answers": Task(_own_answers),
    "few good": Task(_one_right(partial(generated.fact, generated.LIBRARY), _FEW_GOOD)),
    "mostly good": Task(_one_right(partial(generated.fact, generated.HOTEL), _MOSTLY_GOOD)),
    "tool call": Task(_one_right(generated.tool_call)),
    "stars": Task(_reviews, stars=True),
    "replies": Task(partial(_replies, _asks)),
    "plans": Task(_one_right(generated.plan_limit)),
    "order number": Task(_one_right(generated.order_number), is_held_out=True, stars=True),
    "first person": Task(partial(_replies, _speaks_of_self)),
}
