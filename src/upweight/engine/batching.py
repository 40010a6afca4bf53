"""Cutting groups into forward passes of a bounded size."""

from bisect import insort
from collections.abc import Callable, Sequence
from itertools import groupby

from upweight.data.records import Group
from upweight.engine.tree import Tokens, inputs_of, length, nearest, tree_size

_READS_PER_TOKEN = 32
"""A sequence's attention copies the keys that it shares, so this many count as a new token."""


def prompt_of(group: Group) -> tuple[int, ...]:
    return tuple(group.prompt)


def bundle_of(group: Group) -> tuple[int, ...]:
    """Groups of one bundle go to one process. A BOS alone is no prompt that is worth sharing."""
    is_bare = len(group.prompt) <= 1 and group.completions
    return (*group.prompt, *group.completions[0]) if is_bare else prompt_of(group)


def distinct_tokens(groups: Sequence[Group]) -> int:
    """The tokens that a model reads of these groups, counting each shared prefix once."""
    return tree_size(inputs_of(groups))


def share_prompts(groups: Sequence[Group]) -> list[Group]:
    """Merge adjacent groups that have the same prompt, and drop their loss masks."""
    sequences = (sequence for group in groups for sequence in group.sequences())
    return [
        Group(prompt, [completion for group in same for completion in group.completions])
        for prompt, same in groupby(sequences, key=prompt_of)
    ]


def micro_batches(
    groups: Sequence[Group], cost: Callable[[Sequence[Group]], int], budget: int
) -> list[list[int]]:
    """Indices of `groups`, in batches that cost at most `budget` (or hold a single group).

    Similar lengths go together, and groups with one prompt are separated only if they must be.
    """

    def fits(indices: list[int]) -> bool:
        return cost(share_prompts([groups[i] for i in indices])) <= budget

    def prompt_order(index: int) -> tuple[int, tuple[int, ...]]:
        return -len(groups[index].prompt), prompt_of(groups[index])

    batches: list[list[int]] = []
    for _, same in groupby(sorted(range(len(groups)), key=prompt_order), key=prompt_order):
        same_prompt = list(same)
        for piece in [same_prompt] if fits(same_prompt) else [[index] for index in same_prompt]:
            if batches and fits(batches[-1] + piece):
                batches[-1] += piece
            else:
                batches.append(piece)
    return batches


def tree_batches(groups: Sequence[Group], budget: int, borrows: bool) -> list[list[int]]:
    """Batches for packed rows, in which neighbours in the prefix tree go together.

    If a batch `borrows` what it shares with earlier ones from their trunks, that is not counted.
    """
    inputs, seen = [inputs_of([group]) for group in groups], list[Tokens]()

    def add(index: int) -> int:
        new = 0
        for tokens in inputs[index]:
            new += length(tokens) - nearest(seen, tokens)[0]
            insort(seen, tokens)
        read = sum(map(length, inputs[index]))
        return max(new, sum(groups[index].loss_mask), read // _READS_PER_TOKEN, 1)

    batches: list[list[int]] = []
    room = 0
    for index in sorted(range(len(groups)), key=inputs.__getitem__):
        if (cost := add(index)) > room:
            batches.append([])
            room = budget
            if not borrows:
                seen.clear()
                cost = add(index)
        batches[-1].append(index)
        room -= cost
    return batches
