"""Shortening what tools and environments say. The start and the end are kept."""

from upweight.data.tokenizing.codec import TextCodec

MARK = "\n[... shortened ...]\n"
_CHARACTERS_PER_TOKEN = 16
"""Far above the average of any real text."""


def clipped(text: str, tokens: int) -> str:
    """A rough cut by characters, far above `tokens`, so that a huge text is never tokenized."""
    return _cut(text, tokens * _CHARACTERS_PER_TOKEN + len(MARK), MARK)


def shortened(text: str, tokens: int, codec: TextCodec) -> str:
    """In at most `tokens` tokens. The mark is left out where it would leave no room for text."""

    def count(part: str) -> int:
        return len(codec.encode_after([""], [part])[0])

    kept = clipped(text, tokens)
    if len(kept.encode()) < tokens:  # A token is at least a byte.
        return kept
    mark = MARK if count(MARK) < tokens else ""
    while kept and (length := count(kept)) > tokens:
        kept = _cut(text, len(kept) * tokens // length, mark)
    return kept


def _cut(text: str, characters: int, mark: str) -> str:
    if len(text) <= characters:
        return text
    if not mark or characters < len(mark):
        return text[:characters]
    tail = (characters - len(mark)) // 2
    return text[: characters - len(mark) - tail] + mark + text[len(text) - tail :]
