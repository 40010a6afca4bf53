"""Work in other threads."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from upweight.runtime import processes

Result = TypeVar("Result")


class Worker:
    """Does jobs in the background, in the order given. All processes must give it the same ones.

    Unlike an executor's, its threads do not hold up the exit after a second Ctrl-C.
    """

    def __init__(self) -> None:
        self._world = processes.with_own_channel()
        self._last: list[Future[Any]] = []

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        earlier, future = self._last, Future[Result]()

        def run() -> None:
            wait(earlier)
            try:
                processes.use_own_device()
                with processes.acting_in(self._world):
                    future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="upweight-background", daemon=True).start()
        self._last = [future]
        return future

    def wait(self) -> None:
        """Wait until every job has ended. A job's error stays in its future."""
        wait(self._last)


def run_async(work: Coroutine[Any, Any, Result]) -> Result:
    """Run it in a thread of its own, since the caller's may be running an event loop already."""
    with ThreadPoolExecutor(1) as thread:
        loop = asyncio.new_event_loop()
        task = loop.create_task(work)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # Ctrl-C does not wait for stalled calls.
            thread.submit(loop.run_until_complete, loop.shutdown_asyncgens())
            thread.submit(loop.close)
