"""Token ids in a tenth of the memory that lists of Python integers take."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

from upweight.data.records import Group

Item = TypeVar("Item")


class OnDemand(Sequence[Item]):
    """A sequence whose items are made each time that they are read, and never kept."""

    def __init__(self, keys: Sequence[int], make: Callable[[int], Item]) -> None:
        self._keys, self._make = keys, make

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Item]:
        return map(self._make, self._keys)

    def __getitem__(self, index: Any) -> Any:
        found = self._keys[index]
        return OnDemand(found, self._make) if isinstance(index, slice) else self._make(found)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def joined(first: Sequence[Item], second: Sequence[Item]) -> Sequence[Item]:
    count = len(first)
    return OnDemand(
        range(count + len(second)), lambda i: first[i] if i < count else second[i - count]
    )


class GroupStore:
    """Groups laid end to end in one array."""

    def __init__(self) -> None:
        self._ids = array("i")
        self._text_starts = array("q", [0])  # in ids
        self._group_starts = array("q", [0])  # in texts
        # Few groups have masks, and a mask has few runs, so only their lengths are kept.
        self._masks: dict[int, tuple[tuple[int, ...], ...]] = {}
        self._restarts: dict[int, tuple[tuple[int, ...], ...]] = {}

    def add(self, group: Group) -> None:
        index = len(self._group_starts) - 1
        if group.loss_masks:
            self._masks[index] = tuple(map(_run_lengths, group.loss_masks))
        if group.restarts:
            self._restarts[index] = tuple(map(tuple, group.restarts))
        for text in (group.prompt, *group.completions):
            try:
                self._ids.fromlist(list(text))
            except OverflowError:  # a picture's ids need 64 bits
                self._ids = array("q", self._ids)
                self._ids.extend(text)
            self._text_starts.append(len(self._ids))
        self._group_starts.append(len(self._text_starts) - 1)

    @property
    def groups(self) -> Sequence[Group]:
        return OnDemand(range(len(self._group_starts) - 1), self._group)

    def _group(self, index: int) -> Group:
        first, end = self._group_starts[index : index + 2]
        completions = OnDemand(range(first + 1, end), self._text)
        if not (runs := self._masks.get(index)):
            return Group(self._text(first), completions)
        masks = OnDemand(range(len(runs)), lambda place: _mask(runs[place]))
        restarts = list(map(list, self._restarts.get(index, ()))) or None
        return Group(self._text(first), completions, masks, restarts)

    def _text(self, index: int) -> list[int]:
        return self._ids[self._text_starts[index] : self._text_starts[index + 1]].tolist()


def _run_lengths(mask: Sequence[bool]) -> tuple[int, ...]:
    """The mask's run-length encoding, which begins with a run of trained tokens."""
    first, *rest = (len(list(run)) for _, run in groupby([True, *mask]))
    return first - 1, *rest


def _mask(run_lengths: Sequence[int]) -> list[bool]:
    return [place % 2 == 0 for place, length in enumerate(run_lengths) for _ in range(length)]
