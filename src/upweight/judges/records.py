"""What a judge is asked, and what it replies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from upweight.data.records import Picture
from upweight.runtime.cache import digest

FORMAT_VERSION = 1

Task = Literal["answer", "sentences", "pair", "ranking", "correction"]


@dataclass(frozen=True, slots=True)
class Request:
    """One question to a judge, with all that it may read to answer it."""

    task: Task
    rubric: str
    question: str
    texts: Sequence[str]
    """What is judged: one answer, its sentences, or the answers of a pair or a ranking."""
    reference: Sequence[str] = ()
    """Right answers."""
    images: Sequence[Picture] = ()
    body: Mapping[str, Any] = field(default_factory=dict)
    """If set, these messages and options are sent as they are, and the reply is only text."""

    @property
    def id(self) -> str:
        """A digest of the contents. Stored replies are keyed on it."""
        pictures = [picture.digest for picture in self.images]
        parts = (self.task, self.rubric, self.question, self.texts, self.reference, pictures)
        return digest(FORMAT_VERSION, *parts, *self.body.items())[:32]


@dataclass(frozen=True, slots=True)
class Reply:
    """A judge's verdict on one request, or the reason why it gave none."""

    scores: Sequence[float] = ()
    """From 0 to 1: one for each text, or for a pair how far its first answer is preferred."""
    text: str = ""
    """A correction, or the reply to a `body`."""
    failure: str | None = None
    """Why there is neither."""
    tokens: int = 0
    """The tokens that the judge read and wrote."""
    is_outage: bool = False
    """Whether the failure says nothing about the judged text, as with a time-out."""
    is_cut: bool = False
    """Whether that reply reached the token limit."""


Deliver = Callable[[Request, Reply], None]


class Backend(Protocol):
    """What answers requests: a server, a local model or a hand-off folder."""

    @property
    def identity(self) -> str:
        """Changes with whatever the replies depend on besides the requests."""

    def ask(self, requests: Iterator[Request], deliver: Deliver) -> None:
        """Deliver each reply as it arrives, in any order.

        Take a request only when ready to send it: the iterator checks the budget each time.
        """
