"""Putting off Ctrl-C and SIGTERM until the run can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from upweight.runtime import processes


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Yield a test of whether any process has had a signal. A second Ctrl-C stops at once."""
    asked = threading.Event()
    patient = processes.count() > 1  # torchrun passes on a Ctrl-C that its processes also get.

    def ask(number: int, _: object) -> None:
        if asked.is_set() and number == signal.SIGINT and not patient:
            raise KeyboardInterrupt
        asked.set()

    signals = (signal.SIGINT, signal.SIGTERM)
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, ask) for number in signals if in_main_thread}
    try:
        yield lambda: any(processes.gather(asked.is_set()))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
