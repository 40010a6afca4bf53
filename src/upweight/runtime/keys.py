"""Keys from the environment, and keeping them out of what is printed or stored."""

import base64
import os
import re
from functools import lru_cache

from upweight.errors import UserError

MASK = "***"
_KEY_NAME = re.compile(r"UPWEIGHT_(JUDGE|REFERENCE)_KEY\w*|\w+_API_KEY|HF_TOKEN")
_OPENAI_IDS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_SHORTEST_KEY = 8
"""A shorter one is a placeholder such as EMPTY, and may be an ordinary word."""
_FRAGMENT = 10
"""This many consecutive characters of a key are masked, since servers may quote only a part."""
_CHARACTER = re.compile(
    r"(?:%(?:25)*|\\+(?:u00|x)|&(?:amp;)*#x0*)(?P<hex>[0-7][0-9a-f])"
    r"|&(?:amp;)*#0*(?P<decimal>\d\d\d?);|&(?:amp;)*[a-z]+;|\\+[nrt]|\\+|(?P<plain>[a-z0-9 ])",
    re.IGNORECASE | re.ASCII,
)
"""One character, as it is or as a URL, JSON or HTML escapes it, once or several times."""


def key_in(variable: str) -> str:
    """Empty if it is not set."""
    return _sendable(os.environ.get(variable, ""), variable)


def openai_headers() -> dict[str, str]:
    """What OpenAI's own client would send beside the key."""
    headers = {header: key for header, name in _OPENAI_IDS.items() if (key := key_in(name))}
    return headers | {
        _sendable(name, "OPENAI_CUSTOM_HEADERS"): _sendable(value, "OPENAI_CUSTOM_HEADERS")
        for name, value in _custom_headers()
    }


def holds_key(text: str) -> bool:
    return _masked(text, _keys()) != text


def redacted(text: str) -> str:
    """`text` without the keys and OpenAI's headers, whole or in part, escaped or encoded."""
    ids = (os.environ.get(name, "") for name in _OPENAI_IDS.values())
    return _masked(text, (*_keys(), *ids, *(value for _, value in _custom_headers())))


def _keys() -> tuple[str, ...]:
    return tuple(value for name, value in os.environ.items() if _KEY_NAME.fullmatch(name))


def _custom_headers() -> list[tuple[str, str]]:
    return re.findall(r"(.+?):(.*)", os.environ.get("OPENAI_CUSTOM_HEADERS", ""))


def _sendable(value: str, variable: str) -> str:
    if not ((value := value.strip()).isascii() and value.isprintable()):
        raise UserError(f"{variable} holds characters that are not printable ASCII. Set it again.")
    return value


def _masked(text: str, secrets: tuple[str, ...]) -> str:
    if not (fragments := _fragments(secrets)):
        return text
    letters, spans = _letters(text)
    kept, end = [], -1
    for found in fragments.finditer(letters):
        first, last = spans[found.start(1)], spans[found.end(1) - 1]
        if first[0] > end:
            kept += [text[max(end, 0) : first[0]], MASK]
        end = max(end, last[1])
    return "".join(kept) + text[max(end, 0) :]


@lru_cache(maxsize=4)
def _fragments(secrets: tuple[str, ...]) -> re.Pattern[str] | None:
    """Matches wherever a fragment of any spelling begins, also inside another."""
    found = set()
    for secret in map(str.strip, secrets):
        for spelling in _spellings(secret) if len(secret) >= _SHORTEST_KEY else ():
            starts = range(max(len(spelling) - _FRAGMENT, 0) + 1)
            found |= {spelling[start : start + _FRAGMENT] for start in starts}
    return re.compile(f"(?=({'|'.join(found - {''})}))") if any(found) else None


def _spellings(secret: str) -> set[str]:
    raw = os.fsencode(secret)
    # Base64 works on groups of three bytes, and the secret may begin anywhere in a group.
    groups = (raw[skip:][: (len(raw) - skip) // 3 * 3] for skip in range(3))
    forms = [secret, raw.hex(), *(base64.b64encode(group).decode() for group in groups)]
    # The secret itself may hold what looks like an escape.
    unescaped = re.sub(r"[^a-z0-9]", "", secret.lower())
    return {unescaped, *(_letters(form)[0] for form in forms)}


def _letters(text: str) -> tuple[str, list[tuple[int, int]]]:
    """A text's letters, digits and spaces, unescaped and in lower case, and where each stands."""
    letters, spans = [], []
    for match in _CHARACTER.finditer(text):
        letter = match["plain"] or chr(int(match["hex"] or "0", 16) or int(match["decimal"] or 0))
        if letter == " " or (letter.isascii() and letter.isalnum()):
            letters.append(letter.lower())
            spans.append(match.span())
    return "".join(letters), spans
