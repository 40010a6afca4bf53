"""A judge that is somewhere else: requests go out through a folder, and replies come back."""

import json
import logging
import time
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from upweight.errors import UserError
from upweight.judges.handoff import Round
from upweight.judges.records import FORMAT_VERSION, Deliver, Request
from upweight.runtime.cache import digest
from upweight.runtime.files import write_text
from upweight.runtime.terminal import counted, inflected
from upweight.runtime.versions import read_versioned

USUAL_TIMEOUT = 24 * 3600.0
LONGEST_PAUSE = 2.0

log = logging.getLogger(__name__)


class FolderBackend:
    """Writes requests to a hand-off folder, and waits for someone else to reply."""

    def __init__(self, folder: Path, timeout: float | None) -> None:
        self._folder = folder
        self._timeout = timeout or USUAL_TIMEOUT
        self._ids: dict[Path, set[str]] = {}

    @cached_property
    def identity(self) -> str:
        """A random id in the folder, so that emptying it also stops the reuse of its replies."""
        mark = self._folder / "judge.json"
        if not mark.exists():
            write_text(mark, json.dumps({"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex}))
        read_versioned(mark, FORMAT_VERSION, "Remove it, or name another folder.")
        return digest(mark.read_bytes())

    def ask(self, requests: Iterator[Request], deliver: Deliver) -> None:
        wanted = {request.id: request for request in requests}
        watched = self._post(wanted)
        deadline, pause = time.monotonic() + self._timeout, 0.05
        while True:
            left = 0
            for one, awaited in watched.copy():
                replies = one.replies()
                # Nothing is delivered until the round is complete, so a rater can mend a reply.
                left += len(lacking := awaited - replies.keys())
                if not lacking:
                    watched.remove((one, awaited))
                    for name in awaited:
                        deliver(wanted[name], replies[name])
            if not watched:
                return
            if time.monotonic() >= deadline:
                raise UserError(
                    f"After {counted(self._timeout, 'second')}, {left:,} of "
                    f"{counted(len(wanted), 'request')} in {self._folder} "
                    f"{inflected(left, 'has', 'have')} no reply. Requests and replies are kept. "
                    f"Run `upweight judge {self._folder}`, or raise --judge-timeout, and go on."
                )
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _post(self, wanted: dict[str, Request]) -> list[tuple[Round, set[str]]]:
        """The rounds and ids to wait for. A request is posted again only after a failure."""
        watched, new = [], dict(wanted)
        for one in reversed(Round.all_in(self._folder)):
            if one.path not in self._ids:
                self._ids[one.path] = set(one.requests)
            if shared := self._ids[one.path] & new.keys():
                failed = {name for name, reply in one.replies().items() if reply.failure}
                if awaited := shared - failed:
                    watched.append((one, awaited))
                    new = {name: request for name, request in new.items() if name not in awaited}
        if new:
            watched.append((Round.post(self._folder, list(new.values())), set(new)))
        for one, awaited in watched:
            log.info("Waiting for replies to %s in %s.", counted(len(awaited), "request"), one.path)
        return watched
