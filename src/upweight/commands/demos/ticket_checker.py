"""The ticket demo's reward. The demo copies this file beside its data, to be read and changed."""

import json


def right_fields(
    completions: list[str], order: list[str], product: list[str], request: list[str]
) -> list[float]:
    """The other arguments are columns of the held-out messages, with a value for each answer."""
    expected = zip(order, product, request, strict=True)
    tickets = [{"order": o, "product": p, "request": r} for o, p, r in expected]
    return list(map(score, completions, tickets))


def score(answer: str, expected: dict[str, str]) -> float:
    """The share of the fields that are right. 0 unless the whole answer is one JSON object."""
    try:
        ticket = json.loads(answer)
    except ValueError:
        return 0.0
    if not isinstance(ticket, dict):
        return 0.0
    right = sum(str(ticket.get(key)).lower() == str(value) for key, value in expected.items())
    return right / len(expected.keys() | ticket.keys())
