"""Putting off Ctrl-C and SIGTERM until the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second one stops the run at once."""
    asked = threading.Event()

    def ask(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    signals = (signal.SIGINT, signal.SIGTERM)
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, ask) for number in signals if in_main_thread}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
