"""Putting off Ctrl-C and SIGTERM until the run can be saved, but never for users' code."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from upweight.errors import UserError
from upweight.runtime import processes


class Interrupted(UserError):
    """A signal stopped users' code. As a UserError it reaches every process, so all can save."""


@dataclass
class _Signals:
    """What the handler shares with the code that it interrupts."""

    received: bool = False
    main_is_interruptible: bool = False


_signals = [_Signals()]
"""A stack, with the innermost run's state last."""


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Yield a test of whether any process has had a signal. A second Ctrl-C stops at once."""
    is_launched = processes.count() > 1  # Under torchrun, one Ctrl-C arrives twice.

    def receive(number: int, _: object) -> None:
        is_second = own.received and number == signal.SIGINT and not is_launched
        own.received = True
        if is_second or own.main_is_interruptible:
            raise KeyboardInterrupt

    own, numbers = _Signals(), (signal.SIGINT, signal.SIGTERM) if is_main_thread() else ()
    previous = {number: signal.signal(number, receive) for number in numbers}
    if previous:
        _signals.append(own)
    try:
        yield lambda: any(processes.gather(own.received))
    except Interrupted:
        raise KeyboardInterrupt from None
    finally:
        if previous:
            _signals.pop()
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def interruptible() -> Iterator[Callable[[], None]]:
    """For work that may never end. Within it, a deferred signal raises `Interrupted`.

    Python handles signals only in the main thread, so any other must call the yielded check.
    """
    signals, is_main = _signals[-1], is_main_thread()

    def check() -> None:
        if signals.received:
            raise Interrupted("The run was interrupted.")

    try:
        if is_main:
            signals.main_is_interruptible = True
        check()
        yield check
        check()  # The work may have caught the interrupt, and made up a result.
    except KeyboardInterrupt:
        check()
        raise
    finally:
        if is_main:
            signals.main_is_interruptible = False


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """By default SIGTERM ends Python at once, and nothing is cleaned up."""
    if not is_main_thread() or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
