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

    The first sentence takes what comes before the text, such as reasoning or earlier turns. The
    last takes the end token, and one past the token limit takes none.
    """
    # Decoding may not give the text back, so each offset makes the same round trip.
    beginnings = [codec.decode(codec.completion_ids(example, text[:end])) for end in ends]
    if codec.is_chat(example):
        offsets = _found_in(codec.decode(ids), beginnings)
    else:
        offsets = list(map(len, beginnings))
    reached = accumulate((place + 1 for place in last_tokens(codec.decode, ids, offsets[:-1])), max)
    return [stop - start for start, stop in pairwise([0, *reached, len(ids)])]


def _found_in(whole: str, beginnings: Sequence[str]) -> list[int]:
    """Where each sentence ends in a chat's decoded answer, which may hold more than its text.

    The search runs backwards, since the text comes last. A sentence that was cut off ends it all.
    """
    if beginnings[-1].strip().startswith(whole.strip()):  # It holds nothing more, as is usual.
        return [len(whole) - len(whole.lstrip()) + len(text.lstrip()) for text in beginnings]
    sentences = [longer[len(shorter) :].strip() for shorter, longer in pairwise(["", *beginnings])]
    offsets, start = [], len(whole)
    for sentence in reversed(sentences):
        found = whole.rfind(sentence, 0, start)
        offsets.append(start if found < 0 else found + len(sentence))
        start = start if found < 0 else found
    return offsets[::-1]
