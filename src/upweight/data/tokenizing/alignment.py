"""Finding the tokens at which an answer's sentences end, with any tokenizer."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from os.path import commonprefix

from upweight.data.records import Example
from upweight.data.tokenizing.codec import TextCodec

_CHARACTER_BYTES = 4


def last_tokens(
    decode: Callable[[Sequence[int]], str], ids: Sequence[int], ends: Sequence[int]
) -> list[int]:
    """For each offset into `decode(ids)`, the place of the token that completes the text up to it.

    Sampled ids need not be those that encoding their text would give, so this only decodes.
    """
    text = decode(ids) if ends else ""

    @cache
    def written(place: int) -> int:
        # Half a character decodes as junk, which in sentencepiece spoils the bytes before it too.
        longest = 0
        for count in range(place + 1, max(place + 1 - _CHARACTER_BYTES, 0), -1):
            so_far = decode(ids[:count])
            if text.startswith(so_far):
                return max(longest, len(so_far))
            longest = max(longest, len(commonprefix([so_far, text])))  # noqa: RUF071
        return longest

    return [bisect_left(range(len(ids) - 1), end, key=written) for end in ends]


def sentence_lengths(
    codec: TextCodec, example: Example, text: str, ids: Sequence[int], ends: Sequence[int]
) -> list[int]:
    """How many of a logged answer's `ids` fall to each sentence, given where those end in `text`.

    The last sentence takes the end token, and one past the token limit takes none.
    """
    # Decoding may not give the text back, so each offset makes the same round trip.
    decoded = [len(codec.decode(codec.completion_ids(example, text[:end]))) for end in ends[:-1]]
    reached = accumulate((place + 1 for place in last_tokens(codec.decode, ids, decoded)), max)
    return [stop - start for start, stop in pairwise([0, *reached, len(ids)])]
