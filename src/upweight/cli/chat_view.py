"""`chat` on a terminal or in a pipe. Answers go to standard output, and all else to errors."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from rich.console import Console
from rich.live import Live
from rich.segment import Segment, Segments
from rich.table import Column, Table
from rich.text import Text

from upweight.commands.chat import Conversation
from upweight.errors import UserError
from upweight.runtime.terminal import printable

_YOU = "You: "
_SIDES = ("Before", "After")

log = logging.getLogger(__name__)


def converse(conversations: Sequence[Conversation]) -> None:
    """Answer each line of the input, until it ends."""
    out, is_typed = Console(), _is_typed()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and a history)
        log.info("/new starts over, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    for line in _lines(f"\n{_YOU}" if is_typed else ""):
        if line.strip() == "/exit":
            return
        if line.strip() == "/new":
            for conversation in conversations:
                conversation.restart()
            continue
        if not is_typed and (out.is_terminal or len(conversations) > 1):
            _write(out, f"{_YOU}{line}\n")
        try:
            show = _in_columns if out.is_terminal and len(conversations) > 1 else _in_turn
            for cut in dict.fromkeys(show(out, conversations, line)):
                log.warning(cut)
        except KeyboardInterrupt:
            if not is_typed:
                raise
            log.info("Stopped. An answer that did not end is forgotten, with its message.")


def _is_typed() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _lines(prompt: str) -> Iterator[str]:
    while True:
        try:
            line = input(prompt).encode().decode("utf-8-sig").removesuffix("\r")
        except EOFError:
            return
        except UnicodeError:
            raise UserError("The input is not UTF-8 text. Convert it, as iconv does.") from None
        if line.strip():
            yield line


def _in_turn(out: Console, conversations: Sequence[Conversation], line: str) -> list[str]:
    shown, cuts = "", []

    def show(text: str) -> None:
        nonlocal shown
        if new := text.lstrip()[len(shown) :]:
            _write(out, new)
            shown += new

    for side, conversation in zip(_SIDES, conversations, strict=False):
        shown = ""
        _write(out, f"{side}: " if len(conversations) > 1 else "")
        try:
            cuts += conversation.answer(line, show)
        finally:
            _write(out, "\n")
    return cuts


def _in_columns(out: Console, conversations: Sequence[Conversation], line: str) -> list[str]:
    answers, cuts = dict.fromkeys(_SIDES, ""), []

    def table() -> Table:
        columns = (Column(side, ratio=1, overflow="fold") for side in _SIDES)
        both = Table(*columns, expand=True)
        both.add_row(*(Text(printable(text.strip())) for text in answers.values()))
        return both

    with Live(console=out, get_renderable=table, refresh_per_second=10):
        for side, conversation in zip(_SIDES, conversations, strict=True):
            cuts += conversation.answer(line, partial(answers.__setitem__, side))
    return cuts


def _write(out: Console, text: str) -> None:
    """As it is: not wrapped, and not read as markup. The console ends quietly on a closed pipe."""
    out.print(Segments([Segment(printable(text))]), crop=False)
