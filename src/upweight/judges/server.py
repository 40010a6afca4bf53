"""Any OpenAI-compatible server as a judge: how many calls at once, and when to give up."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential

from upweight.errors import UserError
from upweight.judges.chat import Chat
from upweight.judges.records import Deliver, Reply, Request
from upweight.judges.refusals import Unanswered
from upweight.judges.wording import WORDING_VERSION
from upweight.runtime.background import run_async
from upweight.runtime.cache import digest
from upweight.settings.judges import KEY_VARIABLE, USUAL_RETRIES, JudgeSettings

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30.0
LONGEST_RETRY_AFTER = 600.0
RATE_LIMIT_RETRIES = 10
"""Their pauses add up to two and a half minutes, which outlasts a per-minute limit."""
_MANY_OUTAGES = 16


class ServerBackend:
    """Judges through a server, with concurrent calls and retries."""

    def __init__(self, url: str, settings: JudgeSettings, role: str = "judge") -> None:
        self.identity = digest(WORDING_VERSION, url, settings.judge_model)
        self._url, self._role = url, role
        self._settings = settings
        self._key_variable = KEY_VARIABLE.replace("JUDGE", role.upper())
        self._chat = Chat(url, settings, self._key_variable)
        self.refused_options = self._chat.refused
        self._answered = 0
        self._quiet_until = 0.0

    def ask(self, requests: Iterator[Request], deliver: Deliver) -> None:
        run_async(self._ask(requests, deliver))

    async def _ask(self, requests: Iterator[Request], deliver: Deliver) -> None:
        try:
            async with self._chat.connected():
                while unanswered := await self._ask_all(requests, deliver):
                    await self._probe_and_retry(unanswered, deliver)
        except Unanswered as miss:
            remedy = miss.remedy.replace("--judge-model", f"--{self._role}-model")
            remedy = remedy.replace(KEY_VARIABLE, self._key_variable)
            raise UserError(
                f"The {self._role} at {self._url} {miss}. Its replies so far are kept. {remedy}"
            ) from None

    async def _ask_all(self, requests: Iterator[Request], deliver: Deliver) -> list[Request]:
        """Returns the requests that got no reply. Stops early after many of those in a row."""
        concurrency = self._settings.judge_concurrency
        unanswered: list[Request] = []
        errors: list[Exception] = []
        misses_in_a_row = 0

        async def work() -> None:
            nonlocal misses_in_a_row
            while not errors and misses_in_a_row < 2 * concurrency:
                if not (request := next(requests, None)):
                    return
                try:
                    deliver(request, await self._with_retries(request, errors))
                    misses_in_a_row = 0
                except Exception as error:
                    if isinstance(error, Unanswered) and not error.affects_all:
                        unanswered.append(request)
                        misses_in_a_row += 1
                    else:
                        errors.append(error)  # Calls under way are paid for, so they still finish.

        await asyncio.gather(*(work() for _ in range(concurrency)))
        if errors:
            raise errors[0]
        return unanswered

    async def _probe_and_retry(self, unanswered: list[Request], deliver: Deliver) -> None:
        """Send a trivial request, which raises if the server is down.

        If it is answered, each of `unanswered` gets a last try, since an outage may have ended.
        """
        probe = Request("answer", "Is the answer right?", "What is 0 + 1?", ["1"])
        unbilled = [(await self._with_retries(probe, [])).tokens]
        slots = asyncio.Semaphore(self._settings.judge_concurrency)
        outages: list[Unanswered] = []

        async def last_try(request: Request) -> None:
            try:
                async with slots:
                    reply = await self._call(request)
            except Unanswered as miss:
                reply = Reply(failure=str(miss), is_outage=miss.is_outage or miss.affects_all)
                outages.extend([miss] * reply.is_outage)
            deliver(request, replace(reply, tokens=reply.tokens + sum(unbilled)))
            unbilled.clear()

        await asyncio.gather(*map(last_try, unanswered))
        if len(outages) >= _MANY_OUTAGES and self._answered == 1:
            raise outages[-1]  # The probe is the only request that it has ever answered.

    async def _with_retries(self, request: Request, errors: list[Exception]) -> Reply:
        retries, answered, failed = self._settings.judge_retries, self._answered, 0
        under_limit = max(retries, RATE_LIMIT_RETRIES) if retries >= USUAL_RETRIES else retries

        def is_last(state: RetryCallState) -> bool:
            nonlocal answered, failed
            miss = state.outcome and state.outcome.exception()
            assert isinstance(miss, Unanswered)
            # A rate limit uses up no retry while other calls are being answered.
            failed += not (miss.is_rate_limit and self._answered > answered)
            answered = self._answered
            return bool(errors) or failed > (under_limit if miss.is_rate_limit else retries)

        retrying = AsyncRetrying(
            retry=retry_if_exception(_is_transient),
            stop=is_last,
            wait=wait_exponential(FIRST_PAUSE, LONGEST_PAUSE),
            reraise=True,
        )
        return await retrying(self._call, request)

    async def _call(self, request: Request) -> Reply:
        while (wait := self._quiet_until - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        try:
            reply = await self._chat.call(request)
        except Unanswered as miss:
            if _is_transient(miss):  # A server that asks for a pause asks it of every call.
                self._quiet_until = max(self._quiet_until, time.monotonic() + miss.retry_after)
            raise
        self._answered += 1
        return reply


def _is_transient(error: BaseException) -> bool:
    if not isinstance(error, Unanswered):
        return False
    return error.retryable and error.retry_after <= LONGEST_RETRY_AFTER
