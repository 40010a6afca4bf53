"""Finding a stop string in an answer as it grows, without decoding all of it at each token."""

from collections.abc import Callable, Sequence

from upweight.engine.base import Ids

_CHARACTER_BYTES = 4
_GARBLED = "\N{REPLACEMENT CHARACTER}"


def has_stop_string(decode: Callable[[Ids], str], stop: Sequence[str], ids: Ids, new: int) -> bool:
    """Whether the text of `ids` holds one, given that without the last `new` it held none."""
    longest = max(len(string.encode(errors="replace")) for string in stop)
    ending = _ending(decode, ids, len(ids) - new, longest + _CHARACTER_BYTES)
    found = [string for string in stop if string in ending]
    # An ending may begin otherwise than it reads within the whole text, so that decides.
    return any(string in decode(ids) for string in found)


def _ending(decode: Callable[[Ids], str], ids: Ids, place: int, characters: int) -> str:
    """The text from at least so many characters before the token at `place`."""
    count = characters
    while count < place and len(decode(ids[place - count : place])) < characters:
        count *= 2  # Some tokens have no text.
    start = max(place - count, 0)
    # From within a character, sentencepiece would garble all the byte tokens that follow it.
    for first in range(start, max(start - _CHARACTER_BYTES, -1), -1):
        if not (text := decode(ids[first:])).startswith(_GARBLED):
            break
    return text
