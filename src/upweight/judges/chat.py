"""One call to an OpenAI-compatible server."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import httpx2

from upweight.errors import UserError
from upweight.judges.credentials import headers_for, origin
from upweight.judges.records import Reply, Request
from upweight.judges.refusals import Refusal, Unanswered
from upweight.judges.replies import from_text
from upweight.judges.wording import messages, response_format, shown
from upweight.runtime.keys import redacted
from upweight.runtime.terminal import counted
from upweight.settings.judges import JudgeSettings

USUAL_TIMEOUT = 120.0
_REPLY_LIMITS = ("max_tokens", "max_completion_tokens")
_UNSUPPORTED = re.compile(
    r"unsupported|not (supported|permitted|allowed)|unrecognized|unknown|unexpected|deprecated",
    re.IGNORECASE,
)
_TOO_LARGE = re.compile(r"too (large|long|big|high)|exceed|at most|maximum|context", re.IGNORECASE)
_FILTERED = re.compile(r"content.filter|safety|refusal|prohibited|recitation|sensitive|guardrail")
_FEWEST_TOKENS = 200
"""No server's context is shorter, so a lower count of prompt tokens is not a real one."""
_CONTEXT_SIZES = {2**power + offset for power in range(10, 21) for offset in range(-1, 5)}
"""Where servers truncate: at a power of two, give or take the few tokens that they keep."""


class Chat:
    """A client for one server's chat completions, which learns the options that it refuses."""

    def __init__(self, url: str, settings: JudgeSettings, key_variable: str) -> None:
        if not settings.judge_model:
            raise UserError(f"Name the model to ask {url} for with --judge-model.")
        self._url = url
        self._settings = settings
        self._headers = headers_for(url, key_variable)
        self._limits: set[int] = set()
        """The token counts at which this server was seen to truncate a prompt."""
        self._characters_per_token = 5.5
        """The most in any prompt that was read whole. English has about 4.5."""
        self.refused: set[str] = set()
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
        """Some servers, such as Ollama, truncate a long prompt in silence. That is a failure.

        If the count of tokens read is suspect, a second call tests whether it can grow.
        """
        reply, read = await self._complete(request)
        if request.body:
            return reply
        characters = len(request.rubric) + len(json.dumps(shown(request), ensure_ascii=False))
        is_suspect = read in _CONTEXT_SIZES or characters > 1.1 * self._characters_per_token * read
        if is_suspect and read >= _FEWEST_TOKENS and read not in self._limits:
            longer = replace(request, question=request.question + " 1" * 16)
            second, read_of_longer = await self._complete(longer)
            reply = replace(reply, tokens=reply.tokens + second.tokens)
            if read_of_longer == read:
                self._limits.add(read)
            else:
                self._characters_per_token = max(self._characters_per_token, characters / read)
        if read not in self._limits:
            return reply
        remedy = "raise the server's context length, as with OLLAMA_CONTEXT_LENGTH"
        failure = f"read only {counted(read, 'token')} of a longer prompt ({remedy})"
        return Reply(failure=failure, tokens=reply.tokens)

    async def _complete(self, request: Request) -> tuple[Reply, int]:
        """Send every option at first, and drop those that the server refuses."""
        left_out, refused = set(self.refused), set()
        while True:
            options = self._options(request, left_out)
            try:
                completion = _completion(request, await self._post(request, options))
            except Refusal as refusal:
                if not (option := refusal.refused_option(options)):
                    raise refusal.unanswered() from None
                left_out.add(option)
                said = refusal.said
                # A reply limit that one long prompt leaves no room for is still sent with others.
                is_unsupported = _UNSUPPORTED.search(said) and not _TOO_LARGE.search(said)
                if option not in _REPLY_LIMITS or is_unsupported:
                    refused.add(option)
                continue
            self.refused |= refused
            return completion

    def _options(self, request: Request, left_out: set[str]) -> dict[str, Any]:
        limit = "max_completion_tokens" if "max_tokens" in left_out else "max_tokens"
        own = request.body or {
            "temperature": 0,
            "max_tokens": self._settings.judge_reply_tokens,
            "response_format": response_format(request),
        }
        options = {limit if k == "max_tokens" else k: v for k, v in own.items() if k != "messages"}
        return {k: v for k, v in options.items() if v is not None and k not in left_out}

    async def _post(self, request: Request, options: Mapping[str, Any]) -> httpx2.Response:
        seconds = self._settings.judge_timeout or USUAL_TIMEOUT
        said = request.body.get("messages") or messages(request)
        body = {"model": self._settings.judge_model, "messages": said, **options}
        try:
            # The client's own timeout starts over with each byte that trickles in.
            return await asyncio.wait_for(self._client.post("chat/completions", json=body), seconds)
        except TimeoutError:
            reason = f"gave no reply in {counted(seconds, 'second')}"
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


def _completion(request: Request, response: httpx2.Response) -> tuple[Reply, int]:
    """The reply, and how many tokens of the prompt the server read."""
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
        raise Unanswered("sent something that is not a chat completion") from None
    usage = body["usage"] if isinstance(body.get("usage"), dict) else {}
    counts = (usage.get(f"{name}_tokens") for name in ("prompt", "completion", "total"))
    read, written, total = (count if isinstance(count, int) else 0 for count in counts)
    reply = _reply(request, str(content), str(message.get("refusal") or ""), finish_reason)
    # Some providers count thinking only in the total.
    return replace(reply, tokens=max(read + written, total)), read


def _reply(request: Request, content: str, refusal: str, finish_reason: str) -> Reply:
    is_cut = finish_reason in ("length", "max_tokens")
    if request.body:
        return Reply(text=redacted(content or refusal), is_cut=is_cut)
    if refusal or _FILTERED.match(finish_reason):
        return Reply(failure=f"refused: {redacted(refusal) or 'filtered':.80}")
    if is_cut:
        # Even with a verdict in it, which may be a draft from the middle of its reasoning.
        return Reply(failure="was cut off (see --judge-reply-tokens)", is_outage=True)
    if (masked := redacted(content)) != content and request.task == "correction":
        return Reply(failure="quoted a key")
    return from_text(request, masked)
