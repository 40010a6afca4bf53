"""Several servers as one: sharing the load, retrying, and taking back a server that returns."""

import asyncio
import logging
import operator
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

from tenacity import (
    AsyncRetrying,
    RetryError,
    retry_if_result,
    stop_after_attempt,
    wait_exponential,
)

from upweight.errors import UserError
from upweight.runtime.background import run_async
from upweight.runtime.keys import redacted
from upweight.runtime.terminal import counted
from upweight.sampling.vllm.server import Json, ServedWeights, Unavailable, VLLMServer
from upweight.settings.serving import GeneratorSettings

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 30.0

Result = TypeVar("Result")
Reader = Callable[[Json], Result]

log = logging.getLogger(__name__)


class ServerPool:
    """Servers that all hold the same weights, for one caller at a time.

    One that fails is left out until the next `hold`, or until no other is left.
    """

    def __init__(self, urls: Sequence[str], settings: GeneratorSettings) -> None:
        self.servers = [VLLMServer(url, settings.server_timeout) for url in urls]
        self.returned: set[str] = set()
        """The URLs of those that have come back after a failure. The caller may clear it."""
        self._settings = settings
        self._weights: ServedWeights | None = None
        self._failures: dict[VLLMServer, Unavailable] = {}

    @property
    def up(self) -> list[VLLMServer]:
        return [server for server in self.servers if server not in self._failures]

    def require_reachable(self) -> None:
        """Without retries, since at the start a silent server is most likely a wrong URL."""
        try:
            self._run(lambda: _together([server.hold(None) for server in self.servers]))
        except Unavailable as failure:
            raise UserError(
                f"{failure} Check the URL, or start it with `upweight serve` and wait until it "
                "is ready."
            ) from None

    def hold(self, weights: ServedWeights | None) -> None:
        """Send the weights to every server that answers, and to the others when they do."""
        self._weights = weights
        self._run(self._send_weights)

    def release(self) -> None:
        """Take the weights off the servers, as far as they still answer."""
        if weights := self._weights:
            self._weights = None

            async def release(server: VLLMServer) -> None:
                with suppress(Unavailable, UserError):
                    await server.release(weights)

            self._run(lambda: _together([release(server) for server in self.up]))

    def ask(
        self,
        route: str,
        bodies: Sequence[Json],
        read: Reader[Result],
        advance: Callable[[int], None] = lambda _: None,
        only: VLLMServer | None = None,
    ) -> list[Result]:
        """`read` of each body's reply. With `only`, its failure is raised and not retried."""
        results: dict[int, Result] = {}
        waiting = list(reversed(range(len(bodies))))

        async def work(server: VLLMServer) -> None:
            while waiting and server not in self._failures:
                index = waiting.pop()
                try:
                    results[index] = _read(server, read, await server.ask(route, bodies[index]))
                    advance(1)
                except Unavailable as failure:
                    waiting.append(index)
                    self._fail(server, failure)

        async def made_progress() -> bool:
            before = len(results)
            if not (self.up or only):
                await self._send_weights()
            turns = range(min(self._settings.server_concurrency, len(waiting)))
            await _together([work(s) for _ in turns for s in ([only] if only else self.up)])
            return len(results) > before or bool(self.up)

        async def confirm(server: VLLMServer) -> None:
            with suppress(Unavailable):  # Replies from before it went down are still valid.
                await server.require_version(self._weights)

        async def ask_all() -> None:
            while waiting:
                if only in self._failures:
                    raise self._failures[only]
                await (made_progress() if only else self._until(made_progress))
            await _together([confirm(server) for server in ([only] if only else self.up)])

        self._run(ask_all)
        return [results[index] for index in range(len(bodies))]

    async def _send_weights(self) -> None:
        async def hold(server: VLLMServer) -> None:
            try:
                await server.hold(self._weights)
            except Unavailable as failure:
                self._fail(server, failure)
                return
            if self._failures.pop(server, None):
                log.info("The server at %s is back, and has the present weights.", server.url)
                self.returned.add(server.url)

        await _together([hold(server) for server in self.servers])

    def _fail(self, server: VLLMServer, failure: Unavailable) -> None:
        if server not in self._failures:
            log.warning("%s It will be tried again.", failure)
        self._failures[server] = failure

    async def _until(self, succeeds: Callable[[], Awaitable[bool]]) -> None:
        tries = self._settings.server_retries + 1
        retrying = AsyncRetrying(
            retry=retry_if_result(operator.not_),
            stop=stop_after_attempt(tries),
            wait=wait_exponential(FIRST_PAUSE, LONGEST_PAUSE),
        )
        try:
            await retrying(succeeds)
        except RetryError:
            reasons = " ".join(map(str, self._failures.values()))
            raise UserError(
                f"{reasons} Gave up after {counted(tries, 'try', 'tries')}. "
                "Start the server again, or raise --server-retries."
            ) from None

    def _run(self, work: Callable[[], Awaitable[Any]]) -> None:
        async def connected() -> None:
            async with AsyncExitStack() as clients:
                for server in self.servers:
                    await clients.enter_async_context(server.connect())
                await work()

        run_async(connected())


async def _together(jobs: Sequence[Any]) -> None:
    """The first error ends the other jobs, and is raised by itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _read(server: VLLMServer, read: Reader[Result], reply: Json) -> Result:
    try:
        return read(reply)
    except UserError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(
            f"The reply of the server at {server.url} lacks what was asked for "
            f"({redacted(repr(error))}). Use a recent vLLM: upweight is tested with 0.32."
        ) from None
