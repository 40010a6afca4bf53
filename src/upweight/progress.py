"""Progress bars with the time left. They show only on a terminal."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar by a count."""
    shown = console.is_terminal and logging.getLogger("upweight").isEnabledFor(logging.INFO)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not shown) as bars:
        task = bars.add_task(label, total=total, completed=done)
        yield lambda count: bars.advance(task, count)
