"""Messages, and progress bars with the time left, which show only on a terminal."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from rich.console import Console

from upweight.runtime.terminal import printable

console = Console(markup=False, highlight=False, emoji=False)
_bar: ContextVar[tuple[str, Callable[[int], None]] | None] = ContextVar("bar", default=None)


def is_live() -> bool:
    """Whether progress is wanted, and there is a terminal that can redraw it."""
    return console.is_interactive and logging.getLogger("upweight").isEnabledFor(logging.INFO)


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar by a count.

    Inside another bar with the same label, it advances that bar.
    """
    if (outer := _bar.get()) and outer[0] == label:
        yield outer[1]
        return
    from rich.progress import MofNCompleteColumn, Progress  # too slow for `upweight --help`

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not is_live()) as bars:
        task = bars.add_task(label, total=total, completed=done)
        advance = partial(bars.advance, task)
        restore = _bar.set((label, advance))
        try:
            yield advance
        finally:
            _bar.reset(restore)


class _ConsoleHandler(logging.Handler):
    """Prints log messages above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(self.format(record), console.encoding)
        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {text}", style="yellow", soft_wrap=True)
        else:
            console.print(text, soft_wrap=True)


class _Recorder(logging.Handler):
    """Keeps log messages in a list."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(printable(self.format(record)) + "\n")


@contextmanager
def recorded_messages() -> Iterator[list[str]]:
    """Yield a list that collects what upweight logs, for a log file that cannot be opened yet."""
    logger, recorder = logging.getLogger("upweight"), _Recorder()
    logger.addHandler(recorder)
    try:
        yield recorder.lines
    finally:
        logger.removeHandler(recorder)


def show_messages() -> None:
    """Print what upweight logs, unless the program has set up logging itself."""
    logger = logging.getLogger("upweight")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_ConsoleHandler())
