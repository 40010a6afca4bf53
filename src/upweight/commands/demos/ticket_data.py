"""Generates the ticket demo's data: customers' messages, and rated tries at their tickets.

No person wrote or rated any of it.
"""

import json
from collections.abc import Iterator
from itertools import cycle
from random import Random
from typing import Any

Row = dict[str, Any]

# No product, complaint or wording of a request is in two splits.
PRODUCTS = {
    "train": "kettle lamp jacket phone chair blender backpack monitor mirror printer helmet watch "
    "toaster camera desk speaker guitar grill drill router radio sofa tablet umbrella",
    "val": "fan clock stroller scanner",
    "test": "laptop tent keyboard bicycle heater mattress scooter microwave suitcase projector",
}
COMPLAINTS = {
    "train": [
        "My {} arrived broken.",
        "There's a crack in the {}.",
        "The {} came with a big dent.",
        "My new {} is badly scratched.",
        "The {} you sent is faulty.",
        "A part fell off my {}.",
    ],
    "val": ["A corner of the {} has snapped."],
    "test": ["The {} was smashed in the box.", "My {} broke after a week.", "This {} is damaged."],
}
REQUESTS = {
    "train": {
        "refund": ["I want a refund.", "Please refund me.", "Give me my money back."],
        "replacement": ["I need a replacement.", "Can you replace it?", "Send me a new one."],
        "repair": ["Could you repair it?", "It needs a repair.", "Please fix it."],
    },
    "val": {
        "refund": ["A refund would be best."],
        "replacement": ["Please ship a replacement."],
        "repair": ["I'd like it repaired."],
    },
    "test": {
        "refund": ["Can I get a refund?", "I'd like my money back."],
        "replacement": ["I'm hoping for a replacement.", "Please replace it soon."],
        "repair": ["Please arrange a repair.", "Can someone fix it?"],
    },
}
_MESSAGES = (
    "{complaint} {request} Order {order}.",
    "Hi, about order {order}. {complaint} {request}",
    "{complaint} The order number is {order}. {request}",
    "Order #{order}: {complaint} {request}",
    "Hello! {complaint} {request} It's order {order}.",
)
_ORDERS = range(1000, 10_000)
_GOOD_SHARE = 0.6


def messages(split: str, count: int, seed: int = 0) -> Iterator[tuple[str, Row]]:
    """Each with its right ticket. The requests take turns."""
    random, requests = Random(f"{split} {seed}"), REQUESTS[split]
    for order, request in zip(random.sample(_ORDERS, count), cycle(requests)):
        product = random.choice(PRODUCTS[split].split())
        message = random.choice(_MESSAGES).format(
            complaint=random.choice(COMPLAINTS[split]).format(product),
            request=random.choice(requests[request]),
            order=order,
        )
        yield message, {"order": order, "product": product, "request": request}


def rated_answers(count: int, seed: int = 0) -> Iterator[Row]:
    """One to three tries at each of `count` messages, with one to five stars each."""
    random = Random(seed)
    for message, ticket in messages("train", count, seed):
        for _ in range(random.randint(1, 3)):
            if random.random() < _GOOD_SHARE:
                answer, stars = json.dumps(ticket), random.choice([4, 5, 5])
            else:
                answer, stars = random.choice(_mistakes(ticket, random))
                stars += random.random() < 0.25  # Raters differ.
            yield {"message": message, "answer": answer, "stars": stars}


def _mistakes(ticket: Row, random: Random) -> list[tuple[str, int]]:
    """The ways in which a ticket goes wrong, each with the stars that it usually gets."""
    right, (order, product, request) = json.dumps(ticket), ticket.values()
    other = random.choice([name for name in REQUESTS["train"] if name != request])
    left_out = random.choice(list(ticket))
    return [
        (f"Sure! Here is the ticket: {right}", 2),
        (f"```json\n{right}\n```", 2),
        (str(ticket), 1),
        (right.removesuffix("}"), 1),
        (f"Order: {order}\nProduct: {product}\nRequest: {request}", 1),
        (f"I'm sorry to hear about your {product}. We will look into it.", 1),
        (json.dumps(ticket | {"request": other}), 2),
        (json.dumps(ticket | {"order": random.choice(_ORDERS)}), 1),
        (json.dumps({key: value for key, value in ticket.items() if key != left_out}), 2),
    ]
