"""Generated chats with ratings, whose truth is known. The ratings are all that a run is given."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

CHATS, TEST_PROMPTS, WRONG_RATINGS = 300, 48, 0.15

_NAMES = "Ada Ben Cleo Dev Eli Fay Gus Hana Ivo Jun Kit Lena Mo Nia Omar Pia Raj Sol Tess Uma"
_OPENINGS = ("Hello, {} here.", "This is {}.", "Hi, I'm {}.", "Good morning, my name is {}.")
_FACTS = (
    (("When does the pool open?", "How early can I swim?"), "The pool opens at {} am.", "6", "789"),
    (("What is a day pass?", "How much is one visit?"), "A day pass costs ${}.", "8", "579"),
    (("How many guests can I bring?", "Can friends come?"), "You may bring {} guests.", "2", "345"),
    (("Where is the sauna?", "How do I find the sauna?"), "The sauna is on floor {}.", "4", "123"),
    (("How do I cancel?", "What notice must I give?"), "Cancelling takes {} weeks.", "3", "246"),
    (("How long can I park?", "Is there parking?"), "Parking is free for {} hours.", "5", "123"),
)
_CURT = ("See the website.", "Ask at the desk.", "No idea, sorry.", "That is in your contract.")
_PROBLEMS = {
    "billing": ("I was charged twice", "my invoice is wrong", "the refund never came"),
    "delivery": ("the parcel is late", "the courier lost my box", "it went to another address"),
    "accounts": ("I cannot log in", "my password stopped working", "my profile is locked"),
}
_ITEMS = "mug rug lamp desk sofa vase clock chair shelf mirror pillow kettle"


class Chat(NamedTuple):
    """A prompt, with its right answer, a near miss of that, and a curt answer."""

    prompt: str
    right: str
    near_miss: str
    curt: str


@dataclass(frozen=True)
class Task:
    """An answer is right if it is the chat's right answer, word for word."""

    draw: Callable[[random.Random], Chat]
    shares: tuple[float, float, float] = (0.45, 0.3, 0.25)
    """Of right answers, near misses and curt answers in the logs."""
    stars: bool = False

    def chats(self, seed: int) -> tuple[list[dict[str, Any]], list[Chat]]:
        """The rated rows, and the test chats, whose prompts are all different."""
        draws, chats = random.Random(seed), dict[str, Chat]()
        while len(chats) < CHATS + TEST_PROMPTS:
            chats.setdefault((chat := self.draw(draws)).prompt, chat)
        listed = list(chats.values())
        return list(map(partial(self._row, draws), listed[:CHATS])), listed[CHATS:]

    def _row(self, draws: random.Random, chat: Chat) -> dict[str, Any]:
        [kind] = draws.choices(range(3), self.shares)
        is_liked = (kind == 0) != (draws.random() < WRONG_RATINGS)
        row = {"prompt": chat.prompt, "completion": chat[1 + kind]}
        if self.stars:
            return row | {"stars": draws.choice((4, 5) if is_liked else (1, 2, 3))}
        return row | {"thumbs": "up" if is_liked else "down"}


def _opening(draws: random.Random) -> str:
    return draws.choice(_OPENINGS).format(draws.choice(_NAMES.split()))


def _fact(draws: random.Random) -> Chat:
    questions, answer, right, wrong = draws.choice(_FACTS)
    styled = f"Happy to help! {answer} See you soon."
    prompt = f"{_opening(draws)} {draws.choice(questions)}"
    return Chat(prompt, *map(styled.format, (right, draws.choice(wrong))), draws.choice(_CURT))


def _routing(draws: random.Random) -> Chat:
    right, wrong = draws.sample(sorted(_PROBLEMS), 2)
    prompt = f"{_opening(draws)} Please help, {draws.choice(_PROBLEMS[right])}."
    answers = (f"I have passed this to our {team} team." for team in (right, wrong))
    return Chat(prompt, next(answers), next(answers), draws.choice(_CURT))


def _order(draws: random.Random) -> Chat:
    item, count = draws.choice(_ITEMS.split()), draws.randint(2, 9)
    other = draws.choice([number for number in range(1, 10) if number != count])
    prompt = f"{_opening(draws)} I would like {count} of the {item}."
    right, wrong = (json.dumps({"item": item, "count": number}) for number in (count, other))
    return Chat(prompt, right, wrong, draws.choice(_CURT))


TASKS = {
    "facts": Task(_fact),
    "few good": Task(_fact, (0.2, 0.5, 0.3)),
    "mostly good": Task(_fact, (0.8, 0.12, 0.08)),
    "stars": Task(_fact, stars=True),
    "routing": Task(_routing),
    "JSON": Task(_order),
}
