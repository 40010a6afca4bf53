"""One call to an OpenAI-compatible server."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import httpx2

from upweight.errors import UserError
from upweight.judges.credentials import headers_for, origin
from upweight.judges.records import Reply, Request
from upweight.judges.refusals import Refusal, Unanswered
from upweight.judges.replies import from_text
from upweight.judges.truncation import TruncationCheck
from upweight.judges.wording import messages, response_format, shown
from upweight.runtime.keys import redacted
from upweight.settings.judges import JudgeSettings

USUAL_TIMEOUT = 120.0
_REPLY_LIMITS = ("max_tokens", "max_completion_tokens")
_UNSUPPORTED = re.compile(
    r"unsupported|not (supported|permitted|allowed)|unrecognized|unknown|unexpected|deprecated",
    re.IGNORECASE,
)
_TOO_LARGE = re.compile(r"too (large|long|big|high)|exceed|at most|maximum|context", re.IGNORECASE)
_FILTERED = re.compile(r"content.filter|safety|refusal|prohibited|recitation|sensitive|guardrail")


class Completion(NamedTuple):
    """What matters of a chat completion."""

    content: str
    refusal: str
    finish_reason: str
    prompt_tokens: int
    tokens: int


class Chat:
    """A client for one server's chat completions, which learns the options that it refuses."""

    def __init__(self, url: str, settings: JudgeSettings) -> None:
        if not settings.judge_model:
            raise UserError(f"Name the model to ask {url} for with --judge-model.")
        self._url = url
        self._settings = settings
        self._headers = headers_for(url)
        self._truncation = TruncationCheck()
        self._refused: set[str] = set()
        """The options that this server does not take."""

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with httpx2.AsyncClient(
            base_url=self._url,
            headers=self._headers,
            timeout=None,
            limits=httpx2.Limits(max_connections=None),
            follow_redirects=True,
            event_hooks={"request": [self._require_own_server]},
        ) as self._client:
            yield

    async def call(self, request: Request) -> Reply:
        completions = [first := await self._complete(request)]

        async def count_longer() -> int:
            longer = replace(request, question=request.question + " 1" * 16)
            completions.append(await self._complete(longer))
            return completions[-1].prompt_tokens

        reply = _reply(request, first)
        characters = len(request.rubric) + len(json.dumps(shown(request), ensure_ascii=False))
        if await self._truncation.is_cut(characters, first.prompt_tokens, count_longer):
            reply = Reply(
                failure=f"read only {first.prompt_tokens:,} tokens of a longer prompt (raise the "
                "server's context length, as with OLLAMA_CONTEXT_LENGTH)"
            )
        return replace(reply, tokens=sum(one.tokens for one in completions))

    async def _complete(self, request: Request) -> Completion:
        """Send every option at first, and drop those that the server refuses."""
        left_out, refused = set(self._refused), set()
        while True:
            options = self._options(request, left_out)
            try:
                completion = _completion(await self._post(request, options))
            except Refusal as refusal:
                if not (option := refusal.refused_option(options)):
                    raise refusal.unanswered() from None
                left_out.add(option)
                said = refusal.said
                # A limit that is too large beside one long prompt must still hold for the others.
                is_unsupported = _UNSUPPORTED.search(said) and not _TOO_LARGE.search(said)
                if option not in _REPLY_LIMITS or is_unsupported:
                    refused.add(option)
                continue
            self._refused |= refused
            return completion

    def _options(self, request: Request, left_out: set[str]) -> dict[str, Any]:
        limit = "max_completion_tokens" if "max_tokens" in left_out else "max_tokens"
        options = {
            "temperature": 0,
            limit: self._settings.judge_reply_tokens,
            "response_format": response_format(request),
        }
        return {k: v for k, v in options.items() if v is not None and k not in left_out}

    async def _post(self, request: Request, options: Mapping[str, Any]) -> httpx2.Response:
        seconds = self._settings.judge_timeout or USUAL_TIMEOUT
        body = {"model": self._settings.judge_model, "messages": messages(request), **options}
        try:
            # The client's own timeout starts over with each byte that trickles in.
            return await asyncio.wait_for(self._client.post("chat/completions", json=body), seconds)
        except TimeoutError:
            reason = f"gave no reply in {seconds:g} seconds"
            remedy = "Check the server, raise --judge-timeout or lower --judge-concurrency."
            raise Unanswered(reason, remedy, is_outage=True) from None
        except httpx2.RequestError as error:
            raise Unanswered(
                f"cannot be reached ({redacted(str(error)) or type(error).__name__})",
                "Check the URL and that the server runs, and go on.",
                affects_all=isinstance(error, httpx2.ConnectError),
                is_outage=True,
            ) from None

    async def _require_own_server(self, sent: httpx2.Request) -> None:
        """A redirect would carry the headers and the data along."""
        if origin(sent.url) != origin(self._url):
            raise Unanswered(
                redacted(f"redirects to {sent.url.scheme}://{sent.url.netloc.decode()}"),
                "If you trust that server with the key, give its address instead.",
                retryable=False,
                affects_all=True,
            )


def _completion(response: httpx2.Response) -> Completion:
    if not response.is_success:
        raise Refusal(response.status_code, response.text, response.headers)
    try:
        body = json.loads(response.content)
        choice = (body.get("choices") or [{}])[0]
        # A router sends the status 200 at once, and its provider's error later.
        if isinstance(error := body.get("error") or choice.get("error"), dict):
            status = error["code"] if type(error.get("code")) is int else 500
            raise Refusal(status, json.dumps(error), response.headers)
        finish_reason = str(choice.get("finish_reason") or "").lower()
        message = choice.get("message") or {} if finish_reason else choice["message"]
        if isinstance(content := message.get("content") or "", list):
            content = "".join(part.get("text", "") for part in content)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Unanswered("sent something that is no chat completion") from None
    usage = body["usage"] if isinstance(body.get("usage"), dict) else {}
    counts = (usage.get(f"{name}_tokens") for name in ("prompt", "completion", "total"))
    read, written, total = (count if isinstance(count, int) else 0 for count in counts)
    # Some providers count thinking only in the total.
    tokens = max(read + written, total)
    return Completion(str(content), str(message.get("refusal") or ""), finish_reason, read, tokens)


def _reply(request: Request, completion: Completion) -> Reply:
    if completion.refusal or _FILTERED.match(completion.finish_reason):
        return Reply(failure=f"refused: {redacted(completion.refusal) or 'filtered':.80}")
    if completion.finish_reason in ("length", "max_tokens"):
        # Even with a verdict in it, which may be a draft from the middle of its reasoning.
        return Reply(failure="was cut off (see --judge-reply-tokens)", is_outage=True)
    content = redacted(completion.content)
    if content != completion.content and request.task == "correction":
        return Reply(failure="quoted a key")
    return from_text(request, content)
