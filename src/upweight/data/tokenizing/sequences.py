"""A group as the flat sequences that the model reads, for people and programs to look at."""

from collections.abc import Iterator
from dataclasses import dataclass

from upweight.data.records import Group


@dataclass(frozen=True)
class TokenSequence:
    """One pass of the model: token ids, and for each whether the loss is taken on it.

    For an encoder-decoder model, the tokens before the first trained one go to the encoder.
    """

    ids: list[int]
    loss_mask: list[bool]


def sequences_of(group: Group) -> Iterator[TokenSequence]:
    """Those of each completion in turn, or the prompt alone where there is no completion."""
    if not group.completions:
        yield TokenSequence(list(group.prompt), [False] * len(group.prompt))
    for answer in group.split():
        for one in answer.sequences():
            ids = [*one.prompt, *one.completions[0]]
            yield TokenSequence(ids, [False] * len(one.prompt) + one.loss_mask)
