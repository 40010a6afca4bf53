"""Token sequences as a prefix tree. In sorted order, each adds only what the one before lacks."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from upweight.data.records import Group

Tokens = bytes
"""Ids of a fixed width, which sort, hash and compare at the speed of C."""

_ID = np.dtype(np.int64)


def as_tokens(ids: Sequence[int]) -> Tokens:
    return np.asarray(ids, _ID).tobytes()


def ids_of(tokens: Tokens) -> np.ndarray:
    return np.frombuffer(tokens, _ID)


def length(tokens: Tokens) -> int:
    return len(tokens) // _ID.itemsize


def inputs_of(groups: Iterable[Group]) -> list[Tokens]:
    """What the model reads for each completion, or else the prompt. A last token is not read."""
    found: list[Tokens] = []
    for group in groups:
        for prompt, completions, *_ in group.sequences():
            opening = as_tokens(prompt)
            found += [opening + as_tokens(ids[:-1]) for ids in completions] or [opening]
    return found


def common_length(one: Tokens, other: Tokens) -> int:
    count = min(length(one), length(other))
    differing = np.flatnonzero(ids_of(one)[:count] != ids_of(other)[:count])
    return int(differing[0]) if len(differing) else count


def nearest(ordered: Sequence[Tokens], tokens: Tokens) -> tuple[int, Tokens]:
    """The longest prefix that `tokens` shares with any of `ordered`: its length, and with which."""
    at = bisect_left(ordered, tokens)
    neighbours = ordered[max(at - 1, 0) : at + 1]
    return max(((common_length(one, tokens), one) for one in neighbours), default=(0, b""))


def tree_size(sequences: Iterable[Tokens]) -> int:
    pairs = pairwise([b"", *sorted(sequences)])
    return sum(length(tokens) - common_length(before, tokens) for before, tokens in pairs)


def best_opening(sequences: Iterable[Tokens]) -> Tokens:
    """The prefix whose sharing saves the most tokens, or at least half as many."""
    ordered, best, run = sorted(sequences), (0, b""), 1
    common = np.array([common_length(*pair) for pair in pairwise(ordered)])
    while len(common):  # It holds what each sequence shares with the `run` after it.
        at = int(common.argmax())
        best = max(best, (run * int(common[at]), ordered[at][: common[at] * _ID.itemsize]))
        common, run = np.minimum(common[:-run], common[run:]), 2 * run
    return best[1]


class Opening(NamedTuple):
    """A prefix that several batches share, with the first and the last of them."""

    tokens: Tokens
    first: int
    last: int


def shared_openings(
    batches: Sequence[Sequence[Tokens]], shortest: int, spare: int
) -> list[Opening]:
    """Each comes after those that it extends, and adds at least `shortest` tokens to them.

    Those of one batch together hold at most two of the longest sequence, and `spare` tokens more.
    """
    rows = sorted((tokens, number) for number, batch in enumerate(batches) for tokens in batch)
    ordered, numbers = [tokens for tokens, _ in rows], np.array([number for _, number in rows])
    forks = {a[: common_length(a, b) * _ID.itemsize] for a, b in pairwise(ordered)}
    room = np.full(len(batches), 2 * max(map(length, ordered)) + spare)
    children: dict[Opening, list[Opening]] = {}
    path: list[Opening] = []
    for fork in sorted(forks):
        while path and not fork.startswith(path[-1].tokens):
            path.pop()
        if (added := length(fork) - (length(path[-1].tokens) if path else 0)) < shortest:
            continue
        start = bisect_left(ordered, fork)
        end = bisect_left(ordered, True, start, key=lambda it: not it.startswith(fork))
        first, last = int(numbers[start:end].min()), int(numbers[start:end].max())
        if first < last and room[first : last + 1].min() >= added:
            room[first : last + 1] -= added
            children[opening := Opening(fork, first, last)] = []
            if path:
                children[path[-1]].append(opening)
            path.append(opening)
    # One pass serves both an opening and its only extension, if they last equally long.
    return [one for one, own in children.items() if [it[1:] for it in own] != [one[1:]]]
