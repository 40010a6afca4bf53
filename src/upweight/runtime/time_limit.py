"""A time limit for a call that has to stay in the main thread."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from upweight.runtime.interrupts import is_main_thread

_REPEAT_SECONDS = 1.0


class Overdue(BaseException):
    """Raised within the late call. Not an Exception, so that the call does not catch it."""


def can_limit_time() -> bool:
    """Only the main thread gets signals, and Windows has no timers that send them."""
    return is_main_thread() and hasattr(signal, "setitimer")


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """SIGALRM is left to the call, since checkers often use it for limits of their own."""
    deadline, ended, thread = time.monotonic() + seconds, threading.Event(), threading.get_ident()

    def receive(*_: object) -> None:
        if not ended.is_set() and time.monotonic() >= deadline:
            raise Overdue

    def watch() -> None:
        while not ended.wait(max(deadline - time.monotonic(), 0) or _REPEAT_SECONDS):
            signal.pthread_kill(thread, signal.SIGVTALRM)

    watcher = threading.Thread(target=watch, name="upweight-limit", daemon=True)
    previous = signal.signal(signal.SIGVTALRM, receive)
    try:
        watcher.start()
        # A regular expression can hold the GIL and starve the watcher, but it uses CPU time.
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
        yield
    finally:
        ended.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)
