"""Text for the terminal: users' text made safe to show, and counts."""

import re

# Control characters can move the cursor or recolour the screen, direction overrides reorder
# what follows them, and lone surrogates cannot be encoded at all.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, encoding: str = "utf-8") -> str:
    r"""`text` with its control characters spelled out, as in `\x1b`. Newlines and tabs stay.

    So are characters that `encoding` lacks.
    """
    safe = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
    return safe.encode(encoding, "backslashreplace").decode(encoding)


def without_middle(text: str, kept: int) -> str:
    """A long text's first and last `kept` characters."""
    if len(text) <= 3 * kept:
        return text
    return f"{text[:kept]} ... {counted(len(text) - 2 * kept, 'character')} ... {text[-kept:]}"


def counted(count: float, noun: str, plural: str | None = None) -> str:
    """As in "1 update" and "1,200 updates". `plural` is for a noun that does not just add an s."""
    number = f"{count:,g}" if count % 1 else f"{int(count):,}"
    return f"{number} {inflected(count, noun, plural or f'{noun}s')}"


def inflected(count: float, singular: str, plural: str) -> str:
    """The words that agree with a count, such as "is" or "are"."""
    return singular if count == 1 else plural
