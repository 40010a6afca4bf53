"""Writes the example's requests, and transcripts to warm up on: python make_data.py FOLDER

The transcripts teach how to call a tool, and not when. Their agent tosses a coin for the refund,
and skips the look-up one time in five, so about 40% of them succeed.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from desk import DECLINED, REFUNDED, OrderDesk
from transformers.utils import get_json_schema

Row = dict[str, Any]

# The test requests have wordings, items and order numbers of their own.
SEEN = (
    [
        "Please refund order {order}, the {item}.",
        "I want my money back for the {item}, order {order}.",
        "Order {order} was a {item}. Can I get a refund?",
        "Refund my {item}, please. It is order {order}.",
    ],
    ["lamp", "kettle", "book", "chair", "jacket", "clock", "mirror", "radio"],
)
UNSEEN = (
    [
        "Could you pay me back for order {order}? It is a {item}.",
        "About my {item}, order {order}: I would like a refund.",
    ],
    ["tent", "guitar", "blanket", "camera"],
)
SIZES = {"warm_up": 400, "train": 160, "test": 100}


def request(order: int, wordings: list[str], items: list[str], draw: random.Random) -> Row:
    prompt = draw.choice(wordings).format(order=order, item=draw.choice(items))
    return {"prompt": prompt, "order": order, "status": draw.choice(REFUNDED + DECLINED)}


def transcript(row: Row, draw: random.Random) -> Row:
    desk = OrderDesk()
    desk.reset(**row)
    looks, refunds = draw.random() < 0.8, draw.random() < 0.5
    messages: list[Row] = [{"role": "user", "content": row["prompt"]}]
    for tool in [desk.look_up] * looks + [desk.refund] * refunds:
        call = {"name": tool.__name__, "arguments": {"order": row["order"]}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [{"function": call}]})
        messages.append({"role": "tool", "content": tool(row["order"])})
    answer = "It is refunded." if refunds else "Sorry, no refund is due."
    return {
        "messages": [*messages, {"role": "assistant", "content": answer}],
        "tools": [get_json_schema(desk.look_up), get_json_schema(desk.refund)],
    }


def main(folder: Path) -> None:
    draw = random.Random(0)
    orders = iter(draw.sample(range(100, 1000), sum(SIZES.values())))
    folder.mkdir(parents=True, exist_ok=True)
    for name, size in SIZES.items():
        words = UNSEEN if name == "test" else SEEN
        rows = [request(next(orders), *words, draw) for _ in range(size)]
        if name == "warm_up":
            rows = [transcript(row, draw) for row in rows]
        lines = (json.dumps(row) + "\n" for row in rows)
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
