"""Cutting a text into sentences, by rules that need no model and take linear time."""

import re
from collections.abc import Iterator

Span = tuple[int, int]

_LABEL = re.compile(r"\s*Solution:")
_BREAK = re.compile(
    r"[\n\r\v\f\x85\u2028\u2029]|<\|endoftext\|>|<EOU>"
    # ScienceQA spells a newline as backslash-n. LaTeX's commands and a drive's folders are none.
    r"|(?<!\b[A-Z]:)\\n(?!(?:e|eq|eg|u|i|ot|otin|abla|leq|geq|mid)(?![a-z]))"
    # T5 has no token for the backslash, so it writes an unknown one there, or nothing.
    r"|(?<=[.!?:])<unk> ?n|<unk> ?n(?![a-z])|(?<=[.!?])n(?=[A-Z])"
)
_UNSPACED = "。｡！？؟۔।॥։።။"  # noqa: RUF001
"""These end a sentence even where no space follows."""
_CLOSERS = re.escape("\"'”’»›)]}*_」』）】》")  # noqa: RUF001
_ENDING = re.compile(
    rf"(?P<marks>(?:[.!?…{_UNSPACED}]|(?<=\.) \.(?!\w))+)(?P<closers>[{_CLOSERS}]*)"
)
_NEXT_WORD = re.compile(r"""\s*["'“‘«(\[*_]{0,3}(\w{0,16})(\.?)""")  # noqa: RUF001
_LAST_WORDS = re.compile(r"(?:(\S+) )?[^\w\s]*([\w.]*)$")
_LIST_MARKER = re.compile(
    r"\s*[#*(]{0,4} ?(?:(?:Step )?\d{1,3}(?:\.\d{1,3}){0,3}|[A-Za-z]|[ivx]{2,4}|[IVX]{2,4})"
)
_DOTTED = re.compile(r"(?:[^\W\d]{1,2}\.)+[^\W\d]")
_CJK = re.compile(r"[\u3001-\u30ff\u3400-\u9fff]")
_LOOKBACK = 32


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NEVER_LAST = _words("Mr Mrs Ms Dr Prof Rev Gen Gov Sen Capt Lt Sgt Mt mr mrs dr e.g i.e E.g vs cf")
_BEFORE_NUMBER = _words(
    "No Nos Fig fig Figs Eq eq Vol vol Ch Sec p pp ca approx "
    "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec"
)
_SOMETIMES_LAST = _words("St Ave Blvd Jr Sr Inc Ltd Co Corp Dept etc al approx ft lb lbs oz sq")
_LETTERED = _words(
    "sample pair option choice answer solution object point figure group type plan vitamin is"
)
_OPENERS = _words(
    "A An The This That These Those There It Its I We You He She They His Her Their Our My Your "
    "So But And Or Yet Then Thus Therefore However Because Since If When While As In On At For "
    "To By With From Each Both All Some No Not Now Next First Finally What Which Who Why How Look"
)


def sentence_spans(text: str) -> list[Span]:
    """Where each sentence starts and ends, without the whitespace around it.

    A line's end closes a sentence, and so does the text's. A leading `Solution:` is in none.
    """
    spans: list[Span] = []
    has_word = False
    for start, end in _pieces(text):
        piece = text[start:end]
        if not piece.strip():
            continue
        start, end = end - len(piece.lstrip()), start + len(piece.rstrip())
        is_wordy = any(map(str.isalnum, piece))
        if spans and not (has_word and is_wordy):  # Stray punctuation joins its neighbour.
            start = spans.pop()[0]
        spans.append((start, end))
        has_word |= is_wordy
    return spans


def split_sentences(text: str) -> list[str]:
    return [text[start:end] for start, end in sentence_spans(text)]


def _pieces(text: str) -> Iterator[Span]:
    start = label.end() if (label := _LABEL.match(text)) else 0
    breaks = [found.span() for found in _BREAK.finditer(text, start)]
    for line_end, next_line in [*breaks, (len(text), len(text))]:
        may_be_marker = True
        for ending in _ENDING.finditer(text, start, line_end):
            is_marker = may_be_marker and _LIST_MARKER.fullmatch(text, start, ending.start())
            may_be_marker = False
            if not (is_marker and ending["marks"] == ".") and _ends_sentence(text, ending):
                yield start, ending.end()
                start, may_be_marker = ending.end(), True
        yield start, line_end
        start = next_line


def _ends_sentence(text: str, ending: re.Match[str]) -> bool:
    marks, following = ending["marks"], text[ending.end() : ending.end() + 1]
    if marks[-1] in _UNSPACED:
        return not (ending["closers"] and following in ("と", "っ"))  # Japanese quotes run on.
    if not following.isspace():
        return marks[-1] in "!?" and bool(_CJK.match(following))
    upcoming = _NEXT_WORD.match(text, ending.end())
    assert upcoming
    if ending["closers"] or marks[-1] == "…" or marks.count(".") > 1:
        return not upcoming[1][:1].islower()
    before = text[max(ending.start() - _LOOKBACK, 0) : ending.start()].replace("\\n", " ")
    return marks != "." or _is_full_stop(before, upcoming[1], dotted=bool(upcoming[2]))


def _is_full_stop(before: str, next_word: str, dotted: bool) -> bool:
    """Whether a period between these ends a sentence. `dotted`: another follows the next word."""
    last = _LAST_WORDS.search(before)
    assert last
    previous, word = last[1] or "", last[2]
    if word in _NEVER_LAST or (word in _BEFORE_NUMBER and next_word[:1].isdigit()):
        return False
    if word == "in" and previous[-1:].isdigit():  # inches
        return not next_word[:1].islower()
    if word == "1" and previous.endswith(":"):  # A list opens within the line.
        return False
    if len(word) == 1 and word.isupper() and before[-2:-1] in ' ("':
        is_letter = previous.lower().rstrip(":") in _LETTERED or previous[-1:].isdigit()
        if is_letter and not (dotted and len(next_word) == 1):
            return not next_word[:1].islower()
    elif word not in _SOMETIMES_LAST and not _DOTTED.fullmatch(word):
        return True
    return next_word in _OPENERS and not (dotted and len(next_word) == 1)
