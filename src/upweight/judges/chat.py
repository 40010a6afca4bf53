"""One call to an OpenAI-compatible server. The key stays in this file."""

import asyncio
import json
import os
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import openai

from upweight.errors import UserError
from upweight.judges.records import Reply, Request
from upweight.judges.replies import from_text
from upweight.judges.wording import messages, response_format
from upweight.settings.judges import KEY_VARIABLE, JudgeSettings

USUAL_TIMEOUT = 120.0
_TRUSTED_WITH_OPENAI_KEY = ("api.openai.com", "localhost", "127.0.0.1", "::1")
_REMEDIES = {
    **dict.fromkeys((401, 403), f"Put its key in the environment variable {KEY_VARIABLE}."),
    **dict.fromkeys((404, 405), "Check --judge-model, and the URL, which usually ends in /v1."),
    402: "Check the account's credit.",
    429: "Lower --judge-concurrency or raise --judge-retries, and go on later.",
}
_REPLY_LIMITS = ("max_tokens", "max_completion_tokens")
_UNSUPPORTED = re.compile(
    r"unsupported|not (supported|permitted|allowed)|unrecognized|unknown|unexpected|deprecated",
    re.IGNORECASE,
)
_TOO_LARGE = re.compile(r"too (large|long|big|high)|exceed|at most|maximum|context", re.IGNORECASE)
_NO_CREDIT = re.compile(r"insufficient.(quota|balance|credit)|credit balance", re.IGNORECASE)
_QUOTA = re.compile(r"(exceeded|exhausted).{0,20}quota|quota.{0,20}(exceeded|exhausted)", re.I)
_PASSING = re.compile(r"retry|try again|per.?(second|minute)", re.IGNORECASE)


@dataclass
class Unanswered(Exception):
    """A call that brought no reply, with what decides whether to retry it."""

    reason: str
    remedy: str = "Check the server, and go on."
    retryable: bool = True
    affects_all: bool = False
    """Whether every other request would fail too, as with a wrong key."""
    retry_after: float = 0.0

    def __str__(self) -> str:
        return self.reason


