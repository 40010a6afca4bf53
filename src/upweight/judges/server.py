"""Any OpenAI-compatible server as a judge: how many calls at once, and when to give up."""

import asyncio
import random
import time
from collections.abc import Iterator

from upweight.errors import UserError
from upweight.judges.chat import Chat, Unanswered
from upweight.judges.records import Deliver, Reply, Request
from upweight.judges.wording import WORDING_VERSION
from upweight.runtime.background import run_async
from upweight.runtime.cache import digest
from upweight.settings.judges import JudgeSettings

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30.0
LONGEST_RETRY_AFTER = 600.0


class ServerBackend:
    """Judges through a server, with concurrent calls and retries."""

    def __init__(self, url: str, settings: JudgeSettings) -> None:
        self.identity = digest(WORDING_VERSION, url, settings.judge_model)
        self._url = url
        self._settings = settings
        self._chat = Chat(url, settings)
        self._has_answered = False
        self._quiet_until = 0.0

    def ask(self, requests: Iterator[Request], deliver: Deliver) -> None:
        run_async(self._ask(requests, deliver))

    async def _ask(self, requests: Iterator[Request], deliver: Deliver) -> None:
        """One unanswered request is a failure. Several in a row mean that the server is down."""
        concurrency = self._settings.judge_concurrency
        unanswered: list[tuple[Request, Unanswered]] = []
        errors: list[Exception] = []
        misses_in_a_row = 0

        async def work() -> None:
            nonlocal misses_in_a_row
            while not errors and (request := next(requests, None)):
                try:
                    deliver(request, await self._with_retries(request, errors))
                    self._has_answered, misses_in_a_row = True, 0
                except Unanswered as miss:
                    unanswered.append((request, miss))
                    misses_in_a_row += miss.retryable or not self._has_answered
                    if miss.affects_all or misses_in_a_row > 2 * concurrency:
                        errors.append(self._down(miss))
                except Exception as error:
                    errors.append(error)  # Calls under way are paid for, so they still finish.

        async with self._chat.connected():
            await asyncio.gather(*(work() for _ in range(concurrency)))
        if errors:
            raise errors[0]
        if unanswered and (not self._has_answered or misses_in_a_row > 1):
            raise self._down(unanswered[-1][1])
        for request, miss in unanswered:
            deliver(request, Reply(failure=str(miss)))

    async def _with_retries(self, request: Request, errors: list[Exception]) -> Reply:
        attempt = 0
        while True:
            while (wait := self._quiet_until - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            try:
                return await self._chat.call(request)
            except Unanswered as miss:
                is_last = attempt == self._settings.judge_retries or errors
                if is_last or not miss.retryable or miss.retry_after > LONGEST_RETRY_AFTER:
                    raise
                # A server that asks for a pause asks it of every call.
                self._quiet_until = max(self._quiet_until, time.monotonic() + miss.retry_after)
            pause = min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE)
            await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            attempt += 1

    def _down(self, miss: Unanswered) -> UserError:
        return UserError(
            f"The judge at {self._url} {miss}. Its replies so far are kept. {miss.remedy}"
        )
