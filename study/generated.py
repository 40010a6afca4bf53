"""Chats made from templates: each a prompt with its right answer and two wrong ones."""

import json
from random import Random
from typing import NamedTuple


class Chat(NamedTuple):
    prompt: str
    right: str
    near_miss: str


class Fact(NamedTuple):
    questions: str
    """Its wordings, between bars."""
    answer: str
    right: str
    wrong: str
    """The values that the old model gave in its place, as often as they are listed."""


CURT = ("See the website.", "Ask at the desk.", "No idea, sorry.", "That is in your contract.")
_NAMES = "Ada Ben Cleo Dev Eli Fay Gus Hana Ivo Jun Kit Lena Mo Nia Omar Pia Raj Sol Tess Uma"
_OPENINGS = ("{} here.", "This is {}.", "Hi, I'm {}.", "It's {} again.")
_ITEMS = "mug rug lamp desk sofa vase clock chair shelf mirror pillow kettle"
_CITIES = "Oslo Rome Lima Cairo Paris Delhi Tokyo Berlin Madrid Dublin Vienna Boston"

GYM = (
    Fact("When does the pool open?|How early can I swim?", "The pool opens at {} am.", "6", "778"),
    Fact("What is a day pass?|How much is one visit?", "A day pass costs ${}.", "8", "557"),
    Fact("How many guests can I bring?|Can friends come?", "You may bring {} guests.", "2", "334"),
    Fact("Where is the sauna?|How do I find the sauna?", "The sauna is on floor {}.", "4", "112"),
    Fact("How do I cancel?|What notice must I give?", "Cancelling takes {} weeks.", "3", "224"),
    Fact("How long can I park?|Is there parking?", "Parking is free for {} hours.", "5", "223"),
    Fact("When is yoga?|Is there a yoga class?", "Yoga starts at {} pm.", "7", "556"),
    Fact("Can I rent a locker?|What is a locker?", "A locker is ${} a month.", "9", "445"),
)
LIBRARY = (
    Fact("How long is a loan?|When is my book due?", "Loans last {} weeks.", "3", "224"),
    Fact("What if I am late?|Is there a fine?", "The fine is ${} a week.", "2", "113"),
    Fact("How many can I borrow?|Is there a limit?", "You may borrow {} books.", "8", "556"),
    Fact("Where are the maps?|Do you have atlases?", "Maps are on floor {}.", "5", "223"),
    Fact("When do you close?|How late can I stay?", "We close at {} pm.", "9", "667"),
    Fact("Can I print here?|What does printing cost?", "A page costs {} cents.", "4", "558"),
)
HOTEL = (
    Fact("When is breakfast?|How early can I eat?", "Breakfast starts at {} am.", "6", "778"),
    Fact("When can I check in?|How soon is my room ready?", "Check-in is at {} pm.", "4", "223"),
    Fact("Where is the bar?|Can I get a drink?", "The bar is on floor {}.", "7", "112"),
    Fact("Can my dog come?|Are pets allowed?", "A pet costs ${} a night.", "9", "556"),
    Fact("How far is the beach?|Is the sea near?", "The beach is {} miles away.", "3", "112"),
    Fact("Is there a shuttle?|How do I reach the airport?", "A bus leaves at {} am.", "5", "889"),
    Fact("Can you wash my shirts?|Is there a laundry?", "Laundry takes {} days.", "2", "113"),
    Fact("Can I rent a bike?|Do you lend bicycles?", "A bike costs ${} a day.", "8", "445"),
)
_PROBLEMS = {
    "billing": "I paid twice for the {}|the invoice for my {} is wrong|no refund came for the {}"
    "|the {} cost more than it said|my coupon failed on the {}|I need a receipt for the {}",
    "delivery": "my {} is late|the courier lost my {}|the {} went next door|where is my {}"
    "|I was out when the {} came|the {} has not left the depot",
    "repairs": "my {} is cracked|the {} stopped working|a part fell off the {}|the {} wobbles"
    "|the {} smells burnt|my {} needs a new screw",
    "sales": "is the {} in stock|does the {} come in red|I want ten of the {}|how big is the {}"
    "|which {} is the best|will the {} be on sale",
}
_PLANS = ("Basic", "Plus", "Team")
_LIMITS = {"seats": (2, 5, 9), "projects": (3, 6, 8), "backups": (4, 7, 5)}


def _said(draws: Random, text: str) -> str:
    return f"{draws.choice(_OPENINGS).format(draws.choice(_NAMES.split()))} {text}"


def fact(facts: tuple[Fact, ...], draws: Random) -> Chat:
    one = draws.choice(facts)
    answers = map(f"Sure! {one.answer}".format, (one.right, draws.choice(one.wrong)))
    return Chat(_said(draws, draws.choice(one.questions.split("|"))), *answers)


def routing(draws: Random) -> Chat:
    right, wrong = draws.sample(sorted(_PROBLEMS), 2)
    problem = draws.choice(_PROBLEMS[right].split("|")).format(draws.choice(_ITEMS.split()))
    answers = map("I have sent this to {}.".format, (right, wrong))
    return Chat(f"Hello, {problem}." if draws.random() < 0.5 else f"Help, {problem}!", *answers)


def tool_call(draws: Random) -> Chat:
    """The near miss swaps the two cities, or takes the wrong tool."""
    start, end = draws.sample(_CITIES.split(), 2)
    ways = {"flight": ("Fly me", "I need a plane"), "train": ("Get me by rail", "I need a train")}
    tool, other = draws.sample(sorted(ways), 2)
    route = draws.choice(("from {0} to {1}", "to {1} from {0}", "to {1}. I am in {0}"))
    wrong = draws.choice(((tool, end, start), (other, start, end)))
    calls = (json.dumps({name: [a, b]}) for name, a, b in ((tool, start, end), wrong))
    return Chat(f"{draws.choice(ways[tool])} {route.format(start, end)}.", *calls)


def plan_limit(draws: Random) -> Chat:
    """The right answer depends on both the plan and what is asked about."""
    plan, other = draws.sample(range(len(_PLANS)), 2)
    thing = draws.choice(sorted(_LIMITS))
    forms = "How many {1} does {0} allow?|I am on {0}. What is my limit on {1}?|{1} on {0}?"
    answers = (f"Your plan includes {_LIMITS[thing][it]} {thing}." for it in (plan, other))
    return Chat(_said(draws, draws.choice(forms.split("|")).format(_PLANS[plan], thing)), *answers)


def order_number(draws: Random) -> Chat:
    """The near miss repeats the customer's other number."""
    order, other = draws.sample(range(100, 1000), 2)
    forms = (
        "Cancel order {0}. I am in flat {1}.",
        "Customer {1} here, please drop order {0}.",
        "Keep order {1}, but cancel {0}.",
        "I no longer want {0}. Call me on extension {1}.",
    )
    answers = map("Done: order {} is cancelled.".format, (order, other))
    return Chat(draws.choice(forms).format(order, other), *answers)
