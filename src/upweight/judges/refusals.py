"""Reading a server's errors: whether to retry, how long to wait, and if all calls fail."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

from upweight.runtime.keys import redacted
from upweight.settings.judges import KEY_VARIABLE

_REMEDIES = {
    **dict.fromkeys((401, 403), f"Put its key in the environment variable {KEY_VARIABLE}."),
    **dict.fromkeys((404, 405), "Check --judge-model, and the URL, which usually ends in /v1."),
    402: "Check the account's credit.",
    429: "Lower --judge-concurrency or raise --judge-retries, and go on later.",
}
# Not 403, which is also how moderation and firewalls refuse one text.
_AFFECT_ALL = (401, 402, 404, 405, 429, 503, 529)
_NO_CREDIT = re.compile(r"insufficient.(quota|balance|credit)|credit balance", re.IGNORECASE)
_QUOTA = re.compile(r"(exceeded|exhausted).{0,20}quota|quota.{0,20}(exceeded|exhausted)", re.I)
_TRANSIENT = re.compile(r"retry|try again|per.?(second|minute)|resource.{1,10}exhausted", re.I)
_DELAY = re.compile(
    r"(?:retry.?delay\W+|(?:retry|try again) (?:in|after) )((?:\d+(?:\.\d+)? ?(?:ms|[hms]))+)", re.I
)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


@dataclass
class Unanswered(Exception):
    """A call that brought no reply, with what decides whether to retry it."""

    reason: str
    remedy: str = "Check the server, and go on."
    retryable: bool = True
    affects_all: bool = False
    """Whether every other request would fail too, as with a wrong key."""
    is_outage: bool = False
    """Whether it says nothing about the judged text, even if other requests are answered."""
    is_rate_limit: bool = False
    retry_after: float = 0.0

    def __str__(self) -> str:
        return self.reason


@dataclass
class Refusal(Exception):
    """An error as the server sent it."""

    status: int
    said: str
    headers: Mapping[str, str]

    def __str__(self) -> str:
        said = " ".join(redacted(self.said[:10_000]).split())
        return f"answered with status {self.status} ({said:.200})"

    def unanswered(self) -> Unanswered:
        if self._is_out_of_quota():
            remedy = "Its quota is used up. Add credit to the account, and go on."
            return Unanswered(str(self), remedy, retryable=False, affects_all=True)
        retryable = self.status in (408, 409, 425, 429) or self.status >= 500
        usual = Unanswered.remedy if retryable else "Check --judge-model, and what it accepts."
        return Unanswered(
            str(self),
            _REMEDIES.get(self.status, usual),
            retryable,
            affects_all=self.status in _AFFECT_ALL,
            is_outage=retryable and self.status != 500,
            is_rate_limit=self.status == 429,
            retry_after=self._delay(),
        )

    def refused_option(self, options: Iterable[str]) -> str | None:
        """The option to try without: one that the error names, or else structured output."""
        is_refusal = self.status in (400, 422, 501) and not self._is_out_of_quota()
        named = [name for name in options if name in self.said]
        if named and (is_refusal or self.status == 500):
            return named[-1]
        return "response_format" if is_refusal and "response_format" in options else None

    def _is_out_of_quota(self) -> bool:
        """Providers send the status 429 both for a spent quota and for a brief rate limit."""
        if self.status not in (400, 402, 403, 429):  # Others may quote the judged text.
            return False
        is_transient = _TRANSIENT.search(self.said) or "retry-after" in self.headers
        # Gemini names a delay of seconds even when the quota's id says that it is the day's.
        is_daily = self.status == 429 and "PerDay" in self.said
        is_used_up = _QUOTA.search(self.said) and not is_transient
        return bool(_NO_CREDIT.search(self.said) or is_daily or is_used_up)

    def _delay(self) -> float:
        """In seconds, from a header that gives those or a date, or else from the body."""
        value = self.headers.get("retry-after", "")
        with suppress(ValueError):
            return max(0.0, float(value))
        with suppress(ValueError):
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
        delays = _DELAY.findall(self.said.lower()) if self.status in (429, 503) else []
        parts = (re.findall(r"([\d.]+) ?(ms|[hms])", delay) for delay in delays)
        return max((sum(float(n) * _SECONDS[unit] for n, unit in one) for one in parts), default=0)