class Chat:
    """A client for one server's chat completions, which learns the options that it refuses."""

    def __init__(self, url: str, settings: JudgeSettings) -> None:
        if not settings.judge_model:
            raise UserError(f"Name the model to ask {url} for with --judge-model.")
        self._url = url
        self._settings = settings
        self._key = _key_for(url)
        self._refused: set[str] = set()
        """The options that this server does not take."""

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with openai.AsyncOpenAI(
            base_url=self._url, api_key=self._key or "none", timeout=None, max_retries=0
        ) as self._client:
            yield

    async def call(self, request: Request) -> Reply:
        """Send every option at first, and drop those that the server refuses."""
        left_out, refused = set(self._refused), set()
        while True:
            options = self._options(request, left_out)
            try:
                body = await self._post(request, options)
            except openai.APIStatusError as error:
                if not (option := _refused_option(error, options)):
                    raise self._unanswered(error) from None
                left_out.add(option)
                said = error.response.text
                # A limit that is too large beside one long prompt must still hold for the others.
                is_unsupported = _UNSUPPORTED.search(said) and not _TOO_LARGE.search(said)
                if option not in _REPLY_LIMITS or is_unsupported:
                    refused.add(option)
                continue
            reply = self._reply(request, body)
            self._refused |= refused
            return reply

    def _options(self, request: Request, left_out: set[str]) -> dict[str, Any]:
        limit = "max_completion_tokens" if "max_tokens" in left_out else "max_tokens"
        options = {
            "temperature": 0,
            limit: self._settings.judge_reply_tokens,
            "response_format": response_format(request),
        }
        return {k: v for k, v in options.items() if v is not None and k not in left_out}

    async def _post(self, request: Request, options: Mapping[str, Any]) -> bytes:
        seconds = self._settings.judge_timeout or USUAL_TIMEOUT
        create: Any = self._client.chat.completions.with_raw_response.create
        call = create(model=self._settings.judge_model, messages=messages(request), **options)
        try:
            # The client's own timeout starts over with each byte that trickles in.
            return (await asyncio.wait_for(call, seconds)).content
        except TimeoutError:
            remedy = "Check the server, raise --judge-timeout or lower --judge-concurrency."
            raise Unanswered(f"gave no reply in {seconds:g} seconds", remedy) from None
        except openai.APIConnectionError as error:
            cause = self._redacted(str(error.__cause__ or error))
            remedy = "Check the URL and that the server runs, and go on."
            raise Unanswered(f"cannot be reached ({cause})", remedy, affects_all=True) from None

    def _reply(self, request: Request, body: bytes) -> Reply:
        try:
            completion = json.loads(body)
            choice = completion["choices"][0]
            refusal, content = map(choice["message"].get, ("refusal", "content"))
            if isinstance(content, list):
                content = "".join(part.get("text", "") for part in content)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Unanswered("sent something that is no chat completion") from None
        reply = from_text(request, self._redacted(str(content or "")))
        if refusal or choice.get("finish_reason") == "content_filter":
            reply = Reply(failure=f"refused: {self._redacted(str(refusal or 'filtered')):.80}")
        elif choice.get("finish_reason") in ("length", "max_tokens"):
            # Even with a verdict in it, which may be a draft from the middle of its reasoning.
            reply = Reply(failure="was cut off (see --judge-reply-tokens)")
        return replace(reply, tokens=_tokens(completion.get("usage")))

    def _unanswered(self, error: openai.APIStatusError) -> Unanswered:
        status = error.status_code
        said = " ".join(self._redacted(error.response.text).split())
        reason = f"answered with status {status} ({said:.200})"
        if _is_out_of_quota(error):
            remedy = "Its quota is used up. Add credit to the account, and go on."
            return Unanswered(reason, remedy, retryable=False, affects_all=True)
        retryable = status in (408, 409, 425, 429) or status >= 500
        usual = Unanswered.remedy if retryable else "Check --judge-model, and what it accepts."
        return Unanswered(
            reason,
            _REMEDIES.get(status, usual),
            retryable,
            affects_all=status in (*_REMEDIES, 502, 503),
            retry_after=_retry_after(error.response.headers),
        )

    def _redacted(self, text: str) -> str:
        """Mask the key, which servers quote in errors. A very short key is only a placeholder."""
        return text.replace(self._key, "***") if len(self._key) >= 8 else text


def _key_for(url: str) -> str:
    """OPENAI_API_KEY was given for one provider, so no other is sent it."""
    hosts = (*_TRUSTED_WITH_OPENAI_KEY, urlsplit(os.environ.get("OPENAI_BASE_URL", "")).hostname)
    names = [KEY_VARIABLE, "OPENAI_API_KEY"] if urlsplit(url).hostname in hosts else [KEY_VARIABLE]
    for name in names:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UserError(f"{name} holds characters that no key has. Set it again.")
            return key
    return ""


def _refused_option(error: openai.APIStatusError, options: Mapping[str, Any]) -> str | None:
    """The option to try without: one that the error names, or else structured output."""
    is_refusal = error.status_code in (400, 422, 501) and not _is_out_of_quota(error)
    named = [name for name in options if name in error.response.text]
    if named and (is_refusal or error.status_code == 500):
        return named[-1]
    return "response_format" if is_refusal and "response_format" in options else None


def _is_out_of_quota(error: openai.APIStatusError) -> bool:
    """Providers send the status 429 both for this and for a rate limit, which soon passes."""
    said = error.response.text
    passes = _PASSING.search(said) or "retry-after" in error.response.headers
    return bool(_NO_CREDIT.search(said) or (_QUOTA.search(said) and not passes))


def _retry_after(headers: Mapping[str, str]) -> float:
    """In seconds, whether the header gives those or a date."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0


def _tokens(usage: Any) -> int:
    counts = usage if isinstance(usage, dict) else {}
    parts = (counts.get(name) for name in ("prompt_tokens", "completion_tokens"))
    return sum(count for count in parts if isinstance(count, int))
