"""Cutting groups into forward passes of a bounded size."""

from collections.abc import Callable, Sequence
from itertools import groupby

from upweight.data.records import Group


def prompt_of(group: Group) -> tuple[int, ...]:
    return tuple(group.prompt)


def distinct_tokens(same_prompt: Sequence[Group]) -> int:
    """The tokens in groups that share one prompt, counting that prompt once."""
    completions = (completion for group in same_prompt for completion in group.completions)
    return len(same_prompt[0].prompt) + sum(map(len, completions))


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
