"""A person at the terminal as a judge."""

from collections.abc import Iterator

from upweight.judges.records import Deliver, Reply, Request
from upweight.judges.replies import from_value
from upweight.judges.rubrics import Scale
from upweight.judges.wording import shown
from upweight.runtime.progress import console
from upweight.runtime.terminal import counted, printable

SKIP = "skip"
_SKIPPED = Reply(failure="was skipped by its rater", is_outage=True)


class PersonBackend:
    """Asks whoever is at the terminal. Once they leave, the remaining requests are skipped."""

    identity = "person"
    _has_left = False

    def ask(self, requests: Iterator[Request], deliver: Deliver) -> None:
        waiting = list(requests)
        for number, request in enumerate(waiting, start=1):
            try:
                reply = _SKIPPED if self._has_left else rate(request, f"{number} of {len(waiting)}")
            except (EOFError, KeyboardInterrupt):
                self._has_left, reply = True, _SKIPPED
            deliver(request, reply)


def rate(request: Request, title: str = "") -> Reply:
    """Show the request, and ask until a valid verdict is typed."""
    console.rule(title)
    console.print(printable(request.rubric), style="dim")
    pictures = {"images": [picture.path for picture in request.images]} if request.images else {}
    for name, value in (pictures | shown(request)).items():
        console.print(f"\n{name.replace('_', ' ')}", style="bold")
        if isinstance(value, list):
            value = "\n".join(f"{number}. {text}" for number, text in enumerate(value, start=1))
        console.print(printable(value), soft_wrap=True)
    scale = Scale.of(request.rubric)
    wanted = {
        "answer": f"Score {scale}",
        "sentences": f"{counted(len(request.texts), 'score')} {scale}, with spaces between",
        "pair": "The better answer: A, B or tie",
        "correction": "The corrected answer, or nothing to keep it",
    }
    while (typed := input(f"\n{wanted[request.task]} (or {SKIP}): ").strip()) != SKIP:
        reply = from_value(request, typed)
        if not reply.failure:
            return reply
        console.print(printable(f"You {reply.failure}."), style="yellow")
    return _SKIPPED
